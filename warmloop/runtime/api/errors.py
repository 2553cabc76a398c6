"""Whatever went wrong with a request becomes one of our errors: short, naming the cause, and free of credentials."""

import html
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import anthropic
import httpx2

from warmloop.conversation.errors import ConfigError, ModelError
from warmloop.policies.fallback.rejections import strings_in
from warmloop.policies.retry import Failure
from warmloop.tools.connector import Connector

_LONGEST_MESSAGE = 2_000
_CREDENTIAL_HEADER = re.compile("auth|key|token|secret|cookie")
_PAGE = re.compile(r"\s*(<\?xml[^>]*>\s*)?<(!doctype|html)", re.IGNORECASE)
_TITLE = re.compile(r"<title>([^<]{1,100})", re.IGNORECASE)


class RequestError(ModelError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message, failure.status)
        self.failure = failure


@contextmanager
def as_our_errors(connectors: Sequence[Connector]) -> Iterator[None]:
    try:
        yield
    except anthropic.APIStatusError as error:
        is_safe = _hide(str(error), error.request, connectors) == str(error)
        raise RequestError(_failure(error, connectors)) from (error if is_safe else None)
    except (anthropic.APIConnectionError, httpx2.RequestError) as error:
        what = "timed out" if isinstance(error, anthropic.APITimeoutError | httpx2.TimeoutException) else "failed"
        raise RequestError(Failure(f"the connection to {error.request.url.netloc.decode()} {what}")) from error
    except anthropic.AnthropicError as error:
        raise ModelError(str(error)) from error
    except TypeError as error:
        if "authentication" not in str(error):
            raise
        raise ConfigError("no API key: set ANTHROPIC_API_KEY, or give the agent a client with one") from error
    except Exception as error:
        # A cloud client looks for its credentials only now, through the platform's own library.
        is_theirs = type(error).__module__.startswith(("botocore", "google.auth"))
        if isinstance(error, ModelError) or not (is_theirs or "credentials" in str(error)):
            raise
        raise ConfigError(f"the client can't sign in: {error}") from error


def web_page(body: object) -> str | None:
    """Only a page's title is kept, since its markup is full of words such as "strict" and "image"."""
    if not (isinstance(body, str) and _PAGE.match(body)):
        return None
    title = _TITLE.search(body)
    return f"a web page: {' '.join(html.unescape(title[1]).split())}" if title else "a web page"


def _failure(error: anthropic.APIStatusError, connectors: Sequence[Connector]) -> Failure:
    headers = error.response.headers if error.status_code != 200 else {}
    retry_after = None
    with suppress(ValueError):  # a date is as good as no advice
        retry_after = float(headers.get("retry-after", ""))
    everything = web_page(error.body) or " ".join(strings_in(error.body)) or error.response.reason_phrase
    details = error.body.get("error") if isinstance(error.body, dict) else None
    is_plain = isinstance(error.api_message, str) and isinstance(details, dict) and "metadata" not in details
    words = _hide(str(error.api_message) if is_plain else everything, error.request, connectors)
    how = "failed in mid-stream" if error.status_code == 200 else f"answered {error.status_code}"
    return Failure(
        f"the endpoint {how}: {words[:_LONGEST_MESSAGE]}",
        error.status_code,
        error.type if isinstance(error.type, str) else None,
        error.error_code,
        _hide(everything, error.request, connectors),
        retry_after,
        {"true": True, "false": False}.get(headers.get("x-should-retry", "")),
    )


def _hide(text: str, request: httpx2.Request, connectors: Sequence[Connector]) -> str:
    """Gateways quote the key that they refuse, or the whole request."""
    values = (value for name, value in request.headers.items() if _CREDENTIAL_HEADER.search(name))
    for secret in sorted((value.rpartition(" ")[2] for value in values), key=len, reverse=True):
        if len(secret) >= (12 if secret.isalpha() else 6):  # a local server's key is often a plain word
            text = text.replace(secret, "***")
    for connector in connectors:
        text = connector.hide(text)
    return text
