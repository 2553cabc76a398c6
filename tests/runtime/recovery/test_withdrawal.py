"""Whatever an endpoint rejects, in whatever words, the conversation goes on and loses nothing else."""

import base64
import io
import json
import random
from contextlib import suppress
from itertools import cycle

import httpx2
import pytest
from guardrail import Guardrail, ban_one, marked_blocks, markers_in, most_extra_requests, random_prompts
from long_kit import filler, logged, summaries, turns, was_read
from meddler import Meddler, error
from PIL import Image

from warmloop import Catalog, Content, Conversation, ModelError, Tool, events
from warmloop.conversation.entries import Summary, Withdrawal
from warmloop.testing import Call, Fail, Reply, Say, Search, Use


@pytest.fixture
def guardrail(api):
    api.script, api.expect = (made := Guardrail()), {"rewrites": None}
    api.summary = made.summarise
    return made


@pytest.fixture
def agent(make_agent, guardrail):
    return lambda **settings: make_agent(**{"tools": guardrail.tools, "system": filler(600), **settings})


async def chat(agent, *prompts):
    conversation = Conversation()
    for prompt in prompts:
        await agent.run(prompt, conversation)
    return conversation


def last_sent(api):
    return json.dumps(turns(api)[-1].body)


@pytest.mark.parametrize("seed", range(60))
async def test_any_one_item_may_be_rejected_from_any_point_on(api, agent, guardrail, seed):
    rng = random.Random(seed)
    async with agent(delivery=rng.choice(["eager", "eager", "reference", "dispatch"]), tools=pinned(guardrail)) as made:
        conversation = await chat(made, *random_prompts(rng, guardrail, rng.choice([1, 3, 12])), "Thanks")
        present = markers_in(turns(api)[-1].body)
        ban_one(rng, guardrail, present)
        before, conversation = len(api.requests), Conversation.from_json(conversation.to_json())
        result = await made.run("Hello?", conversation)
        extra = len(api.requests) - before - 1
        again = await made.run("And now?", conversation)

    assert (result.status, again.status, len(again.cache)) == ("completed", "completed", 1)
    assert markers_in(turns(api)[-1].body) >= present - guardrail.banned
    assert extra <= most_extra_requests(len(present))
    assert conversation.state.lost == {}
    assert conversation.cost == pytest.approx(api.cost)
    assert guardrail.banned <= markers_in(conversation.to_json())


def pinned(guardrail):
    return [Tool(each.name, each.description, each.input_schema, each.handler, pinned=True) for each in guardrail.tools]


async def test_a_rejected_result_is_left_out_within_its_run_and_costs_no_cache(api, agent, guardrail, caplog):
    made, heard = agent(), []
    conversation = await chat(made, "calls 2 2")
    guardrail.banned = {f"<m{int(guardrail.marker()[2:-1]) + 3}>"}  # the next reply's text and call come first
    result = await made.run("More calls 1", conversation, on_event=heard.append)

    assert result.status == "completed"
    assert "Left out here: something that the endpoint rejected" in last_sent(api)
    assert [each.reason for each in heard if isinstance(each, events.Withdrawn)] == ["rejected"]
    assert "has left the context" in caplog.text
    assert [each.is_miss for each in result.cache] == [False] * len(result.cache)


async def test_a_path_costs_one_extra_request(api, agent, guardrail):
    conversation = await chat(made := agent(), "calls 3 3", "calls 3")
    guardrail.banned, guardrail.path, before = {"<m5>"}, "details", len(api.requests)
    await made.run("Hello", conversation)
    assert [each.status for each in api.requests[before:]] == [400, 200]


@pytest.mark.parametrize("path", [None, "details"])
async def test_several_offenders_all_leave_and_the_search_pays_for_the_history_once(api, agent, guardrail, path):
    conversation = await chat(made := agent(), *["calls 3 2"] * 6)
    present, whole = markers_in(turns(api)[-1].body), sum(turns(api)[-1].usage[k] for k in COUNTS)
    guardrail.banned, guardrail.path = set(sorted(present)[::20]), path
    await made.run("Hello", conversation)
    assert markers_in(turns(api)[-1].body) >= present - guardrail.banned
    assert sum(each.usage.get("input_tokens", 0) for each in api.requests if each.is_probe) < 2 * whole


COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


async def test_a_rejected_prompt_is_raised_and_retried_until_another_takes_its_place(api, agent, guardrail):
    conversation = await chat(made := agent(), "Hello")
    guardrail.banned = {"<m99>"}
    for prompt in ("My card is <m99>", None, "My card is <m99>"):
        with pytest.raises(ModelError, match="Blocked"):
            await made.run(prompt, conversation)
    assert not logged(conversation, Withdrawal)

    result = await made.run("Sorry", Conversation.from_json(conversation.to_json()))
    assert (result.status, len(result.cache)) == ("completed", 1)
    assert "card" not in last_sent(api)
    assert was_read(turns(api)[-1]) >= sum(turns(api)[0].usage[key] for key in COUNTS) - 16


@pytest.mark.parametrize("status", [400, 403, 404])
async def test_an_error_that_is_not_about_content_changes_nothing_and_is_raised_as_it_came(api, agent, status):
    conversation = await chat(made := agent(), "calls 2")
    before, script = conversation.state.context.copy(), api.script
    api.script = lambda turn: Fail(status, message="Your credit balance is too low.")
    with pytest.raises(ModelError, match=r"credit balance is too low\. \(request req_") as raised:
        await made.run("Keep this", conversation)
    assert (raised.value.status, raised.value.request_id in str(raised.value)) == (status, True)
    assert conversation.state.context[:-1] == before
    assert sum(each.status == status for each in api.requests) <= 2

    api.script = script
    await made.run("And this", conversation)
    assert "Keep this" in last_sent(api)
    assert conversation.state.rewrites == []


async def test_compact_gets_past_an_offender(api, agent, guardrail):
    conversation = await chat(made := agent(), "calls 3 3", "calls 3", "Thanks")
    guardrail.banned = {"<m5>"}
    assert await made.compact(conversation)
    assert [len(logged(conversation, kind)) for kind in (Withdrawal, Summary)] == [1, 1]
    assert (await made.run("Hello", conversation)).status == "completed"


async def test_two_items_that_are_rejected_only_together_lose_the_older(api, make_agent):
    def model(turn):
        sent = json.dumps(turn.body)
        return Fail(400, message="Policy: pair") if "oil" in sent and "water" in sent else Say("Yes")

    api.script, api.expect = model, {"rewrites": None}
    await chat(make_agent(), "bread", "oil", "salt", "water")
    assert [word in last_sent(api) for word in ("bread", "oil", "salt", "water")] == [True, False, True, True]


async def test_a_tool_whose_description_is_rejected_is_set_aside(api, make_agent):
    tools = [
        Tool(name, about, {"type": "object"}, str)
        for name, about in [("pay", "Pay <m0>."), ("pay_later", "Pay later.")]
    ]
    steps = [Search("pay\npay_later"), Use("pay_later"), Say("Done")]
    api.script = lambda turn: Fail(400, message="Policy") if "<m0>" in json.dumps(turn.body) else steps[turn.step]
    api.expect = {"rewrites": None}
    result = await make_agent(tools=tools, delivery="dispatch").run("Go")
    assert (result.text, result.conversation.state.tools.set_aside) == ("Done", {"pay"})


def behind(api, rule):
    async def meddle(path, body):
        return rule(body) if "count_tokens" not in path else None

    return api.client(http_client=httpx2.AsyncClient(transport=Meddler(meddle)))


async def test_an_overflow_in_any_words_is_compacted_and_the_window_remembered(api, make_agent):
    rejected = []

    def rule(body):
        if len(json.dumps(body)) > 30_000:
            return rejected.append(body) or error(400, "Der Prompt sprengt den Rahmen.")
        return None

    api.script, api.expect = lambda turn: Say("Yes"), {"rewrites": None}
    made = make_agent(client=behind(api, rule))
    conversation = await chat(made, *(f"{n} {filler(1_000)}" for n in range(13)))
    assert (len(logged(conversation, Summary)), logged(conversation, Withdrawal)) == (1, [])
    rejected.clear()
    await chat(made, *(f"{n} {filler(1_000)}" for n in range(30)))
    assert (rejected, len(summaries(api)) > 2) == ([], True)


async def test_max_tokens_gives_way_where_an_endpoint_counts_it_or_caps_it(api, make_agent):
    def rule(body):
        return error(400, "max_tokens: 64000 > 32768, the most here") if body["max_tokens"] > 32_768 else None

    api.script, api.expect = lambda turn: Say("Yes"), {"rewrites": None}
    assert (await chat(make_agent(client=behind(api, rule)), "One", "Two")).state.lost.keys() == {"long_replies"}
    await chat(make_agent(max_tokens=64_000, context_window=100_000), filler(50_000))
    assert 16_000 < api.requests[-1].body["max_tokens"] < 50_000


def image(number):
    Image.frombytes("RGB", (24, 24), random.Random(number).randbytes(24 * 24 * 3)).save(buffer := io.BytesIO(), "PNG")
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(buffer.getvalue()).decode()}
    return {"type": "image", "source": source}


@pytest.mark.parametrize(
    ("status", "words"), [(400, "Zu viele Bilder."), (400, "{path}: too many images"), (413, "Request too large")]
)
async def test_at_a_limit_on_images_the_oldest_give_way(api, make_agent, status, words):
    def rule(body):
        paths = [path for path, block in marked_blocks(body) if block["type"] == "image"]
        return error(status, words.format(path=paths[8])) if len(paths) > 8 else None

    shot = Tool("shot", "Look.", {"type": "object"}, lambda arguments: Content([image(arguments["n"])]))
    api.script, api.expect = [*(Call("shot", {"n": n}) for n in range(15)), Say("Done")], {"rewrites": None}
    result = await make_agent(tools=[shot], client=behind(api, rule)).run("Go")

    assert result.text == "Done"
    for number, request in enumerate(
        each for each in turns(api)[1:] if each.body.get("tools") and "Go" in json.dumps(each.body)
    ):
        sent = [block for _, block in marked_blocks(request.body) if block["type"] == "image"]
        assert sent == [image(n) for n in range(number + 1)][-len(sent) :]
    assert [each.reason for each in logged(result.conversation, Withdrawal)] == ["over_limit"] * 2


async def test_fields_that_another_endpoint_added_are_dropped_and_the_words_kept(api, make_agent):
    api.thinking, api.expect = False, {"rewrites": None}
    api.script = [Reply({"type": "text", "text": "Paris.", "provider_fields": {"a": 1}}), Say("Yes")]
    client = behind(api, lambda body: error(400, "Bad messages.") if "provider_fields" in json.dumps(body) else None)
    conversation = await chat(make_agent(client=client), "Capital?", "Sure?")
    assert ("Paris." in last_sent(api), logged(conversation, Withdrawal)) == (True, [])


async def test_a_prefix_that_cannot_be_sent_is_rebuilt(api, make_agent):
    catalog = Catalog(descriptions={"live": "Comes and goes"})
    catalog.replace(
        "live", [Tool("t", filler(9_000), {"type": "object"}, str, server="live", third_party=True, pinned=True)]
    )
    api.script, api.window = lambda turn: Say("Yes"), 5_000
    made, conversation = make_agent(tools=catalog, delivery="dispatch"), Conversation()
    with pytest.raises(ModelError, match="too long"):
        await made.run("One", conversation)
    catalog.replace("live", [])
    assert (await made.run("Two", conversation)).text == "Yes"
    api.expect = {"rewrites": None, "refusals": sum(each.refused for each in api.requests)}


def rejecting(word, status=400, words="Policy", also=lambda body: None):
    return lambda body: also(body) or (error(status, words) if word in json.dumps(body) else None)


@pytest.fixture
def says_yes(api):
    api.script, api.expect, api.thinking = lambda turn: Say("Yes"), {"rewrites": None}, False


async def banned_later(api, make_agent, rule, *prompts, **settings):
    conversation = await chat(make_agent(), *prompts)
    return make_agent(client=behind(api, rule), **settings), conversation


async def test_experiments_get_past_a_gateway_that_wants_sixteen_tokens(api, make_agent, says_yes):
    rule = rejecting("oil", also=lambda body: error(400, "Must be >= 16") if body["max_tokens"] < 16 else None)
    made, conversation = await banned_later(api, make_agent, rule, "bread", "oil")
    assert (await made.run("salt", conversation)).text == "Yes"
    assert "bread" in last_sent(api)


async def test_a_guardrail_that_answers_500_is_found_out_by_the_second_run(api, make_agent, says_yes):
    made, conversation = await banned_later(api, make_agent, rejecting("oil", 500), "bread", "oil", max_retries=0)
    with pytest.raises(ModelError):
        await made.run("salt", conversation)
    assert (await made.run(None, conversation)).text == "Yes"
    assert [word in last_sent(api) for word in ("bread", "oil", "salt")] == [True, False, True]


async def test_a_file_that_has_been_deleted_is_left_out(api, make_agent, says_yes):
    upload = {"type": "container_upload", "file_id": "file_1"}
    made, conversation = await banned_later(api, make_agent, rejecting("file_1", 404), [upload, "Read it"])
    assert (await made.run("Well?", conversation)).text == "Yes"


@pytest.mark.parametrize("pattern", ["x.", "x..", "x.x..", "x.xx.", "x.xxx.", "xx.x.xxx."])
async def test_rejections_that_come_and_go_in_bursts_of_up_to_three_cost_no_content(api, make_agent, says_yes, pattern):
    outcomes = cycle(pattern)

    def rule(body):
        return error(400, "Bad messages") if next(outcomes) == "x" else None

    made, conversation = await banned_later(api, make_agent, rule, "bread", "oil", "salt")
    for number in range(6):
        with suppress(ModelError):
            await made.run(f"Prompt {number}", conversation)
    assert logged(conversation, Withdrawal) == logged(conversation, Summary) == []


@pytest.mark.parametrize(("status", "words"), [(403, "Nein"), (500, "the context length is exceeded")])
async def test_an_overflow_is_compacted_under_any_status(api, make_agent, says_yes, status, words):
    client = behind(api, lambda body: error(status, words) if len(json.dumps(body)) > 30_000 else None)
    conversation = await chat(make_agent(client=client, max_retries=0), *(f"{n} {filler(1_000)}" for n in range(13)))
    assert logged(conversation, Summary)


@pytest.mark.parametrize("first_fails", [False, True])
async def test_a_prompt_whose_blocks_are_too_long_together_costs_the_history_nothing(api, make_agent, first_fails):
    api.script, api.window, outage = lambda turn: Say("Yes"), 10_000, [error(529)] * first_fails
    client = behind(api, lambda body: outage.pop() if outage and "word" in json.dumps(body) else None)
    conversation = await chat(made := make_agent(client=client, context_window=10_000, max_retries=0), "bread")
    with pytest.raises(ModelError):
        await made.run([f"{n} {filler(4_500)}" for n in range(3)], conversation)
    assert (await made.run("Sorry", conversation)).text == "Yes"
    api.expect = {"rewrites": None, "refusals": sum(each.refused for each in api.requests)}
    assert (summaries(api), "bread" in last_sent(api), api.cost < 0.005) == ([], True, True)


async def test_a_call_whose_result_is_always_rejected_is_not_made_for_ever(api, make_agent, shop):
    api.script, api.expect = lambda turn: Call("charge", {"id": 1}), {"rewrites": None}
    result = await make_agent(tools=[shop.tool("charge")], client=behind(api, rejecting("charge done"))).run("Pay")
    assert (result.status, len(shop.ran), "The call was made" in last_sent(api)) == ("no_progress", 5, True)


async def test_an_endpoint_that_needs_thinking_before_each_call_gets_it(api, make_agent, shop):
    def answer(request):
        sent.append(body := json.loads(request.content))
        kinds = [{block["type"] for block in message["content"]} for message in body["messages"]]
        if any("tool_use" in each and "thinking" not in each for each in kinds):
            return error(400, "reasoning_content is missing in assistant tool call message")
        return httpx2.Response(200, json={"content": [{"type": "text", "text": "Yes"}], "stop_reason": "end_turn"})

    api.script, api.thinking, sent = [Call("pay", {"id": 1}), Say("Paid")], False, []
    conversation = await chat(make_agent(tools=[shop.tool("pay")]), "Pay")
    client = api.client(http_client=httpx2.AsyncClient(transport=httpx2.MockTransport(answer)))
    assert (await make_agent(client=client, model="other").run("Well?", conversation)).text == "Yes"
    assert "pay done" in json.dumps(sent[-1])
