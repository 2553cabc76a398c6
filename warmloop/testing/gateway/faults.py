"""The ways in which real gateways and deployments are known to go wrong."""

from enum import StrEnum, auto


class Fault(StrEnum):
    # A feature is rejected, by name.
    REJECT_DEFERRAL = auto()
    """`tools.N.custom.defer_loading: Extra inputs are not permitted`."""
    REJECT_DEFERRAL_FOUNDRY = auto()
    """`features are not available for Azure AI Foundry workspaces: tool_search`."""
    REJECT_DEFERRAL_ROUTER = auto()
    """`Deferred custom tools are only supported on Anthropic models ...`."""
    REJECT_REFERENCES = auto()
    """Deferral passes, and the first `tool_reference` is an unknown tag."""
    REJECT_SERVER_SEARCH = auto()
    """`tool_search_server not supported in your workspace.`"""
    REJECT_SERVER_SEARCH_TAG = auto()
    """The search tool's type is an unknown tag."""
    REJECT_STRICT = auto()
    """`tools.N.custom.strict: Extra inputs are not permitted`."""
    REJECT_STRUCTURED_OUTPUT = auto()
    """`structured_outputs not supported in your workspace.`, for an output format or a strict tool."""
    REJECT_LONG_TTL = auto()
    """A marker's `ttl` is an extra input."""
    REJECT_CACHE_MARKERS = auto()
    """`cache_control` is an extra input."""
    REJECT_BETAS = auto()
    """Any beta is an unexpected value."""
    REJECT_SYSTEM_ROLE = auto()
    """A 422 for a system message."""
    NO_COUNT_TOKENS = auto()
    """A 404 from `count_tokens`."""

    # A feature is rejected, and the error names nothing.
    OPAQUE_REJECT = auto()
    """`Invalid request Error` for any deferred tool."""
    LATE_REJECT = auto()
    """Deferral passes, and the first `tool_reference` gets `Invalid request Error`."""

    # Content is rejected, with the path of each offending block.
    DEAD_URLS = auto()
    """No image or document can be downloaded: `media_download_failed`."""
    REJECT_CORRUPT_IMAGES = auto()
    """Placeholder data no longer passes for an image: `media_processing_failed`."""

    # The model misbehaves.
    EMPTY_AFTER_RESULTS_AND_TEXT = auto()
    """Text straight after tool results gets an empty `end_turn`, and plays no step."""

    # The request is changed on its way.
    SILENT_STRIP = auto()
    """Deferred tools are all put in the prompt, and references do nothing."""
    SILENT_BLANK = auto()
    """References and tool additions vanish."""
    DEMOTE_SERVER_SEARCH = auto()
    """The search tool becomes an ordinary function, which the client is asked to run."""
    EMULATED_DEFERRAL = auto()
    """Each referenced tool joins the resident ones, so every discovery loses the cache."""
    DROP_BETAS = auto()
    """The beta header is lost, while the fields that need it are forwarded."""
    REWRITE_MARKERS = auto()
    """A five-minute marker is put on the last tool, whatever that clashes with."""
    REWRITE_NAMES = auto()
    """Tools are renamed but references are not, so a reference to a tool that was sent is not found."""
    HIDDEN_RETRY = auto()
    """Stale thinking is removed and the request answered. The health check still counts the refusal."""
    DROP_CACHE_MARKERS = auto()
    DROP_LONG_TTL = auto()
    SPREAD_BACKENDS = auto()
    """Requests go round three backends with separate caches, unless the session header pins one."""

    # The response is changed on its way.
    NO_USAGE = auto()
    NO_CACHE_USAGE = auto()
    """The cache fields are absent, and `input_tokens` is the whole input."""
    ZERO_USAGE = auto()
    DOUBLE_USAGE = auto()
    LATE_USAGE = auto()
    """A stream starts with zeros, and has the real counts only at its end."""
    HIDE_MODEL = auto()
    """A response names the alias. The real model is in the `x-litellm-model-name` header."""

    # How errors are worded. These refuse nothing by themselves.
    OPAQUE_ERRORS = auto()
    """Every 400 is `Invalid request Error`."""
    ECHO_422 = auto()
    """Every 400 is a 422 that holds the whole request."""
    WRAP_LITELLM = auto()
    WRAP_OPENROUTER = auto()
