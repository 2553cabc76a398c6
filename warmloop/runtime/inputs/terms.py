"""A run's own settings. They are in the log, so that a resume inherits them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from warmloop.conversation.encoding import plain_copy
from warmloop.conversation.entries import Resume, StepDown, Terms
from warmloop.conversation.errors import ConfigError
from warmloop.conversation.log import Conversation
from warmloop.policies.cache.ttl import LIFETIMES, request_history
from warmloop.policies.retry import Failure
from warmloop.runtime.run import Run
from warmloop.runtime.session import RUN_SETTINGS


def chosen_terms(conversation: Conversation, options: Mapping[str, Any], now: float, *, is_new: bool) -> Terms:
    """The settings that were given, over those of the last prompt's run unless this one has a prompt of its own."""
    terms = conversation.state.terms
    if is_new:
        terms = Terms(overloaded=terms.overloaded if terms.overloaded and _is_in_use(conversation, now) else None)
    given = {name: _stored(name, value) for name in RUN_SETTINGS if (value := options.get(name)) is not None}
    if (tools := options.get("client_tools")) is not None:
        given["client_tools"] = tuple(_stored("client_tools", list(tools)))
    return replace(terms, **given) if given else terms


def _stored(name: str, value: object) -> Any:
    try:
        return plain_copy(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{name} must be JSON: {error}") from None


def _is_in_use(conversation: Conversation, now: float) -> bool:
    """A change of model loses the cache, so the way back waits for a pause that has lost it anyway."""
    history = request_history(conversation)
    return now < history.at + LIFETIMES[history.ttl or "5m"]


async def fall_back(run: Run, failure: Failure) -> bool:
    """Go over to the fallback model, if this failure calls for it. Returns whether the run did."""
    model, fallback = run.settings.model, run.settings.fallback_model
    if not (failure.is_overload and fallback) or fallback == model or run.state.mid_turn:
        return False
    run.record(StepDown(model, f"it stayed overloaded, so {fallback} takes over"))
    await run.append(Resume(terms := replace(run.state.terms, overloaded=model)))
    run.session = run.spending.session = run.session.under(terms)
    run.observer.note_model(fallback)
    return True
