"""The pure judgements, on figures that the emulator doesn't produce."""

import random

import pytest

from warmloop.conversation.usage import Bill, CacheDiagnosis, Usage
from warmloop.policies.fallback import probes as probe
from warmloop.policies.fallback.usage_checks import CacheRecord, Step, blanked, miscounted


def bill(tokens, estimate):
    return Bill(0, Usage(tokens), None, estimate)


@pytest.mark.parametrize("hidden_prompt", [50, 600])
@pytest.mark.parametrize("tokens_per_word", [1, 1.3, 2])
def test_the_probe_is_read_alike_whatever_the_tokenizer(hidden_prompt, tokens_per_word):
    sizes = (0, probe.REFERENCED_TOKENS, probe.REFERENCED_TOKENS + probe.UNREFERENCED_TOKENS)
    readings = [probe.handling((hidden_prompt + size) * tokens_per_word) for size in sizes]

    assert readings == ["blanked", "deferred", "loaded"]


@pytest.mark.parametrize("scale", [0.55, 1, 1.3])
@pytest.mark.parametrize("other_tokens", [30, 300])
def test_blanking_shows_whatever_the_error_in_our_estimate(scale, other_tokens):
    def step(schema_seen):
        after = 5_000 + other_tokens
        return Step(
            bill(round(5_000 * scale), 5_000),
            bill(round((after + schema_seen) * scale), after + 600),
            600,
            other_tokens,
        )

    assert blanked(step(600)) is None
    assert blanked(step(0))


@pytest.mark.parametrize(
    ("usage", "counted", "is_wrong"),
    [
        (Usage(20, 5_980, 0), 3_000, True),
        (Usage(3_000, 2_500, None), 3_000, True),
        (Usage(12, None, None), 3_000, True),
        (Usage(10, 2_990, 0), 3_000, False),
        (Usage(3_000), 40, False),  # the gateway counted the messages without the tools
        (Usage(3_000), 400_000, False),  # or with the whole deferred catalog
    ],
)
def test_usage_is_distrusted_only_for_a_known_kind_of_miscount(usage, counted, is_wrong):
    assert bool(miscounted(usage, counted, estimate=3_000)) == is_wrong


def is_blamed(outcomes):
    record, before = CacheRecord(), Bill(0, Usage(), None, 0, CacheDiagnosis(kept_seconds=300))
    for is_discovery, is_hit in outcomes:
        cache = CacheDiagnosis(cause=None if is_hit else "endpoint_lost", expected_tokens=9, read_tokens=9 * is_hit)
        record = record.after(Step(before, Bill(1, Usage(), None, 0, cache), 500 * is_discovery))
        if record.breaks_at_discoveries:
            return True
    return False


@pytest.mark.parametrize("miss_rate", [0.02, 0.2, 0.67, 1])
def test_misses_that_fall_anywhere_are_seldom_blamed_on_discoveries(miss_rate):
    chance = random.Random(0)
    hours = [[(chance.random() < 0.3, chance.random() >= miss_rate) for _ in range(100)] for _ in range(50)]

    assert sum(map(is_blamed, hours)) <= 3


def test_a_gateway_that_begins_to_miss_at_discoveries_is_caught_after_any_past():
    past = [(True, True), (False, True)] * 200

    assert not is_blamed([*past, *[(True, False), (False, True)] * 3])
    assert is_blamed([*past, *[(True, False), (False, True)] * 8])
