"""A context with stubs in the place of old results, and without the schemas that were never used."""

from collections.abc import Iterable
from dataclasses import replace

from warmloop.conversation.blocks import READ_TOOL_NAME, text_block
from warmloop.conversation.context import Item, Round
from warmloop.conversation.entries import Answer, Clearing, Discovery, Preload, Reply

_STUB = f'[Cleared to save room, after you saw it. {READ_TOOL_NAME} with id "{{}}" has it whole.]'
_STUB_OF_A_COPY = "[Cleared to save room. Make the call again to see it.]"
_UNLOADED = "[The tools found here were not used, and are unloaded. Search again to use one.]"


def cleared(context: Iterable[Item], clearing: Clearing) -> list[Item]:
    results, tools = set(clearing.results), set(clearing.tools)

    def used(found: Iterable[Discovery]) -> tuple[Discovery, ...]:
        return tuple(each for each in found if each.tool not in tools)

    def edit_answer(answer: Answer) -> Answer:
        if answer.call_id in results:
            stub = _STUB_OF_A_COPY if answer.sources else _STUB.format(answer.call_id)
            answer = replace(answer, content=(text_block(stub),), shown=None)
        if not (answer.found or answer.recalled):
            return answer
        found, recalled = used(answer.found), tuple(each for each in answer.recalled if each not in tools)
        if (found, recalled) == (answer.found, answer.recalled):
            return answer
        if not (found or answer.is_error):
            return Answer(answer.call_id, (text_block(_UNLOADED),))
        untrue = [each for each in answer.recalled if each in tools]
        remark = f"{answer.remark}\nUnloaded since: {', '.join(untrue)}" if untrue else answer.remark
        return replace(answer, found=found, recalled=recalled, remark=remark)

    # Loading a log repeats each clearing, so what an earlier one has dealt with must cost little.
    edited = list(context)
    for index, (position, entry) in enumerate(edited):
        if position >= clearing.before:
            continue
        if isinstance(entry, Round):
            if tools or not results.isdisjoint([each.call_id for each in entry.answers]):
                edited[index] = Item(position, replace(entry, answers=tuple(map(edit_answer, entry.answers))))
        elif tools and isinstance(entry, Reply | Preload) and entry.found:
            edited[index] = Item(position, replace(entry, found=used(entry.found)))
    return edited
