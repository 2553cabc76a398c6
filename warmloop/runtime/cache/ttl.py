"""Gathering the facts on which the TTL of the next request is chosen."""

from warmloop.conversation.entries import Ttl
from warmloop.conversation.rendering import render
from warmloop.policies.cache.ttl import better_ttl, request_history
from warmloop.policies.models import TYPICAL_PRICES
from warmloop.runtime.cache.shared_prefix import shared_prefix
from warmloop.runtime.run import Run


def choose_ttl(run: Run) -> Ttl:
    settings = run.settings
    if settings.cache_ttl != "auto":
        return settings.cache_ttl
    rendering, now = render(run.state), settings.clock()
    warm_prefix = rendering.prefix_tokens if shared_prefix(settings, run.state).is_warm(now, "5m") else 0
    prices = run.session.model.prices(rendering.tokens) or TYPICAL_PRICES
    return better_ttl(request_history(run.conversation), now, rendering.tokens, prices, warm_prefix=warm_prefix)
