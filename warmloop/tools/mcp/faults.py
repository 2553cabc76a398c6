"""Says what went wrong, and what would put it right. A call is "rejected" only if it is known not to have run."""

import json
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from http.client import responses
from typing import Any

import httpx2
from mcp import MCPError, types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.shared.exceptions import ConnectionClosedError

from warmloop.conversation.encoding import to_text
from warmloop.tools.mcp.channel import Exchange, Rejection
from warmloop.tools.mcp.server import McpServer, ServerError

OUTCOME_UNKNOWN = "The outcome is unknown: the call may have taken effect, so check before repeating it."

_MOST_ADVICE = 500
_REJECTION_CODES = (types.METHOD_NOT_FOUND, types.INVALID_PARAMS, types.URL_ELICITATION_REQUIRED)
# The TypeScript SDK gives the code for invalid arguments to an invalid result too.
_ABOUT_THE_RESULT = re.compile(r"output (?:validation|schema)|structured content|tools/call result", re.IGNORECASE)
# For these, the SDK's advice names its own classes, which a config file can't reach.
_ADVICE = {
    "resource_mismatch": 'its metadata is for another resource; if you trust that, name it as "resource" in "oauth"',
    "issuer_not_listed": 'it no longer names the issuer of your client; log out and in again, or correct "issuer"',
    "insecure_server_url": "a token is sent only over HTTPS, or to this machine",
}


class MessageTooLargeError(httpx2.RequestError):
    """A `RequestError`, so that the SDK fails the one request and keeps the connection."""


def answered(rejection: Rejection) -> str:
    """The status, and what the headers ask for."""
    status = f"it answered HTTP {rejection.status} {responses.get(rejection.status, '')}".rstrip()
    if rejection.missing_scopes:
        return f"{status}; its token needs the scope {' '.join(rejection.missing_scopes)}"
    if rejection.retry_after:
        return f"{status}; wait {math.ceil(rejection.retry_after):,} s before the next try"
    return status + ("; check its credentials" if rejection.status in (401, 403) else "")


def cause_of(error: BaseException, server: McpServer, rejection: Rejection | None) -> str:
    """A clause for why a request failed. It may quote the server, and so hold secrets."""
    if isinstance(error, OAuthError):
        return login_cause(error, server)
    if rejection:
        return answered(rejection)
    if isinstance(error, httpx2.HTTPStatusError):
        return answered(Rejection(error.response.status_code))
    if isinstance(too_large := error.__cause__ or error, MessageTooLargeError):
        return str(too_large)
    if isinstance(error, ConnectionClosedError):
        return "the connection closed"
    if isinstance(error, ServerError | MCPError):
        return str(error)
    return f"the connection failed with {type(error).__name__}"  # its text may quote a token


def advice_in(error: BaseException, seen: Exchange) -> str:
    """What to add to the cause when a server rejects a handshake or a listing: its message, and its links."""
    if not isinstance(error, MCPError):
        return ""
    words = server_message(error, seen.rejection) if seen.rejection else ""
    parts = [words if len(words) <= _MOST_ADVICE else "", *(f"open {link.url}" for link in links_in(error, seen))]
    return "".join(f" ({part})" for part in parts if part)


def login_cause(error: OAuthError, server: McpServer) -> str:
    if not isinstance(error, AuthorizationRequiredError):
        advice = None if server.auth else _ADVICE.get(error.reason)
        return f"authorization failed: {advice or error}"
    scopes = error.challenge.scopes if error.challenge and error.challenge.insufficient_scope else ()
    lack = f"its token needs the scope {' '.join(scopes)}" if scopes else "it needs a login"
    if server.auth or not (server.oauth and server.oauth.needs_user):
        return lack
    other_credentials = "it refused its credentials, or " if server.headers and not scopes else ""
    return f"{other_credentials}{lack}; run: {_login_command(server, scopes)}"


def _login_command(server: McpServer, scopes: Sequence[str] = ()) -> str:
    assert server.oauth
    words = ["warmloop", "login", server.name, "--mcp-config", str(server.oauth.config)]
    return shlex.join([*words, *(f"--scope={scope}" for scope in scopes)])


def was_rejected(error: Exception, seen: Exchange) -> bool:
    """Whether a call that failed is known not to have run."""
    if seen.rejection or isinstance(error, OAuthError):
        return seen.never_ran and _code_in(seen.rejection) != types.INTERNAL_ERROR
    # A server that has asked a question had begun its work.
    if not isinstance(error, MCPError) or seen.result:
        return False
    return seen.never_ran or (error.code in _REJECTION_CODES and not _ABOUT_THE_RESULT.search(error.message))


def _code_in(rejection: Rejection | None) -> object:
    with suppress(ValueError, RecursionError):
        match rejection and json.loads(rejection.body):
            case {"error": {"code": code}}:
                return code
    return None


def server_message(error: Exception, rejection: Rejection | None) -> str:
    """What the server itself said, with the error's data, where a wait or a field at fault may be."""
    if rejection and (isinstance(error, ConnectionClosedError) or _code_in(rejection) is None):
        return rejection.body.strip()
    if not isinstance(error, MCPError) or isinstance(error, ConnectionClosedError):
        return ""
    has_data = error.data and error.code != types.URL_ELICITATION_REQUIRED
    return f"{error.message} {to_text(error.data)}" if has_data else error.message


def links_in(error: Exception, seen: Exchange) -> Iterator[types.ElicitRequestURLParams]:
    """The pages that the server wants the user to visit before it takes the call."""
    asked: list[Any] = []
    match getattr(error, "data", None), seen.result:
        case {"elicitations": list(asked)}, _:
            pass
        case _, {"inputRequests": dict(requests)}:
            asked = [each.get("params") for each in requests.values() if isinstance(each, dict)]
    for each in asked:
        match each:
            case {"url": str(url)}:
                yield types.ElicitRequestURLParams(url=url, message=str(each.get("message", "")))
