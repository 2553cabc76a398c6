"""A `$ref` is looked up in its own document and nowhere else, so nothing is ever fetched."""

import re
from collections import deque
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from warmloop.conversation.encoding import Json
from warmloop.tools.schema.vocabulary import DEFS


class References:
    """Gives each schema that is referred to a name in `$defs`, wherever it stood."""

    def __init__(self, document: Json) -> None:
        self._document = document
        self._names: dict[int, str] = {}
        self._taken: set[str] = set()
        self.pending: deque[tuple[str, Json | bool]] = deque()
        """Schemas that have a name, and have yet to be put in `$defs`."""

    def relocate(self, reference: object) -> str | None:
        """The reference's new spelling, or None if it leads to no schema in this document."""
        if not isinstance(reference, str) or not isinstance(target := self._find(reference), (dict, bool)):
            return None
        if id(target) not in self._names:
            name = re.sub(r"[^a-zA-Z0-9_.-]+", "", reference.rpartition("/")[2])[:64] or "root"
            while name in self._taken:
                name = f"{name}_{len(self._taken)}"
            self._taken.add(name)
            self._names[id(target)] = name
            self.pending.append((name, target))
        return DEFS + self._names[id(target)]

    def _find(self, reference: str) -> object:
        base, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._labelled.get(reference)
        node: Any = self._labelled.get(base) if base else self._document
        for step in unquote(fragment).split("/")[1:]:
            try:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
            except (LookupError, TypeError, ValueError):
                return self._labelled.get(reference)
        return node

    @cached_property
    def _labelled(self) -> dict[str, object]:
        """Schemas by id and by anchor, and definitions that were pasted in below the root."""
        found: dict[str, object] = {}
        nodes: list[Any] = [self._document]
        for node in nodes:
            if isinstance(node, list):
                nodes += node
            elif isinstance(node, dict):
                nodes += node.values()
                for keyword, prefix in (("$id", ""), ("id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
                    if isinstance(node.get(keyword), str):
                        found.setdefault(prefix + node[keyword].removesuffix("#"), node)
                for keyword in ("$defs", "definitions"):
                    for name, schema in node[keyword].items() if isinstance(node.get(keyword), dict) else ():
                        found.setdefault(f"#/{keyword}/{name}", schema)
        return found
