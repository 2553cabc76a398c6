import pytest

from warmloop.conversation.usage import Usage
from warmloop.policies.models import model_named
from warmloop.testing.api.models import MODELS


@pytest.mark.parametrize("name", MODELS)
def test_each_model_has_the_limits_and_prices_of_the_emulators_own_table(name):
    ours, theirs = model_named(name), MODELS[name]
    assert (ours.window, ours.cache_minimum, ours.max_output) == (theirs.window, theirs.minimum, theirs.max_output)
    for tokens in (20_000, 20_001):  # five times each is either side of Haiku 5.5's tier
        usage = {
            "input_tokens": tokens * 2,
            "cache_read_input_tokens": tokens,
            "cache_creation_input_tokens": tokens * 2,
            "cache_creation": {"ephemeral_5m_input_tokens": tokens - 700, "ephemeral_1h_input_tokens": tokens + 700},
            "output_tokens": 300,
        }
        assert ours.cost(Usage.iterations(usage)[0]) == pytest.approx(theirs.cost(usage))


@pytest.mark.parametrize(
    ("name", "cap"),
    [
        ("global.anthropic.claude-sonnet-5-6", 128_000),
        ("claude-haiku-4-5@20251001", 64_000),
        ("claude-opus-4-0", 32_000),
        ("claude-3-5-haiku-20241022", 8_192),
        ("kimi-k2", None),
    ],
)
def test_the_output_cap_is_read_from_any_spelling(name, cap):
    assert model_named(name).max_output == cap
