"""Skills in a conversation, and the kept results that they are built on."""

import json
from dataclasses import replace

import pytest
from long_kit import DELIVERIES, TOOLS, filler, logged, read, reader, size, summaries, turns
from PIL import Image
from skill_kit import write_skill

from warmloop import Compaction, Conversation, Tool
from warmloop.conversation.entries import Answer, Clearing
from warmloop.testing import Call, Fail, Say, Search, Use
from warmloop.tools import skills

RULE = "Round to the nearest penny."
INVOICES = "mcp__skills__invoices"
USE = Use(INVOICES, query="write an invoice")


@pytest.fixture
def folder(tmp_path):
    skill = write_skill(tmp_path / "skills", "invoices", f"{RULE}\n{filler(600)}", "Write an invoice for a customer.")
    (skill / "rates.md").write_text(f"The rates. {filler(600)}")
    write_skill(tmp_path / "skills", "release-notes", "Lead with what breaks.")
    return tmp_path / "skills"


@pytest.fixture
def agent(make_agent, folder):
    return lambda *tools, **settings: make_agent(tools=[*TOOLS, *tools, *skills(folder)], **settings)


def sent(api):
    return json.dumps(turns(api)[-1].body)


def reloaded(conversation):
    return Conversation.from_json(conversation.to_json())


async def after_summary(api, made, conversation, **options):
    """Work on, summarise, and go on from the stored form."""
    api.script, api.expect = [read("ledger", 3_000), read("diary", 3_000), Say("Done")], {"rewrites": None}
    await made.run("More", conversation, **options)
    assert await made.compact(conversation, **options)
    api.script = [Say("Done")]
    return (await made.run("And more", reloaded(conversation), **options)).conversation


async def test_the_prefix_with_500_skills_is_within_100_tokens_of_that_with_one(api, make_agent, tmp_path):
    sizes, api.script = [], [Say("Hello")]
    for count in (1, 500):
        for number in range(count):
            write_skill(tmp_path, f"task-{number}", description=f"Do task {number}. {filler(400)}")
        await make_agent(tools=(found := skills(tmp_path))).run("Hello")
        assert len(found) == count
        sizes.append(size(turns(api)[-1]))
    assert abs(sizes[1] - sizes[0]) <= 100
    assert "- skills: instructions for" in sent(api)


@pytest.mark.parametrize("delivery", ["auto", *DELIVERIES])
async def test_instructions_arrive_on_use_and_once(api, agent, folder, delivery):
    Image.new("RGB", (8, 8)).save(folder / "invoices/logo.png")
    api.script = [USE, Call(INVOICES, {"resource": "logo.png"}), Call(INVOICES), Say("Done")]
    await agent(delivery=delivery).run("Bill Acme")
    assert [json.dumps(each.body).count(RULE) for each in turns(api)][-4:] == [0, 1, 1, 1]
    assert "image/png" in sent(api)
    assert "still in your context" in sent(api)
    assert "Lead with" not in sent(api)


async def test_a_pinned_skill_needs_no_search(api, make_agent, folder):
    api.script = [Call(INVOICES), Say("Done")]
    await make_agent(tools=[replace(each, pinned=True) for each in skills(folder)]).run("Bill Acme")
    assert RULE in sent(api)


async def test_a_clearing_takes_a_skills_files_and_leaves_its_instructions(api, agent):
    made, api.expect = agent(compaction=Compaction(trigger_tokens=60_000)), {"rewrites": 1}
    work = [read("ledger", 6_000), *[read("diary", 300)] * 10]
    api.script = [USE, Call(INVOICES, {"resource": "rates.md"}), *work, Say("One"), Say("Two")]
    conversation = (await made.run("Bill Acme")).conversation
    api.clock.advance(400)
    await made.run("More", conversation)
    assert logged(conversation, Clearing)
    assert (sent(api).count(RULE), sent(api).count("The rates.")) == (1, 0)


@pytest.mark.parametrize("delivery", DELIVERIES)
async def test_instructions_come_back_once_after_each_summary_and_reload(api, agent, delivery):
    api.script = [USE, Call(INVOICES, {"resource": "rates.md"}), Say("Done")]
    conversation, sizes = (await agent(delivery=delivery).run("Bill Acme")).conversation, []
    for _ in range(4):
        conversation = await after_summary(api, agent(delivery=delivery), conversation)
        assert (sent(api).count(RULE), sent(api).count("The rates.")) == (1, 0)
        sizes.append(size(turns(api)[-1]))
    assert max(sizes) - min(sizes) < 400  # the user's messages, which are quoted

    api.script = [Call(INVOICES), Say("Done")]
    await agent(delivery=delivery).run("Again", conversation)
    assert sent(api).count(RULE) == 1


@pytest.mark.parametrize("delivery", ["reference", "dispatch", "eager"])
@pytest.mark.parametrize("server", [False, True])
async def test_no_request_of_a_long_run_lacks_the_instructions(api, agent, delivery, server):
    api.script, api.expect = [USE, *(read("ledger", 18_000 + 2 * n) for n in range(8)), Say("Done")], {"rewrites": None}
    compaction = Compaction(trigger_tokens=50_000, server=server, clear=False)
    result = await agent(delivery=delivery, compaction=compaction).run("Bill Acme")
    assert sum(each.reason == "compaction" for each in result.conversation.state.rewrites) >= 2
    assert {json.dumps(each.body).count(RULE) for each in turns(api)[2:]} == {1}


async def test_the_latest_fill_the_budget_and_the_others_can_be_read(api, agent, folder):
    for number in range(6):
        write_skill(folder, f"task-{number}", f"Rule {number}. {filler(1_000)}")
    made = agent(compaction=Compaction(restore_tokens=2_500))
    api.script = [*(Use(f"mcp__skills__task-{number}") for number in (0, 1, 2, 3, 4, 5, 0)), Say("Done")]
    conversation = (await made.run("Go")).conversation
    for _ in range(2):
        conversation = await after_summary(api, made, conversation)
        assert [number for number in range(6) if f"Rule {number}." in sent(api)] == [0, 5]

    [call_id] = (each.call_id for each in logged(conversation, Answer) if "Rule 2." in str(each.content))
    assert f'\\"{call_id}\\": mcp__skills__task-2' in sent(api)
    api.script = [Call("read_result", {"id": call_id}), Say("Done")]
    await made.run("The third", conversation)
    assert "Rule 2." in sent(api)


async def test_instructions_that_fill_the_trigger_bring_no_summary_at_every_turn(api, agent, folder):
    write_skill(folder, "invoices", f"{RULE} {filler(9_000)}")
    api.script, api.expect = [USE, *(read("ledger", 2 * n) for n in range(15)), Say("Done")], {"rewrites": None}
    await agent(compaction=Compaction(trigger_tokens=8_000)).run("Bill Acme")
    assert len(summaries(api)) <= 1
    assert sent(api).count(RULE) == 1


async def test_only_the_latest_form_of_an_edited_skill_comes_back(api, agent, folder):
    api.script = [USE, Say("Done")]
    conversation = (await agent().run("Bill Acme")).conversation
    write_skill(folder, "invoices", "Round down.", "Write an invoice, the new way.")
    conversation = await after_summary(api, agent(), conversation)
    [renamed] = (name for name in conversation.state.tools.known if f"{INVOICES}_" in name)
    api.script = [Call(renamed), Say("Done")]
    await agent().run("Again", conversation)
    await after_summary(api, agent(), conversation)
    assert (sent(api).count("Round down."), sent(api).count(RULE)) == (1, 0)


async def test_what_comes_back_is_what_the_after_hook_let_through(api, agent):
    made = agent(after_call=lambda call, content, _: "Redacted by us" if call.tool == INVOICES else None)
    api.script = [USE, Say("Done")]
    await after_summary(api, made, (await made.run("Bill Acme")).conversation)
    assert (sent(api).count("Redacted by us"), sent(api).count(RULE)) == (1, 0)


async def test_instructions_that_the_endpoint_rejected_stay_out(api, agent):
    steps = iter([USE, Say("Done")])
    api.script = lambda turn: Fail(400) if RULE in json.dumps(turn.body) else next(steps, Say("Done"))
    api.expect, made = {"rewrites": None}, agent()
    await after_summary(api, made, (await made.run("Bill Acme")).conversation)
    assert RULE not in sent(api)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"denied_tools": [INVOICES]}, {}),
        ({"denied_tools": ["invoices"]}, {}),
        ({"denied_tools": ["mcp__skills"]}, {}),
        ({}, {"only_tools": ["ledger", "diary", "mcp__skills__release-*"]}),
    ],
)
async def test_a_denied_skill_is_not_found_read_or_restored(api, agent, settings, options):
    made = agent(**settings, delivery="reference")
    calls = (Call(INVOICES, arguments, blind=True) for arguments in ({}, {"resource": "rates.md"}))
    api.script = [Search("write an invoice"), *calls, Say("Done")]
    await made.run("Bill Acme", **options)
    assert [text for text in ("for a customer", RULE, "The rates.") if text in sent(api)] == []

    api.script = [USE, Say("Done")]
    await after_summary(api, made, (await agent().run("Bill Acme")).conversation, **options)
    assert RULE not in sent(api)


async def test_a_skill_may_have_the_name_of_a_tool(api, agent, folder):
    write_skill(folder, "ledger", "The ledger's skill.")
    write_skill(folder, "search_tools", "A skill at searching.")
    api.script = [read("ledger"), Use("mcp__skills__ledger"), Use("mcp__skills__search_tools"), Say("Done")]
    await agent().run("Go")
    assert all(text in sent(api) for text in ("ledger says", "The ledger's skill.", "A skill at searching."))


async def test_any_tool_that_keeps_results_has_the_latest_of_each_call_restored(api, agent):
    plans = iter(["Plan one", "Plan two"])
    plan = Tool("plan", "The plan.", {"type": "object"}, lambda _: next(plans), keep_results=True)
    made = agent(plan, reader("rules", keep_results=True))
    api.script = [Use("plan"), Use("plan"), Use("plan"), read("rules", 2), read("rules", 4), Say("Done")]
    await after_summary(api, made, (await made.run("Go")).conversation)
    assert [sent(api).count(text) for text in ("Plan one", "Plan two", "The tool failed", "rules says")] == [0, 1, 0, 2]
