"""Which tools the model has been shown, which of their schemas it still has, and which it is owed again."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from warmloop.conversation.context import Item, Round
from warmloop.conversation.entries import Answer, Discovery, Prefix, Preload, Reply


@dataclass
class ShownTools:
    known: dict[str, Discovery] = field(default_factory=dict)
    """Every tool ever shown, by its name on the wire."""
    loaded: dict[str, Discovery] = field(default_factory=dict)
    """Those whose schemas are in the context now."""
    quoted: set[str] = field(default_factory=set)
    """Those of them that are there only as text in an error."""
    last_used: dict[str, int] = field(default_factory=dict)
    """By tool id, the position of its latest call."""
    evicted: list[str] = field(default_factory=list)
    """The ids of tools in use whose schemas a rewrite took away, most recently used first."""
    set_aside: set[str] = field(default_factory=set)

    def id_of(self, name: str) -> str:
        """The id behind a name on the wire. A name that was never shown is taken for an id."""
        return found.tool if (found := self.known.get(name)) else name

    def names(self, prefix: Prefix | None) -> set[str]:
        return {*self.known, *(tool.get("name", "") for tool in (prefix.tools if prefix else ()))}

    def load(self, carrier: Reply | Answer | Preload) -> None:
        is_quote = isinstance(carrier, Answer) and carrier.is_error
        for found in carrier.found:
            if found.tool not in self.set_aside:
                if is_quote and found.name not in self.loaded:
                    self.quoted.add(found.name)
                elif not is_quote:
                    self.quoted.discard(found.name)
                self.known[found.name] = self.loaded[found.name] = found

    def reload(self, items: Iterable[Item], prefix: Prefix | None) -> None:
        """Work out which schemas a rewrite has left in the context, and which it should give back."""
        before = {found.tool for found in self.loaded.values()}.union(self.evicted)
        self.loaded, self.quoted = {}, set()
        recalled: set[str] = set()
        for carrier in _carriers(items):
            if carrier.found:
                self.load(carrier)
            if isinstance(carrier, Answer) and carrier.recalled:
                recalled.update(carrier.recalled)
        if prefix:
            for definition in prefix.tools:
                if tool := prefix.pinned.get(name := definition.get("name", "")):
                    self.known[name] = self.loaded[name] = Discovery(tool, definition)
                    self.quoted.discard(name)
        gone = before - {found.tool for found in self.loaded.values()} - self.set_aside
        used = sorted(gone.intersection(self.last_used), key=self.last_used.__getitem__, reverse=True)
        # A kept result may tell the model that it has a schema already, and that has to stay true.
        self.evicted = list(dict.fromkeys([*sorted(gone & recalled), *used]))


def _carriers(items: Iterable[Item]) -> Iterator[Reply | Answer | Preload]:
    for _, entry in items:
        if isinstance(entry, Round):
            yield from entry.answers
        elif isinstance(entry, (Reply, Preload)):
            yield entry
