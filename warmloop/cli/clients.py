"""Claude Code's variables mean to the command line what they mean there. The library reads none of them."""

import os
import re
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import anthropic
import httpx2

from warmloop.conversation.errors import ConfigError
from warmloop.runtime.api.endpoint import Client

_AUTO_PERCENT = 10


def client_from_environment() -> Client | None:
    """The client of the cloud platform that the environment names, or `None` for the default one."""
    platform = next((name for name in _PLATFORMS if _is_on(f"CLAUDE_CODE_USE_{name}")), None)
    if platform is None:
        return None
    try:
        return _PLATFORMS[platform](_is_on(f"CLAUDE_CODE_SKIP_{platform}_AUTH"))
    except (anthropic.AnthropicError, httpx2.InvalidURL, ValueError) as error:
        raise ConfigError(f"CLAUDE_CODE_USE_{platform} is set, but its client can't be made: {error}") from error


def tool_search_from_environment() -> tuple[dict[str, Any], str | None]:
    """The agent's arguments that `ENABLE_TOOL_SEARCH` stands for, and a notice that says so."""
    given = os.environ.get("ENABLE_TOOL_SEARCH", "").strip()
    if not given:
        return {}, None
    percent = _percent(given)
    if percent == 100:
        return {"delivery": "eager"}, f"ENABLE_TOOL_SEARCH={given}: every tool is loaded"
    when = f"once they take {percent}% of the context window" if percent else "however few they are"
    return {"search_threshold": percent / 100}, f"ENABLE_TOOL_SEARCH={given}: tools are searched for {when}"


def _percent(given: str) -> int:
    if (percent := {"true": 0, "false": 100, "auto": _AUTO_PERCENT}.get(given.lower())) is not None:
        return percent
    if match := re.fullmatch(r"auto:(100|[0-9]{1,2})", given.lower()):
        return int(match[1])
    raise ConfigError(f"ENABLE_TOOL_SEARCH must be true, false, auto or auto:N with N from 0 to 100, not {given!r}")


def _bedrock(behind_gateway: bool) -> Client:
    _require("botocore", extra="bedrock")  # reads the stream's framing, whoever signs the request
    return _signed(anthropic.AsyncAnthropicBedrock(api_key=_gateway_token() if behind_gateway else None), "bedrock")


def _foundry(behind_gateway: bool) -> Client:
    if token := os.environ.get("ANTHROPIC_FOUNDRY_AUTH_TOKEN"):
        return anthropic.AsyncAnthropicFoundry(azure_ad_token_provider=lambda: token)
    if behind_gateway and not os.environ.get("ANTHROPIC_FOUNDRY_API_KEY"):
        return anthropic.AsyncAnthropicFoundry(azure_ad_token_provider=_gateway_token)
    return anthropic.AsyncAnthropicFoundry()


def _aws(behind_gateway: bool) -> Client:
    if behind_gateway:
        return anthropic.AsyncAnthropicAWS(skip_auth=True, default_headers=_gateway_headers())
    return _signed(anthropic.AsyncAnthropicAWS(), "aws")


def _mantle(behind_gateway: bool) -> Client:
    if behind_gateway:
        return anthropic.AsyncAnthropicBedrockMantle(skip_auth=True, default_headers=_gateway_headers())
    return _signed(anthropic.AsyncAnthropicBedrockMantle(), "bedrock")


def _vertex(behind_gateway: bool) -> Client:
    client = anthropic.AsyncAnthropicVertex(access_token=_gateway_token() if behind_gateway else None)
    if not client.project_id:
        raise ConfigError("set ANTHROPIC_VERTEX_PROJECT_ID")
    if not behind_gateway:
        _require("google.auth", extra="vertex")
    return client


# In Claude Code's order of precedence.
_PLATFORMS: dict[str, Callable[[bool], Client]] = {
    "BEDROCK": _bedrock,
    "FOUNDRY": _foundry,
    "ANTHROPIC_AWS": _aws,
    "MANTLE": _mantle,
    "VERTEX": _vertex,
}


def _signed(client: Client, extra: str) -> Client:
    """Without an API key, the SDK signs each request, and would find its library missing only then."""
    if not getattr(client, "api_key", None):
        _require("boto3", extra)
    return client


def _require(module: str, extra: str) -> None:
    if not (find_spec(module.partition(".")[0]) and find_spec(module)):
        raise ConfigError(f"it needs {module}; run: pip install 'anthropic[{extra}]'")


def _gateway_token() -> str:
    """The gateway signs in to the platform. These clients insist on some token, whether it wants one or not."""
    return os.environ.get("ANTHROPIC_AUTH_TOKEN") or "unused"


def _gateway_headers() -> dict[str, str]:
    token = os.environ.get("ANTHROPIC_AUTH_TOKEN")
    return {"Authorization": f"Bearer {token}"} if token else {}


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() in ("1", "true", "yes", "on")
