"""Whatever happens, in whatever order, no request is refused and each extends the last unless the log says why."""

import json
from contextlib import suppress
from itertools import chain, pairwise

import anyio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from warmloop import Agent, Catalog, Compaction, Conversation, ConversationError, ModelError, Tool, ToolError, events
from warmloop.conversation import entries
from warmloop.conversation.rendering import render
from warmloop.testing import Call, Emulator, Fail, Fault, Reply, Say, Search, Use, assert_extends

NAMES = ["get_order", "get_van", "pay", "fail", "crash", "dump", "mcp__live__ping", "mcp__live__get_pong"]
names = st.sampled_from(NAMES)
arguments = st.sampled_from([{"id": 1}, {"id": 2}, {"id": "wrong"}])
searches = st.builds(Search, st.sampled_from([*NAMES, "get", "no such thing"]))
guesses = st.builds(Call, st.sampled_from([*NAMES, "unknown"]), arguments, blind=st.just(True))
stops = st.sampled_from(["max_tokens", "refusal", "server_timeout", "schema_enforcement_failed"])
steps = st.one_of(
    st.builds(Use, st.sampled_from(NAMES[:6]), arguments),
    searches,
    guesses,
    st.builds(lambda *parts: Reply(*parts), searches, guesses, guesses),
    st.builds(lambda call, stop: Reply(Say("So"), call, stop_reason=stop), guesses, stops),
    st.sampled_from([Fail("drop"), Fail(529), Reply({"type": "novel", "x": 1}, Say("Hm"))]),
)
runs = st.tuples(
    st.just("run"),
    st.sampled_from(["prompt", "resume", "approve"]),
    st.lists(steps, min_size=1, max_size=5),
    st.none() | st.integers(0, 12),
)
WEB_SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "vans " * 300}}
steered_runs = st.tuples(
    st.just("steered_run"), st.lists(steps, min_size=1, max_size=5), st.integers(0, 12), st.none() | st.integers(0, 15)
)
stopped_replies = st.just(("stopped_reply",))
abandoned_turns = st.just(
    ("run", "prompt", [Reply(WEB_SEARCH, stop_reason="pause_turn"), Reply(stop_reason="refusal")], None)
)
reloads = st.tuples(st.just("reload"))
upheavals = st.one_of(
    st.tuples(st.just("fork"), st.none() | st.integers(0, 5)),
    st.tuples(st.just("reimport")),
    st.tuples(st.just("compact")),
    st.tuples(st.just("warm")),
    st.tuples(st.just("system"), st.sampled_from(["One.", "Two."])),
    st.tuples(st.just("catalog"), st.sampled_from([None, "first", "second"]), st.booleans()),
    st.tuples(
        st.just("fault"),
        st.sampled_from([Fault.REJECT_SERVER_SEARCH, Fault.LATE_REJECT, Fault.REJECT_DEFERRAL, Fault.REJECT_LONG_TTL]),
    ),
)


async def handle(name, arguments):
    await anyio.lowlevel.checkpoint()
    if name == "fail":
        raise ToolError("It failed.")
    if name == "crash":
        raise RuntimeError
    return "row " * (1_500 if name == "dump" else 60)


def make_tool(name, about="", **options):
    async def handler(arguments):
        return await handle(name, arguments)

    schema = {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]}
    description = f"{name.replace('_', ' ')} {about}"
    return Tool(name, description, schema, handler, read_only="get" in name, needs_approval=name == "pay", **options)


class World:
    def __init__(self, api, delivery, compaction):
        self.api, self.conversation, self.pending = api, Conversation(), ()
        self.steers = []
        self.catalog = Catalog([make_tool(name) for name in NAMES[:6]], descriptions={"live": "Comes and goes"})
        self.settings = {
            "client": api.client(),
            "clock": api.clock,
            "tools": self.catalog,
            "delivery": delivery,
            "search_threshold": 0,
            "compaction": compaction,
            "allowed_tools": ["mcp__live"],
            "max_retries": 0,
            "max_result_tokens": 1_000,
        }

    async def run(self, how, script, cancel_at):
        self.api.script = [*script, Say("Done"), Say("Done again")]
        resumes = how != "prompt" and self.conversation.state.prompt
        approvals = dict.fromkeys(self.pending, how == "approve") if resumes else {}
        self.pending, seen = (), []

        def count(event):
            if len(seen) == cancel_at:
                scope.cancel()
            seen.append(event)
            if isinstance(event, events.RunFinished):
                self.pending = [call.id for call in event.result.pending]

        with anyio.CancelScope() as scope:
            try:
                agent = Agent(**self.settings)
                await agent.run(None if resumes else "Go", self.conversation, approvals=approvals, on_event=count)
            except ModelError as error:
                if error.status not in (None, 200, 529):
                    raise

    async def steered_run(self, script, steer_at, stop_at):
        self.api.script, self.pending = [*script, *[Say("Done")] * 3], ()
        with suppress(ModelError):
            async with Agent(**self.settings).stream("Go", self.conversation) as stream:
                seen = 0
                async for event in stream:
                    if seen == steer_at:
                        with suppress(ConversationError):
                            await stream.steer(text := f"Steer {len(self.conversation.entries)}.")
                            self.steers.append(text)
                    if seen == stop_at:
                        break
                    seen += not isinstance(event, events.ArgumentsDelta)

    async def stopped_reply(self):
        self.api.script, self.pending = lambda turn: Fail("stall", during=Say("A long tale " * 9)), ()
        async with Agent(**self.settings).stream(f"Tell {len(self.conversation.entries)}", self.conversation) as stream:
            async for event in stream:
                if isinstance(event, events.TextDelta):
                    break

    async def fork(self, index):
        prompts = sum(each["content"][0]["type"] == "text" and each["role"] == "user" for each in self.messages())
        before = None if index is None or not prompts else index % prompts
        self.conversation, self.pending = self.conversation.fork(before=before), ()
        self.steers = [text for text in self.steers if before is None or text in json.dumps(self.messages())]

    async def reimport(self):
        self.conversation, self.pending = Conversation.from_messages(self.messages()), ()

    def messages(self):
        return self.conversation.messages()

    async def reload(self):
        self.conversation = Conversation.from_json(self.conversation.to_json())

    async def compact(self):
        if not self.api.faults:
            await Agent(**self.settings).compact(self.conversation)

    async def warm(self):
        if self.conversation.state.reply and not self.api.faults:
            await Agent(**self.settings).warm(self.conversation)

    async def system(self, text):
        self.settings["system"] = text

    async def catalog_changes(self, version, pinned):
        options = {"server": "live", "third_party": True, "pinned": pinned}
        self.catalog.replace("live", [make_tool(name, version, **options) for name in ("ping", "get_pong") if version])

    async def fault(self, fault):
        self.api.faults.add(fault)


def play(actions, delivery, compaction=None):
    async def main():
        world = World(api, delivery, compaction)
        for name, *details in [*actions, ("run", "prompt", [], None)]:
            await getattr(world, "catalog_changes" if name == "catalog" else name)(*details)
            if world.conversation.state.prefix:
                reloaded = Conversation.from_json(world.conversation.to_json())
                assert render(reloaded.state).body({}, "5m") == render(world.conversation.state).body({}, "5m")
            assert all(json.dumps(world.messages()).count(text) == 1 for text in world.steers)
        await world.settings["client"].close()
        return world.conversation

    with Emulator(thinking=True) as api:
        conversation = anyio.run(main)
    assert not conversation.state.steers
    assert not conversation.state.needs_reply, "the last run did not get through"
    return api, conversation


quick = settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=HealthCheck,
    phases=["generate"],
    report_multiple_bugs=False,
)


@quick
@given(
    st.lists(runs | reloads | steered_runs | stopped_replies, min_size=2, max_size=6),
    st.sampled_from(["reference", "dispatch", "eager", "server_bm25"]),
)
def test_searches_calls_errors_cancellations_and_reloads_only_extend(actions, delivery):
    if delivery == "eager":
        actions = [(*each[:2], without_searches(each[2]), each[3]) if each[0] == "run" else each for each in actions]
        actions = [
            (each[0], without_searches(each[1]), *each[2:]) if each[0] == "steered_run" else each for each in actions
        ]
    api, conversation = play(actions, delivery)
    declined = [each for each in conversation.entries if isinstance(each, entries.Withdrawal)]
    assert {each.reason for each in declined} <= {"declined"}
    api.assert_healthy(rewrites=None if declined else 0)


def without_searches(script):
    return [step for step in script if "Search" not in repr(step)]


@quick
@given(
    st.lists(
        st.tuples(st.one_of(runs, runs, abandoned_turns, steered_runs, stopped_replies), reloads | upheavals),
        min_size=3,
        max_size=6,
    ).map(lambda pairs: [*chain(*pairs)]),
    st.sampled_from(["auto", "dispatch", "server_bm25", "server_regex"]),
    st.sampled_from([None, Compaction(trigger_tokens=1_500, restore_tokens=150)]),
)
def test_compactions_steps_down_and_changes_rewrite_only_where_the_log_says(actions, delivery, compaction):
    api, conversation = play(actions, delivery, compaction)
    api.assert_healthy(rewrites=None)
    by_reply = {request.response["id"]: request for request in api.requests if request.response}
    replies = [(at, entry) for at, entry in enumerate(conversation.entries) if isinstance(entry, entries.Reply)]
    replies = [(at, reply) for at, reply in replies if not reply.is_imported]
    for (start, before), (end, after) in pairwise(replies):
        if not extends(by_reply[before.message["id"]], by_reply[after.message["id"]]):
            assert any(start <= rewrite.position < end for rewrite in conversation.state.rewrites)
            assert after.bill.cache.cause != "endpoint_lost"


def extends(first, second):
    try:
        assert_extends(first, second)
    except AssertionError:
        return False
    return True
