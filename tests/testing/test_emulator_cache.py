import anyio
import pytest
from emulator_bodies import MODEL, assistant, body, call, deferred, result, text, user
from emulator_client import CATALOG, MARKER, SEARCH, Chat, post

from warmloop.testing import Emulator, Reply, Say, Use

PREFIX = 1003  # 2,500 bytes, and three tokens for the block.
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def cached(*messages, ttl="5m", size=2500, **fields):
    return body(*messages, system=[text("x" * size, cache_control=MARKER | {"ttl": ttl})], **fields)


def marked(words="Hi"):
    return text(words, cache_control=MARKER)


@pytest.fixture
def api():
    with Emulator(lambda turn: Say("12345")) as api:
        yield api


@pytest.fixture
def bill(api):
    """Send a request, and give the tokens that it read and wrote."""
    client = api.client()

    async def send(request):
        usage = (await post(client, request))["usage"]
        return usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]

    return send


async def test_a_prefix_is_written_once_and_priced_by_the_model(api, bill):
    assert [await bill(cached()), await bill(cached())] == [(0, PREFIX), (PREFIX, 0)]
    await bill(cached(ttl="1h", model="claude-opus-5"))
    prices = [PREFIX * 2.5 + 4 * 2 + 2 * 10, PREFIX * 0.1 + 4 * 2 + 2 * 10, PREFIX * 10 + 4 * 5 + 2 * 25]
    assert [request.cost * 1e6 for request in api.requests] == pytest.approx(prices)
    assert api.cost * 1e6 == pytest.approx(sum(prices))


async def test_nothing_is_cached_without_a_marker_or_under_the_minimum(bill):
    assert await bill(body(system="x" * 2500)) == (0, 0)
    assert await bill(cached(size=1270)) == (0, 0)
    assert await bill(cached(size=1272)) == (0, 512)
    assert await bill(cached(model="claude-haiku-4-5")) == (0, 0)


@pytest.mark.parametrize(("ttl", "seconds"), [("5m", 300), ("1h", 3600)])
async def test_a_hit_renews_an_entry_and_idleness_ends_it(api, bill, ttl, seconds):
    await bill(cached(ttl=ttl))
    for wait, read in [(seconds - 1, PREFIX), (seconds - 1, PREFIX), (seconds + 1, 0)]:
        api.clock.advance(wait)
        assert await bill(cached(ttl=ttl)) == (read, PREFIX - read)


async def test_moving_to_an_hour_is_a_full_write_and_moving_back_is_free(bill):
    bills = [await bill(cached(ttl=ttl)) for ttl in ("5m", "1h", "5m")]
    assert bills == [(0, PREFIX), (0, PREFIX), (PREFIX, 0)]


async def test_mixed_ttls_fill_their_own_buckets(api, bill):
    await bill(cached(user(marked()), ttl="1h"))
    assert api.requests[0].usage["cache_creation"] == {
        "ephemeral_1h_input_tokens": PREFIX,
        "ephemeral_5m_input_tokens": 4,
    }


@pytest.mark.parametrize(("between", "read"), [(18, PREFIX + 4), (19, PREFIX)])
async def test_a_breakpoint_looks_back_twenty_positions(bill, between, read):
    await bill(cached(user(marked())))
    assert (await bill(cached(user("Hi", *["x"] * between, marked()))))[0] == read


async def test_runs_of_calls_and_results_are_one_position_each(bill):
    await bill(cached(user(marked())))
    ids = [f"toolu_{i}" for i in range(30)]
    history = (user("Hi"), assistant(*map(call, ids)), user(*map(result, ids), marked()))
    assert (await bill(cached(*history)))[0] == PREFIX + 4


async def test_only_the_first_deferred_tool_loses_the_cache(bill):
    reads = [(await bill(cached(tools=[SEARCH, *map(deferred, CATALOG[:n])])))[0] for n in (0, 1, 2)]
    assert [bool(read) for read in reads] == [False, False, True]


@pytest.mark.parametrize(
    "changed",
    [
        cached(user(marked()), tool_choice={"type": "none"}),
        cached(user(marked()), output_config={"effort": "low"}),
        cached(user(marked()), thinking={"type": "adaptive"}),
        cached(user(marked(), IMAGE)),
    ],
)
async def test_settings_and_a_first_image_lose_only_the_messages(bill, changed):
    await bill(cached(user(marked())))
    assert await bill(changed) == (PREFIX, 4)


async def test_adding_changing_or_dropping_the_output_format_loses_the_cache(bill):
    def typed(kind):
        return cached(output_config={"format": {"type": "json_schema", "schema": {"type": kind}}})

    bills = [await bill(each) for each in (typed("string"), typed("string"), typed("number"), cached())]
    assert bills == [(0, PREFIX), (PREFIX, 0), (0, PREFIX), (0, PREFIX)]


async def test_a_top_level_marker_caches_up_to_the_last_block(bill):
    assert await bill(body(system="x" * 2500, cache_control=MARKER)) == (0, PREFIX + 4)


async def test_a_prewarm_writes_and_counting_does_not(api, bill):
    counted = await api.client().messages.count_tokens(model=MODEL, messages=[user("Hi")], system=cached()["system"])
    assert counted.input_tokens == PREFIX + 4
    assert [await bill(cached(max_tokens=0)), await bill(cached())] == [(0, PREFIX), (PREFIX, 0)]


async def test_requests_that_arrive_before_the_writer_answers_all_write(api, bill):
    api.script = lambda turn: Reply(Say("12345"), latency=3600 if turn.prompt == "Slow" else 0)
    async with anyio.create_task_group() as group:
        for _ in range(2):
            group.start_soon(bill, cached(user("Slow")))
        while sum(bool(r.usage) for r in api.requests) < 2:  # noqa: ASYNC110
            await anyio.sleep(0.005)
        assert [await bill(cached()), await bill(cached())] == [(0, PREFIX), (PREFIX, 0)]
        group.cancel_scope.cancel()
    assert [r.usage["cache_creation_input_tokens"] for r in api.requests] == [PREFIX, PREFIX, PREFIX, 0]


@pytest.mark.parametrize("delivery", ["eager", "reference", "dispatch"])
async def test_each_request_of_a_conversation_reads_all_of_the_last(api, delivery):
    api.script, api.thinking = [Use("refund"), Use("notify"), Say("Done")], True
    await Chat(api.client(), delivery).say("Go")
    reads = [request.usage["cache_read_input_tokens"] for request in api.requests]
    writes = [request.usage["cache_creation_input_tokens"] for request in api.requests]
    assert reads == [sum(writes[:index]) for index in range(len(writes))]
    assert min(writes) > 0


async def test_diagnostics_name_the_part_that_changed(api):
    async def diagnose(previous, **fields):
        return await post(api.client(), cached(diagnostics={"previous_message_id": previous}) | fields)

    first = await diagnose(None)
    assert first["diagnostics"] is (await diagnose(first["id"]))["diagnostics"] is None
    reason = (await diagnose(first["id"], system="Other"))["diagnostics"]["cache_miss_reason"]
    assert reason == {"type": "system_changed", "cache_missed_input_tokens": PREFIX + 4}
    assert (await diagnose("msg_0"))["diagnostics"]["cache_miss_reason"]["type"] == "previous_message_not_found"
