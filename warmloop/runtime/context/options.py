"""The fields of a request that can change without a rewrite. They are logged only when they do change."""

from warmloop.conversation.blocks import is_forced, unforced
from warmloop.conversation.encoding import Json, plain_copy
from warmloop.conversation.entries import Note, Options, Ttl
from warmloop.policies.delivery import Feature, Losses
from warmloop.policies.progress import USUAL_MAX_TOKENS, default_max_tokens, room_for_reply
from warmloop.runtime.cache.ttl import choose_ttl
from warmloop.runtime.context.prefix import log_loss
from warmloop.runtime.run import Run


async def update_options(run: Run, lost: Losses) -> None:
    settings = run.settings
    fields: Json = {"max_tokens": await _max_tokens(run, lost), **settings.extra_body}
    if run.state.replies and is_forced(fields.get("tool_choice")):  # or the model could never answer
        fields["tool_choice"] = unforced(fields["tool_choice"])
    if settings.metadata:
        fields["metadata"] = settings.metadata
    if (output := run.output) and output.format and Feature.STRUCTURED_OUTPUT not in lost:
        fields["output_config"] = {**fields.get("output_config", {}), "format": output.format}
    elif output and output.instruction:
        if output.format:
            await log_loss(run, Feature.STRUCTURED_OUTPUT, lost)
        await _say_once(run, Note(output.instruction))
    for feature in (*map(Feature.beta, settings.betas), Feature.CACHING, Feature.USAGE) if lost else ():
        await log_loss(run, feature, lost)
    ttl, logged = await _ttl(run, lost), run.state.options
    is_logged = logged and logged.ttl == ttl and logged.fields == fields
    if not is_logged and (options := Options(ttl, plain_copy(fields))) != logged:  # the log has lists for tuples
        await run.append(options)


async def _max_tokens(run: Run, lost: Losses) -> int:
    given, state, model = run.settings.max_tokens, run.state, run.session.model
    if Feature.LONG_REPLIES in lost:
        await log_loss(run, Feature.LONG_REPLIES, lost)
        return given or USUAL_MAX_TOKENS
    # A conversation that has got by with the usual room keeps it, so that its endpoint isn't put to the test again.
    keeps_usual = state.options and state.options.fields.get("max_tokens") == USUAL_MAX_TOKENS
    start = given or (USUAL_MAX_TOKENS if keeps_usual else default_max_tokens(model))
    return room_for_reply(start, state.cut_off_calls, model)


async def _ttl(run: Run, lost: Losses) -> Ttl | None:
    if Feature.CACHE_MARKERS in lost:
        await log_loss(run, Feature.CACHE_MARKERS, lost)
        return None
    if (ttl := choose_ttl(run)) == "1h" and Feature.ONE_HOUR_TTL in lost:
        await log_loss(run, Feature.ONE_HOUR_TTL, lost)
        return "5m"
    return ttl


async def _say_once(run: Run, note: Note) -> None:
    """Say something that must stand after the user's current request, unless it still does."""
    state = run.state
    since = state.prompt.position if state.prompt else 0
    if not state.mid_turn and not any(item.position > since and item.entry == note for item in state.context):
        await run.append(note)
