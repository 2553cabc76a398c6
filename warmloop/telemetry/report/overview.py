"""What many conversations have in common. Each is read once, and only its counts and diagnoses are kept."""

from collections import Counter
from dataclasses import dataclass, field

from warmloop.conversation.log import Conversation
from warmloop.conversation.usage import Bill, CacheDiagnosis, Total
from warmloop.policies.cache.first_requests import REMEMBERED, FirstRequest, reclassify
from warmloop.telemetry.report.ledger import Ledger, Misses, misses_by_cause, priced_as, read_ledger

_WORTH_PINNING = 0.5


@dataclass(slots=True)
class Overview:
    conversations: int = 0
    found_nothing: Counter[str] = field(default_factory=Counter)
    """By the line of a query."""
    led_to_no_call: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By query and best hit."""
    preloaded: Counter[str] = field(default_factory=Counter)
    preloaded_and_used: Counter[str] = field(default_factory=Counter)
    sizes: dict[str, int] = field(default_factory=dict)

    _total: Total = field(default_factory=Total)
    _own_bills: Counter[int] = field(default_factory=Counter)
    """By hash."""
    _nested_bills: set[Bill] = field(default_factory=set)
    _diagnoses: list[CacheDiagnosis] = field(default_factory=list)
    _first_requests: list[FirstRequest] = field(default_factory=list)
    _found_and_called: Counter[str] = field(default_factory=Counter)
    _pinned: Counter[str] = field(default_factory=Counter)
    _called: set[str] = field(default_factory=set)

    @property
    def requests(self) -> int:
        return self._own_bills.total() + len(self._only_nested())

    @property
    def cost(self) -> float | None:
        return Total.of([self._total, *self._only_nested()]).cost

    def add(self, conversation: Conversation) -> None:
        ledger = read_ledger(conversation)
        self.conversations += 1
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
        for each in ledger.requests:
            if each.kind == "nested":
                self._nested_bills.add(each.bill)
                continue
            self._total += each.bill
            self._own_bills[hash(each.bill)] += 1
            if each is not first and each.bill.cache.cause:
                self._diagnoses.append(each.bill.cache)

    def _only_nested(self) -> list[Bill]:
        """A run inside a call is billed in each enclosing log, and in its own, which may be here too."""
        return [bill for bill in self._nested_bills if hash(bill) not in self._own_bills]

    def misses(self) -> list[Misses]:
        """First requests are compared again, since conversations in different processes couldn't see each other."""
        first_requests = sorted(self._first_requests, key=lambda each: each.bill.at)
        firsts = [
            reclassify(each, first_requests[max(index - REMEMBERED, 0) : index], priced_as(each.bill))
            for index, each in enumerate(first_requests)
        ]
        return misses_by_cause([*firsts, *self._diagnoses, *(bill.cache for bill in self._only_nested())])

    def worth_pinning(self) -> list[tuple[str, int]]:
        """Tools that at least half of the conversations had to search for and then called, with how many did."""
        least = max(2, _WORTH_PINNING * self.conversations)
        return [(tool, count) for tool, count in self._found_and_called.most_common() if count >= least]

    def unused_pins(self) -> list[tuple[str, int]]:
        """Pinned tools that nothing called, with the number of conversations that carried them."""
        return [(tool, count) for tool, count in self._pinned.most_common() if tool not in self._called]


def _normal(query: str) -> str:
    return " ".join(query.lower().split())[:200]
