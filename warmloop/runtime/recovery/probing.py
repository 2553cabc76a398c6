"""Sending probes. A failure counts against a feature only if it names it, or a request without it gets through.

A probe holds nothing of any conversation, so what it shows is true of the endpoint. The run that sends it pays.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace

import anyio

from warmloop.conversation.encoding import Json, to_bytes
from warmloop.conversation.entries import SideRequest
from warmloop.conversation.usage import UNKNOWN_USAGE, Bill, CacheDiagnosis
from warmloop.policies.delivery import Feature
from warmloop.policies.fallback import probes, rejections, usage_checks
from warmloop.policies.retry import Failure
from warmloop.runtime.api.endpoint import Endpoint
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.api.knowledge import Finding
from warmloop.runtime.request.building import Request, one_off_request
from warmloop.runtime.request.sending import Response, send_once, send_unstreamed
from warmloop.runtime.run import Run
from warmloop.runtime.spending import OverBudgetError
from warmloop.telemetry import spans

DEADLINE_SECONDS = 30.0
_COUNT_DEADLINE_SECONDS = 10.0
_COUNTED = ("model", "system", "tools", "messages", "thinking", "tool_choice")


async def probe_deferral(run: Run, *, may_be_slow: bool) -> Finding:
    """Whether the endpoint hides deferred tools and expands references."""
    try:
        with spans.span("warmloop.probe"):
            return await _probe_deferral(run, may_be_slow)
    except TimeoutError:
        return Finding(unproven=f"a probe got no answer in {DEADLINE_SECONDS:g} seconds")
    except OverBudgetError:
        return Finding(inconclusive="the run had no budget left for a probe")


async def _probe_deferral(run: Run, may_be_slow: bool) -> Finding:
    betas = betas_for(run, Feature.DEFERRAL)
    counted = (
        await count_tokens(run.session.endpoint, one_off_request(run, probes.deferral(), betas))
        if may_be_slow
        else None
    )
    # A slow server can take minutes over all the tools. But counting may take another route than messages do.
    is_doubtful = counted and probes.handling(counted) == "loaded"
    if is_doubtful and isinstance(await ask(run, probes.dangling_reference(), betas), Response):
        return Finding(broken="deferred tools are counted as input, and references are not checked")
    outcome = await _try(run, Feature.DEFERRAL, probes.deferral(), counted)
    return outcome if isinstance(outcome, Finding) else await _judge_deferral(run, outcome, counted)


async def _judge_deferral(run: Run, answer: Response, counted: int | None) -> Finding:
    if (tokens := answer.bill.usage.total_input_tokens or (counted if Feature.USAGE in run.lost else None)) is None:
        return Finding(unproven="responses have no token counts to show that references are expanded")
    if probes.handling(tokens) == "loaded":
        # Some gateways put a long prompt of their own before every request.
        control = await ask(run, probes.control(), betas_for(run, None))
        tokens -= (control.bill.usage.total_input_tokens or 0) if isinstance(control, Response) else 0
    faults = {
        "blanked": f"references are dropped: a probe with one to {probes.REFERENCED_TOKENS:,} tokens took {tokens:,}",
        "loaded": f"deferred tools are put in the prompt: a probe of them took {tokens:,} tokens",
    }
    return Finding(broken=faults.get(probes.handling(tokens)))


async def probe_feature(run: Run, feature: Feature) -> Finding:
    """Whether the endpoint accepts a feature in a request that has nothing else to object to."""
    try:
        with spans.span("warmloop.probe"):
            outcome = await _try(run, feature, probes.using(feature))
    except (TimeoutError, OverBudgetError):
        return Finding(inconclusive="a probe got no answer")
    return outcome if isinstance(outcome, Finding) else Finding()


async def count_tokens(endpoint: Endpoint, request: Request) -> int | None:
    """The endpoint's own count of a request's input, which is free. Many endpoints have none."""
    body = to_bytes({key: value for key, value in json.loads(request.body).items() if key in _COUNTED})
    with anyio.move_on_after(_COUNT_DEADLINE_SECONDS):
        try:
            answer = await endpoint.post("/v1/messages/count_tokens", body, request.headers)
        except RequestError:
            return None
        count = answer.get("input_tokens", answer.get("inputTokens"))
        return count if isinstance(count, int) and count > 0 else None
    return None


def distrust_usage(run: Run, bill: Bill, counted: int | None) -> Bill:
    """The bill, or an unknown one if the endpoint's own count shows that its usage can't be trusted."""
    if counted and (why := usage_checks.miscounted(bill.usage, counted, bill.estimated_tokens)):
        run.session.knowledge.lose(Feature.USAGE, why, run.settings.clock())
        return replace(bill, usage=UNKNOWN_USAGE, cost=None, cache=CacheDiagnosis(detail=f"The endpoint's {why}."))
    return bill


async def _try(
    run: Run, feature: Feature, prompt: Json, counted: int | None = None, without: Collection[Feature] = ()
) -> Response | Finding:
    """The answer to a probe, or what its failure shows."""
    betas = betas_for(run, feature, without)
    outcome = await ask(run, prompt, betas, counted)
    if isinstance(outcome, Response):
        return outcome
    failure = outcome
    why = rejections.evidence(failure)
    # A suspect has been left out of a request that got through, which is as good as a control.
    if rejections.named(failure, [feature]) or (feature in run.suspects and rejections.is_opaque(failure)):
        return Finding(broken=why)
    if rejected := rejections.named(failure, list(map(Feature.beta, betas_for(run, None, without)))):
        retried = await _try(run, feature, prompt, counted, [*without, *rejected])
        for beta in rejected if isinstance(retried, Response) else ():
            run.session.knowledge.lose(beta, why, run.settings.clock())
        return retried
    if not (rejections.is_rejection(failure) or rejections.is_crash(failure)):
        return Finding(inconclusive=why)
    if not isinstance(await ask(run, probes.control(), betas_for(run, None, [*without, feature])), Response):
        return Finding(inconclusive=why)
    if not rejections.is_rejection(failure):
        # An outage may have ended just in time for the control.
        if isinstance(again := await ask(run, prompt, betas, counted), Response):
            return again
        if not rejections.is_crash(again):
            return Finding(inconclusive=why)
    return Finding(broken=why)


async def ask(
    run: Run, prompt: Json, betas: Sequence[str], counted: int | None = None, deadline: float | None = None
) -> Response | Failure:
    """One billed attempt. It is streamed like a turn, as gateways miscount in streams, if the API allows that."""
    request, at = one_off_request(run, prompt, betas), run.settings.clock()
    try:
        with anyio.fail_after(deadline or DEADLINE_SECONDS):
            response = await (
                send_once(run, request) if prompt.get("max_tokens") != 0 else send_unstreamed(run, request)
            )
    except RequestError as error:
        return error.failure
    except TimeoutError:
        await run.append(SideRequest("probe", Bill(at, UNKNOWN_USAGE, None, request.tokens)))
        raise
    response = response._replace(bill=distrust_usage(run, response.bill, counted))
    await run.append(SideRequest("probe", response.bill))
    return response


def betas_for(run: Run, feature: Feature | None, without: Collection[Feature] = ()) -> list[str]:
    """The application's betas, which may be what turns a feature on, and the feature's own."""
    lost = {*run.lost, *without} - {feature}
    betas = [beta for beta in run.settings.betas if Feature.beta(beta) not in lost]
    if feature in (Feature.DEFERRAL, Feature.SERVER_SEARCH):
        betas += filter(None, [run.session.endpoint.deferral_beta])
    elif feature == Feature.SERVER_COMPACTION:
        betas.append(probes.COMPACTION_BETA)
    return betas
