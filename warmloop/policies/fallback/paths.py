"""Which parts of a context an error points at. A gateway may renumber messages, so these are only suspects."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping

from warmloop.conversation.encoding import Json, to_bytes
from warmloop.conversation.entries import Part
from warmloop.policies.retry import Failure

_PATH = re.compile(r"messages[.\[](\d+)\]?(?:\.content[.\[](\d+)\]?)?(?:(?:\.tool_result)?\.content[.\[](\d+))?")


def pointed_at(failure: Failure, body: bytes, parts: Mapping[Part, Json]) -> list[list[Part]]:
    """For each path in the error, the parts below it."""
    text = " ".join(failure.paths) or str(failure.body or failure.message)
    paths = dict.fromkeys(tuple(int(step) for step in match.groups() if step) for match in _PATH.finditer(text))
    if not paths:
        return []
    equals: dict[bytes, deque[Part]] = {}
    for part, block in parts.items():
        equals.setdefault(to_bytes(block), deque()).append(part)
    # Equal blocks come in the same order in the request as in the context.
    sent = {at: same.popleft() for at, block in _blocks(json.loads(body)) if (same := equals.get(to_bytes(block)))}
    below = ([part for at, part in sent.items() if at[: len(path)] == path[: len(at)]] for path in paths)
    return [each for each in below if each]


def _blocks(body: Json) -> Iterator[tuple[tuple[int, ...], Json]]:
    for m, message in enumerate(body["messages"]):
        for b, block in enumerate(message["content"]):
            if block["type"] == "tool_result":
                yield from (((m, b, i), inner) for i, inner in enumerate(block["content"]))
            else:
                yield (m, b), {key: value for key, value in block.items() if key != "cache_control"}
