import pytest

from warmloop import Prices
from warmloop.policies.cache.ttl import RequestHistory, allows_refresh, better_ttl, refresh_pays
from warmloop.policies.compaction import share_of_trigger

PRICES = Prices(input=2, output=10, cache_read=0.1, cache_write_5m=2.5, cache_write_1h=4)


def after(gaps, ttl="5m", growth=5_000):
    history = RequestHistory().after(0, growth, ttl)
    for gap in gaps:
        history = history.after(history.at + gap, history.tokens + growth, ttl)
    return history


def test_a_warm_cache_is_never_given_up_for_an_hour():
    history = after([600] * 5)
    assert better_ttl(history, history.at + 299, history.tokens, PRICES) == "5m"
    assert better_ttl(history, history.at + 300, history.tokens, PRICES) == "1h"
    assert better_ttl(history.rewritten(), history.at + 1, 10_000, PRICES) == "1h"


def test_moving_up_has_to_pay_for_a_prefix_that_is_still_warm():
    history = after([600, 600], growth=50_000).rewritten()
    assert better_ttl(history, history.at, 100_000, PRICES) == "1h"
    assert better_ttl(history, history.at, 100_000, PRICES, warm_prefix=50_000) == "5m"


def test_moving_up_has_to_pay_the_premium_on_the_context_that_it_writes():
    history = after([10] * 9)
    assert better_ttl(history, history.at + 600, history.tokens, PRICES) == "5m"
    history = after([10] * 8 + [600])
    assert better_ttl(history, history.at + 600, history.tokens, PRICES) == "1h"


@pytest.mark.parametrize(
    ("gaps", "pause", "at_prompt", "share"),
    [
        ([10], 10, True, 1),
        ([600], 10, False, 1),
        ([600], 10, True, 0.6),
        ([], 600, False, 0.6),
        ([600] * 3, 600, True, 0.4),
    ],
)
def test_the_more_a_user_pauses_the_earlier_a_summary_is_due(gaps, pause, at_prompt, share):
    history = after(gaps)
    assert share_of_trigger(history, history.at + pause, at_prompt=at_prompt) == share


def test_one_break_in_a_long_busy_conversation_changes_nothing():
    history = RequestHistory(0, "5m", tokens=80_000, written=280_000, usual_tokens=80_000)
    assert better_ttl(history, 600, history.tokens, PRICES) == "5m"


def test_absences_count_against_an_hour():
    history = after([600, *[5_000] * 4], ttl="1h")
    assert better_ttl(history, history.at + 10, history.tokens, PRICES) == "5m"


def test_old_habits_fade():
    assert after([600] * 10 + [10] * 300).gaps_under_1h < 0.1


@pytest.mark.parametrize(("old", "new", "ttl", "better"), [(600, 86_400, "1h", "5m"), (86_400, 600, "5m", "1h")])
def test_a_chat_that_hardly_grows_still_follows_a_change_of_habit(old, new, ttl, better):
    history = after([old] * 100 + [new] * 12, ttl, growth=100)
    assert better_ttl(history, history.at + new, history.tokens, PRICES) == better


@pytest.mark.parametrize(("ttl", "most"), [("5m", 23), ("1h", 38)])
def test_refreshes_go_on_until_they_add_up_to_a_write(ttl, most):
    history = after([], ttl)
    assert refresh_pays(history, most - 1, PRICES)
    assert not refresh_pays(history, most + 1, PRICES)


def test_settings_that_the_api_takes_in_a_refresh_are_no_obstacle():
    fields = {"thinking": {"type": "adaptive"}, "tool_choice": {"type": "auto"}, "output_config": {"effort": "low"}}
    assert allows_refresh(fields)
