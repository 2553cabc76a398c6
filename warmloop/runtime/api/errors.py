"""Whatever went wrong with a request becomes one of our errors: short, naming the cause, and free of credentials."""

import html
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import anthropic
import httpx2

from warmloop.conversation.errors import ConfigError, ModelError
from warmloop.policies.retry import Failure
from warmloop.telemetry.redaction import Redactor, credentials_in

_LONGEST_MESSAGE = 2_000
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}")
_PAGE = re.compile(r"\s*(<\?xml[^>]*>\s*)?<(!doctype|html)", re.IGNORECASE)
_TITLE = re.compile(r"<title>([^<]{1,100})", re.IGNORECASE)


class RequestError(ModelError):
    def __init__(self, failure: Failure) -> None:
        request_id = f" (request {failure.request_id})" if failure.request_id else ""
        super().__init__(failure.message + request_id, failure.status, failure.request_id)
        self.failure = failure


@contextmanager
def as_our_errors(secrets: Collection[str]) -> Iterator[None]:
    try:
        yield
    except anthropic.APIStatusError as error:
        # Gateways quote the key that they reject, or the whole request.
        redactor = Redactor([*secrets, *credentials_in(error.request.headers)])
        raise RequestError(_failure(error, redactor)) from (None if redactor.appear_in(str(error)) else error)
    except (anthropic.APIConnectionError, httpx2.RequestError) as error:
        what = "timed out" if isinstance(error, anthropic.APITimeoutError | httpx2.TimeoutException) else "failed"
        raise RequestError(Failure(f"the connection to {error.request.url.netloc.decode()} {what}")) from error
    except anthropic.AnthropicError as error:
        raise ModelError(str(error)) from error
    except TypeError as error:
        if "authentication" not in str(error):
            raise
        raise ConfigError(
            "no API key: set ANTHROPIC_API_KEY, or give the agent a client with one. "
            "To try it with no key, start `warmloop emulate` and set the two variables that it prints"
        ) from error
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


def _failure(error: anthropic.APIStatusError, redactor: Redactor) -> Failure:
    headers = error.response.headers if error.status_code != 200 else {}
    retry_after = None
    with suppress(ValueError):  # a date is as good as no advice
        retry_after = float(headers.get("retry-after", ""))
    everything = web_page(error.body) or " ".join(_strings_in(error.body)) or error.response.reason_phrase
    details = error.body.get("error") if isinstance(error.body, dict) else None
    is_plain = isinstance(error.api_message, str) and isinstance(details, dict) and "metadata" not in details
    words = redactor.hide(str(error.api_message) if is_plain else everything)
    how = "failed in mid-stream" if error.status_code == 200 else f"answered {error.status_code}"
    return Failure(
        f"the endpoint {how}: {words[:_LONGEST_MESSAGE]}",
        error.status_code,
        error.type if isinstance(error.type, str) else None,
        error.error_code,
        redactor.hide(everything),
        retry_after,
        {"true": True, "false": False}.get(headers.get("x-should-retry", "")),
        _paths(details),
        _request_id(error),
    )


def _paths(details: object) -> tuple[str, ...]:
    match details:
        case {"details": {"paths": list(paths)}}:
            return tuple(map(str, paths))
    return ()


def _request_id(error: anthropic.APIStatusError) -> str | None:
    given = error.request_id or (error.body.get("request_id") if isinstance(error.body, dict) else None)
    return given if isinstance(given, str) and _REQUEST_ID.fullmatch(given) else None


def _strings_in(body: object) -> Iterator[str]:
    """The texts of an error, however gateways have wrapped it, without any input that it echoes."""
    match body:
        case dict():
            for key, value in body.items():
                if key not in ("input", "body", "request", "request_id"):
                    yield from _strings_in(value)
        case list():
            for value in body:
                yield from _strings_in(value)
        case str():
            start = body.find("{")
            try:
                inner, end = json.JSONDecoder().raw_decode(body, start)
            except ValueError:
                yield body
            else:
                yield from (body[:start], *_strings_in(inner), body[end:])
