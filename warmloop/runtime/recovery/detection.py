"""Learning what an endpoint does from its responses, never from its name.

What is proved is remembered for the endpoint. What is only suspected stays with the one conversation.
"""

from dataclasses import replace

from warmloop.conversation.encoding import BYTES_PER_TOKEN
from warmloop.conversation.entries import Delivery, Reply, defers
from warmloop.conversation.state import State
from warmloop.policies.delivery import Feature, possible
from warmloop.policies.fallback import usage_checks
from warmloop.policies.fallback.rejections import FeatureSearch
from warmloop.policies.fallback.usage_checks import CacheRecord, Step
from warmloop.policies.models import Model
from warmloop.runtime.api.knowledge import REMEMBER_SECONDS, Finding, Knowledge
from warmloop.runtime.context.prefix import may_step_down
from warmloop.runtime.context.server_catalog import ServerCatalog
from warmloop.runtime.recovery import probing
from warmloop.runtime.request.building import Request
from warmloop.runtime.run import Run

_INCONCLUSIVE_SECONDS = 30.0
_UNPROVEN_SECONDS = 600.0


async def check_deferral(run: Run, wanted: Delivery) -> None:
    """Find out what can be known before a request that would defer tools."""
    session, prefix = run.session, run.state.prefix
    if not defers(possible(wanted, run.lost)):
        return
    if not (session.endpoint.is_anthropic or _is_too_old(session.model)):
        finding = session.knowledge.deferral.get(run.settings.clock()) or await _probe_deferral(run, is_first=True)
        # Lack of proof is no reason to rewrite a conversation, or to fail one that may not step down.
        if finding.unproven and may_step_down(run.settings) and not (prefix and defers(prefix.delivery)):
            _suspect(run, Feature.DEFERRAL, finding.unproven)
    if _is_too_old(session.model):  # the probe may have shown what an alias stands for
        _suspect(run, Feature.DEFERRAL, f"{session.model.name} is older than tool search")


async def is_broken(run: Run, feature: Feature) -> bool:
    """Put a doubt about a feature to a probe, and remember the feature as lost if that confirms it."""
    knowledge, clock = run.session.knowledge, run.settings.clock
    if feature == Feature.DEFERRAL:
        await _probe_deferral(run, is_first=False)
    else:
        async with knowledge.probing:
            if feature not in knowledge.lost(clock()) and (why := (await probing.probe_feature(run, feature)).broken):
                knowledge.lose(feature, why, clock())
    return feature in knowledge.lost(clock())


async def confirm(run: Run, search: FeatureSearch) -> None:
    """A request without the search's suspects has been answered."""
    for feature, why in search.unsupported.items():
        run.session.knowledge.lose(feature, why, run.settings.clock())
    for feature, why in search.doubted.items():
        _suspect(run, feature, why)
        await is_broken(run, feature)


async def with_checked_usage(run: Run, request: Request, reply: Reply) -> Reply:
    """The reply, with an unknown bill if its usage is miscounted."""
    checked, now = run.session.knowledge.usage_checked, run.settings.clock()
    if run.session.endpoint.is_anthropic or checked.get(now) or not usage_checks.looks_miscounted(reply):
        return reply
    checked.set(True, now)
    return replace(
        reply, bill=probing.distrust_usage(run, reply.bill, await probing.count_tokens(run.session.endpoint, request))
    )


def step_to(run: Run, reply: Reply) -> Step | None:
    """The step from the last reply to this one, where there is anything to learn from it."""
    is_trusted = run.session.endpoint.is_anthropic
    return None if is_trusted else usage_checks.step_to(reply, run.conversation, run.session.model)


async def objection_to(run: Run, step: Step | None) -> str | None:
    """Why a reply must not stand, if the model wrote it without seeing the tools that it had found."""
    if not (step and _defers(run.state) and (doubt := usage_checks.blanked(step))):
        return None
    await _recheck_deferral(run)
    # The probe may have gone to another backend, or been padded by a gateway's own prompt.
    if doubt == "surely" and Feature.DEFERRAL not in run.lost:
        why = f"references are dropped: {step.schema_tokens:,} tokens of them added {step.growth:,} to the prompt"
        _suspect(run, Feature.DEFERRAL, why)
    return run.lost.get(Feature.DEFERRAL)


async def learn(run: Run, reply: Reply, step: Step | None, catalog: ServerCatalog | None) -> None:
    """Take in what a reply shows of the features that its request used."""
    if run.session.endpoint.is_anthropic:
        return
    knowledge, now, options = run.session.knowledge, run.settings.clock(), run.state.options
    if catalog and usage_checks.demoted_search(reply.message):
        knowledge.lose(Feature.SERVER_SEARCH, "the API's search tool came back as a call for the client", now)
    if catalog and usage_checks.catalog_loaded(reply, round(catalog.size / BYTES_PER_TOKEN)):
        await _recheck_deferral(run)
        # If the probe passes, the cause may be a document that we underestimated. Leaving the catalog out is safe.
        if Feature.DEFERRAL not in run.lost and may_step_down(run.settings):
            tokens = reply.bill.usage.total_input_tokens
            _suspect(run, Feature.SERVER_SEARCH, f"a request with the deferred catalog took {tokens:,} tokens")
    if options and options.ttl == "1h" and usage_checks.dropped_ttl(reply):
        knowledge.lose(Feature.ONE_HOUR_TTL, "entries marked for an hour were written for five minutes", now)
    if step:
        _record_cache_outcome(knowledge, now, step if _defers(run.state) else replace(step, schema_tokens=0))


def _record_cache_outcome(knowledge: Knowledge, now: float, step: Step) -> None:
    record = (knowledge.cache.get(now) or CacheRecord()).after(step)
    if record.breaks_at_discoveries:
        knowledge.lose(Feature.DEFERRAL, "the cache holds between discoveries, and is lost at each of them", now)
        record = CacheRecord()
    if record.is_off:
        knowledge.lose(Feature.CACHING, "a long prompt was repeated, and no read or write of it was reported", now)
    elif step.after.cache.read_tokens:
        knowledge.regain(Feature.CACHING)
    knowledge.cache.update(record, now)


async def _recheck_deferral(run: Run) -> None:
    checked, now = run.session.knowledge.deferral_rechecked, run.settings.clock()
    if Feature.DEFERRAL not in run.lost and not checked.get(now) and not await is_broken(run, Feature.DEFERRAL):
        checked.set(True, now, _UNPROVEN_SECONDS)


async def _probe_deferral(run: Run, *, is_first: bool) -> Finding:
    """Runs that come while a probe is out wait for it, and share what it finds."""
    knowledge, clock = run.session.knowledge, run.settings.clock
    outdated = knowledge.deferral.get(clock())
    async with knowledge.probing:
        if (finding := knowledge.deferral.get(clock())) and finding is not outdated:
            return finding
        finding = await probing.probe_deferral(run, may_be_slow=is_first)
        if finding.broken:
            knowledge.lose(Feature.DEFERRAL, finding.broken, clock())
        if outdated and (finding.unproven or finding.inconclusive):
            knowledge.deferral.update(replace(outdated), clock())  # an outage doesn't undo what is known
        else:
            lasts = _UNPROVEN_SECONDS if finding.unproven else REMEMBER_SECONDS
            knowledge.deferral.set(finding, clock(), _INCONCLUSIVE_SECONDS if finding.inconclusive else lasts)
        return finding


def _suspect(run: Run, feature: Feature, why: str) -> None:
    run.suspects = run.suspects | {feature: why}


def _defers(state: State) -> bool:
    return state.prefix is not None and defers(state.prefix.delivery)


def _is_too_old(model: Model) -> bool:
    return model.version is not None and model.version < (4, 5)
