"""What many conversations have in common. Each is read once, and only its counts and diagnoses are kept."""

from collections import Counter
from dataclasses import dataclass, field

from warmloop.conversation.log import Conversation
from warmloop.conversation.usage import CacheDiagnosis, add_known
from warmloop.policies.cache.first_requests import REMEMBERED, FirstRequest, reclassify
from warmloop.telemetry.report.ledger import Ledger, Misses, misses_by_cause, priced_as, read_ledger

_WORTH_PINNING = 0.5


@dataclass(slots=True)
class Overview:
    conversations: int = 0
    requests: int = 0
    cost: float | None = 0.0
    found_nothing: Counter[str] = field(default_factory=Counter)
    """By the line of a query."""
    led_to_no_call: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By query and best hit."""
    preloaded: Counter[str] = field(default_factory=Counter)
    preloaded_and_used: Counter[str] = field(default_factory=Counter)
    sizes: dict[str, int] = field(default_factory=dict)

    _diagnoses: list[CacheDiagnosis] = field(default_factory=list)
    _first_requests: list[FirstRequest] = field(default_factory=list)
    _found_and_called: Counter[str] = field(default_factory=Counter)
    _pinned: Counter[str] = field(default_factory=Counter)
    _called: set[str] = field(default_factory=set)

    def add(self, conversation: Conversation) -> None:
        ledger = read_ledger(conversation)
        self.conversations += 1
        self.requests += len(ledger.requests)
        self.cost = add_known(self.cost, conversation.cost)
        self.sizes |= ledger.sizes
        self._called.update(ledger.called)
        self._add_requests(conversation.id, ledger)
        for position, search in ledger.searches:
            self.found_nothing.update(map(_normal, search.missed))
            if search.tools and not ledger.led_to_a_call(position, search):
                self.led_to_no_call[_normal(search.query), search.tools[0]] += 1
        for position, _, preload in ledger.preloads:
            self.preloaded.update(each.tool for each in preload.found)
            self.preloaded_and_used.update(ledger.was_used(position, preload))
        found = {each.tool for _, search in ledger.searches for each in search.loaded}
        self._found_and_called.update(sorted(found.intersection(ledger.called)))
        # An eager prefix holds every tool, whether or not anyone pinned it.
        if (prefix := conversation.state.prefix) and prefix.delivery != "eager":
            self._pinned.update(prefix.pinned.values())

    def _add_requests(self, conversation_id: str, ledger: Ledger) -> None:
        first = next((each for each in ledger.requests if each.kind == "turn"), None)
        if first and first.prefix:
            self._first_requests.append(FirstRequest(conversation_id, first.prefix, first.bill))
        self._diagnoses += (each.bill.cache for each in ledger.requests if each is not first and each.bill.cache.cause)

    def misses(self) -> list[Misses]:
        """First requests are compared again, since conversations in different processes couldn't see each other."""
        first_requests = sorted(self._first_requests, key=lambda each: each.bill.at)
        firsts = [
            reclassify(each, first_requests[max(index - REMEMBERED, 0) : index], priced_as(each.bill))
            for index, each in enumerate(first_requests)
        ]
        return misses_by_cause([*firsts, *self._diagnoses])

    def worth_pinning(self) -> list[tuple[str, int]]:
        """Tools that at least half of the conversations had to search for and then called, with how many did."""
        least = max(2, _WORTH_PINNING * self.conversations)
        return [(tool, count) for tool, count in self._found_and_called.most_common() if count >= least]

    def unused_pins(self) -> list[tuple[str, int]]:
        """Pinned tools that nothing called, with the number of conversations that carried them."""
        return [(tool, count) for tool, count in self._pinned.most_common() if tool not in self._called]


def _normal(query: str) -> str:
    return " ".join(query.lower().split())[:200]
