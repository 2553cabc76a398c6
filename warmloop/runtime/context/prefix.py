"""The prefix is built from what is configured, and is replaced only when the application or the endpoint forces it."""

from collections.abc import Iterable, Iterator
from typing import Any

from warmloop.conversation.blocks import HISTORY_TOOL_NAME, notice
from warmloop.conversation.encoding import Json, digest, plain_copy
from warmloop.conversation.entries import Delivery, Prefix, RewriteReason, StepDown, defers
from warmloop.conversation.errors import ModelError
from warmloop.conversation.state import State
from warmloop.policies.delivery import SERVER_DELIVERIES, Feature, Losses, is_small, possible
from warmloop.runtime.run import Run
from warmloop.runtime.session import Session
from warmloop.runtime.settings import Settings
from warmloop.tools import builtin, lookup
from warmloop.tools.schema.strict import mark_strict
from warmloop.tools.skill import Skill
from warmloop.tools.tool import Tool


async def wanted_delivery(session: Session, prefix: Prefix | None) -> Delivery:
    """What the agent asks for. Once `auto` has chosen for a conversation, only the application reopens that."""
    settings = session.settings
    if settings.delivery != "auto":
        return settings.delivery
    if prefix and prefix.tools_digest == _digest(session, prefix.wanted):
        return prefix.wanted
    threshold = settings.search_threshold
    if threshold is None and session.catalog.servers:
        return "reference"
    if threshold:
        await session.connections.ready(everything=True)
    most_tokens = None if threshold is None else int(threshold * session.model.window)
    return "eager" if session.once(_is_small, most_tokens, version=session.tools_version) else "reference"


def _is_small(session: Session, most_tokens: int | None) -> bool:
    def deferrable() -> Iterator[Tool]:
        denies = session.settings.permissions.denies
        return (tool for tool in session.catalog if not (tool.pinned or denies(tool)) and session.definition(tool))

    if not is_small((tool.wire.tokens for tool in deferrable()), most_tokens):
        return False
    # A folder of skills grows as a server's list does, and the prefix is to stay as it is.
    return most_tokens is not None or not any(isinstance(tool, Skill) for tool in deferrable())


def may_step_down(settings: Settings[Any]) -> bool:
    return settings.step_down and settings.delivery != "reference"


async def update_prefix(run: Run, wanted: Delivery, lost: Losses) -> None:
    """Log the first prefix, or a rewrite if the one in force can't be kept."""
    session, current = run.session, run.state.prefix
    delivery = possible(wanted, lost)
    if delivery != wanted:
        feature = Feature.DEFERRAL if delivery == "dispatch" else Feature.SERVER_SEARCH
        if not may_step_down(run.settings):
            raise ModelError(f"the delivery {wanted!r} needs {feature}, and may not step down: {lost[feature]}")
        await log_loss(run, feature, lost)
    if Feature.STRICT in lost and any(tool.strict for tool in run.settings.own_tools):
        await log_loss(run, Feature.STRICT, lost)
    if run.settings.compaction and run.settings.compaction.server:
        await log_loss(run, Feature.SERVER_COMPACTION, lost)

    reason = _reason_to_rewrite(session, run.state, wanted, delivery)
    if current is None or (reason and (reason == "step_down" or not run.state.mid_turn)):
        await session.connections.ready(everything=delivery == "eager")
        await run.append(_build(session, run.state, wanted, delivery, reason))


async def rebuilt_prefix(session: Session, state: State) -> Prefix | None:
    """The prefix as it would be made now, if its tools differ. A server's changes are otherwise no reason to."""
    assert state.prefix
    await session.connections.ready(everything=state.prefix.delivery == "eager")
    prefix = _build(session, state, state.prefix.wanted, state.prefix.delivery, "tools")
    return prefix if (prefix.tools, prefix.directory) != (state.prefix.tools, state.prefix.directory) else None


async def log_loss(run: Run, feature: Feature, lost: Losses) -> None:
    """Log that the conversation goes without a feature that it would have used."""
    if feature in lost and feature not in run.state.lost:
        await run.append(StepDown(str(feature), lost[feature]))


def _reason_to_rewrite(session: Session, state: State, wanted: Delivery, delivery: Delivery) -> RewriteReason | None:
    if (current := state.prefix) is None:
        return None
    settings, lost = session.settings, state.lost
    changes: dict[RewriteReason, bool] = {
        "step_down": (current.wanted == wanted and current.delivery != delivery)
        or (Feature.STRICT in lost and any(tool.get("strict") for tool in current.tools))
        or (Feature.SERVER_COMPACTION in lost and "context_management" in current.settings),
        "model": current.model != settings.model,
        "system": current.system != settings.system and current.system != plain_copy(settings.system),
        "tools": current.tools_digest != _digest(session, current.wanted)
        or not state.tools.set_aside.isdisjoint(current.pinned.values())
        or (state.is_shortened and current.delivery == "eager" and not current.holds(HISTORY_TOOL_NAME)),
        "delivery": current.wanted != wanted,
        "settings": current.settings != _body_settings(session, state),
    }
    return next((reason for reason, changed in changes.items() if changed), None)


def _build(
    session: Session, state: State, wanted: Delivery, delivery: Delivery, reason: RewriteReason | None
) -> Prefix:
    settings = session.settings
    wanted_tools = [*resident_tools(session, delivery), *session.client_tools.values()]
    resident = [tool for tool in wanted_tools if tool.id not in state.tools.set_aside]
    api_names = {tool.get("name") for tool in settings.all_api_tools}
    plain = [tool for tool in resident if tool.id not in api_names]
    definitions = {tool.id: tool.wire.definition for tool in plain}
    if Feature.STRICT not in state.lost:
        strict = [tool.id for tool in plain if tool.strict]
        definitions |= zip(strict, mark_strict([definitions[each] for each in strict]), strict=True)

    instructions = lookup.instructions(session.catalog, (tool.server for tool in resident))
    searches = delivery != "eager" or bool(session.catalog.servers)
    # Other deliveries load this tool once it is needed. Here that would cost the cached prefix.
    recalls = delivery == "eager" and (state.is_shortened or bool(settings.compaction and (searches or resident)))
    tools = [
        *(_ways_to_search(delivery) if searches else ()),
        *([builtin.READ_RESULT] if searches or resident or recalls else ()),
        *([builtin.SEARCH_HISTORY] if recalls else ()),
        *([builtin.RUN_CODE] if settings.code else ()),
        *definitions.values(),
        *([notice(builtin.SERVER_NOTES, "\n".join(instructions))] if instructions else ()),
        *_api_tools(settings, delivery in SERVER_DELIVERIES),
        *([builtin.PLACEHOLDER] if defers(delivery) else ()),
    ]
    return Prefix(
        model=settings.model,
        system=settings.system,
        directory=session.once(_directory) if searches else "",
        delivery=delivery,
        tools=tuple(tools),
        pinned={tool.wire_name: tool.id for tool in resident},
        settings=_body_settings(session, state),
        wanted=wanted,
        tools_digest=_digest(session, wanted),
        reason=reason,
    )


def resident_tools(session: Session, delivery: Delivery) -> list[Tool]:
    """The tools that belong in a prefix made now. The catalog is read once for each of its versions."""
    return session.once(_usable_residents, delivery == "eager", version=session.tools_version)


def _usable_residents(session: Session, everything: bool) -> list[Tool]:
    return session.usable(_resident(session.settings, session.catalog, everything))


def _resident(settings: Settings[Any], tools: Iterable[Tool], everything: bool) -> list[Tool]:
    api_names = {tool.get("name") for tool in settings.all_api_tools}
    return [tool for tool in tools if everything or tool.pinned or tool.id in api_names]


def _ways_to_search(delivery: Delivery) -> list[Json]:
    if delivery in SERVER_DELIVERIES:
        return [builtin.SERVER_SEARCH_TOOLS[delivery]]
    return [builtin.SEARCH_TOOLS] if defers(delivery) else [builtin.SEARCH_TOOLS, builtin.CALL_TOOL]


def _api_tools(settings: Settings[Any], may_defer: bool) -> list[Json]:
    permissions = settings.permissions
    return [
        *(plain_copy(tool) for tool in settings.all_api_tools if not permissions.denies_name(tool.get("name", ""))),
        *(connector.toolset(permissions, may_defer) for connector in settings.connectors),
    ]


def _digest(session: Session, wanted: Delivery) -> str:
    own, clients = session.once(_tools_digest, wanted), session.client_tools.values()
    return digest([own, *(tool.wire.definition for tool in clients)]) if clients else own


def _tools_digest(session: Session, wanted: Delivery) -> str:
    """Covers what the application put in the prefix, and nothing that an MCP server can change."""
    settings, everything = session.settings, wanted == "eager"
    own = _resident(settings, settings.own_tools, everything)
    definitions = [(session.definition(tool), tool.strict) for tool in own]
    needs_search = everything and bool(session.catalog.servers)
    return digest([definitions, _api_tools(settings, True), bool(settings.code), needs_search])


def _body_settings(session: Session, state: State) -> Json:
    settings, compaction = session.settings, session.settings.compaction
    fields: Json = {}
    if settings.thinking:
        fields["thinking"] = plain_copy(settings.thinking)
    if settings.effort:
        fields["output_config"] = {"effort": settings.effort}
    if compaction and compaction.server and Feature.SERVER_COMPACTION not in state.lost:
        trigger = compaction.server_trigger(session.model)
        # The pause lets the tools in use be restored before the model goes on.
        edit: Json = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": trigger}}
        edit["pause_after_compaction"] = True
        if compaction.instructions:
            edit["instructions"] = f"Summarise the conversation, and call no tool. {compaction.instructions}"
        fields["context_management"] = {"edits": [edit]}
    return fields


def _directory(session: Session) -> str:
    advice = "You have more tools than you can see. Search for one before you say that something can't be done."
    servers = lookup.directory(session.catalog, session.settings.permissions)
    return f"{advice} There are tools for:\n{servers}" if servers else advice
