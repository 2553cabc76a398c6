"""Loading the tools that a profile expects a new prompt to need, so that the model needn't search for them."""

from functools import partial

from warmloop.conversation.blocks import text_of
from warmloop.conversation.entries import Preload, Prompt
from warmloop.conversation.state import State
from warmloop.policies.preloading import worth_preloading
from warmloop.runtime.context.discovery import available, introductions, is_unseen, unseen
from warmloop.runtime.run import Run
from warmloop.tools import lookup
from warmloop.tools.profile.profile import with_matches
from warmloop.tools.threads import in_thread


async def load_predicted(run: Run) -> None:
    profile, state, catalog = run.settings.profile, run.state, run.session.catalog
    if not (profile and (prompt := _new_prompt(state)) and (chances := profile.tools_for_prompt(prompt))):
        return
    await run.session.connections.settled_for([tool for tool in chances if not catalog.get(tool)])
    chances = await in_thread(partial(with_matches, chances, prompt, catalog), abandon_on_cancel=True)

    tools = [tool for tool in available(run, list(chances)[: lookup.MOST_TOOLS]) if is_unseen(state, tool)]
    tools = [tools[index] for index in worth_preloading([(chances.get(t.id, 0), t.wire.tokens) for t in tools])]
    if tools := [tools[index] for index in lookup.affordable([tool.wire.tokens for tool in tools])]:
        call_id, remark = f"toolu_load_{len(run.conversation.entries)}", "\n".join(introductions(catalog, state, tools))
        await run.append(Preload(call_id, tuple(unseen(state, tools)), "", remark, is_predicted=True))


def _new_prompt(state: State) -> str:
    """The text of the prompt that ends the context, unless it has had its preload, or nothing is deferred."""
    assert state.prefix
    match [item.entry for item in state.context[-2:]]:
        case [Preload(is_predicted=True), _]:
            return ""
        case [*_, Prompt(content=content)] if state.prefix.delivery != "eager" and not state.replies:
            return text_of(content)
    return ""
