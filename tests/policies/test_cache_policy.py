import pytest

from warmloop import Prices
from warmloop.policies.cache.ttl import Rhythm, allows_refresh, better_ttl, refresh_time

PRICES = Prices(input=2, output=10, cache_read=0.1, cache_write_5m=2.5, cache_write_1h=4)


def after(gaps, ttl="5m", growth=5_000):
    rhythm = Rhythm().after(0, growth, ttl)
    for gap in gaps:
        rhythm = rhythm.after(rhythm.at + gap, rhythm.tokens + growth, ttl)
    return rhythm


def test_a_warm_cache_is_never_given_up_for_an_hour():
    rhythm = after([600] * 5)
    assert better_ttl(rhythm, rhythm.at + 299, rhythm.tokens, PRICES) == "5m"
    assert better_ttl(rhythm, rhythm.at + 300, rhythm.tokens, PRICES) == "1h"
    assert better_ttl(rhythm.rewritten(), rhythm.at + 1, 10_000, PRICES) == "1h"


def test_moving_up_has_to_pay_for_a_prefix_that_is_still_warm():
    rhythm = after([600], growth=50_000).rewritten()
    assert better_ttl(rhythm, rhythm.at, 100_000, PRICES) == "1h"
    assert better_ttl(rhythm, rhythm.at, 100_000, PRICES, warm_prefix=50_000) == "5m"


def test_one_break_in_a_long_busy_conversation_changes_nothing():
    rhythm = Rhythm(0, "5m", tokens=80_000, written=280_000, usual_tokens=80_000)
    assert better_ttl(rhythm, 600, rhythm.tokens, PRICES) == "5m"


def test_absences_count_against_an_hour():
    rhythm = after([600, *[5_000] * 4], ttl="1h")
    assert better_ttl(rhythm, rhythm.at + 10, rhythm.tokens, PRICES) == "5m"


def test_old_habits_fade():
    assert after([600] * 10 + [10] * 300).breaks < 0.1


@pytest.mark.parametrize(("old", "new", "ttl", "better"), [(600, 86_400, "1h", "5m"), (86_400, 600, "5m", "1h")])
def test_a_chat_that_hardly_grows_still_follows_a_change_of_habit(old, new, ttl, better):
    rhythm = after([old] * 100 + [new] * 12, ttl, growth=100)
    assert better_ttl(rhythm, rhythm.at + new, rhythm.tokens, PRICES) == better


@pytest.mark.parametrize(("ttl", "due", "most"), [("5m", 240, 23), ("1h", 3_540, 38)])
def test_refreshes_come_just_before_a_lapse_until_they_add_up_to_a_write(ttl, due, most):
    rhythm = after([], ttl)
    assert refresh_time(rhythm, most - 1, PRICES) == due
    assert refresh_time(rhythm, most + 1, PRICES) is None


def test_settings_that_the_api_takes_in_a_refresh_are_no_obstacle():
    fields = {"thinking": {"type": "adaptive"}, "tool_choice": {"type": "auto"}, "output_config": {"effort": "low"}}
    assert allows_refresh(fields)
