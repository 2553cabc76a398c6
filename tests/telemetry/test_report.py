import shutil

import httpx2
import pytest
from telemetry_shop import SYSTEM, TASK, TOOLS, answer, shop_tool

from warmloop import Conversation, FileStore, Prices
from warmloop.cli import main
from warmloop.conversation.entries import Answer, Prefix, Prompt, Reply, Summary
from warmloop.runtime.api import knowledge
from warmloop.telemetry.legible import dollars
from warmloop.telemetry.report import write_report
from warmloop.telemetry.report.estimate import with_everything_loaded
from warmloop.telemetry.report.ledger import read_ledger
from warmloop.testing import Say, Search, Use

MARKUP = "</script></td><img src=x onerror=alert(1)><b>bold</b> [red]x[/red] \u202e\x1b[2J"
MANY = [*TOOLS, *(shop_tool(f"extra{number}", "Does a thing. " * (number % 17)) for number in range(600))]


def save(conversation, path):
    path.write_text(conversation.to_json(), encoding="utf-8")
    return str(path)


@pytest.mark.parametrize("prices", [None, Prices(6, 30, 0.6, 7.5, 12)])
@pytest.mark.parametrize("delivery", ["reference", "dispatch", "server_bm25"])
async def test_the_estimate_is_close_to_really_loading_everything(api, shop, delivery, prices):
    async def converse(delivery):
        agent, api.script = shop(tools=MANY, delivery=delivery, prices=prices), TASK
        conversation = (await agent.run("Refund it")).conversation
        api.clock.advance(301)
        api.script = [Use("post_message", {}, query="post"), Say("Done")]
        return (await agent.run("Tell billing", conversation)).conversation

    searched, everything = await converse(delivery), await converse("eager")
    assert with_everything_loaded(read_ledger(searched).requests).cost == pytest.approx(everything.cost, rel=0.03)


@pytest.mark.parametrize("is_saved_too", [True, False])
async def test_a_run_inside_a_call_counts_once(api, shop, tmp_path, capsys, is_saved_too):
    async def delegate(arguments):
        await shop().run("Inner", store=FileStore(tmp_path / "inner.json") if is_saved_too else None)

    api.script = lambda turn: Say("Done. " * 2000) if turn.prompt == "Inner" or turn.results else Use("delegate", {})
    outer = shop(tools=[shop_tool("delegate", handler=delegate, pinned=True)])
    await outer.run("Outer", store=FileStore(tmp_path / "outer.json"))

    assert main(["report", str(tmp_path)]) == 0
    assert f"Requests: {len(api.requests)}   Cost: {dollars(api.cost)}\n" in capsys.readouterr().out


async def test_one_file_becomes_a_page(api, shop, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    api.script = [Search(MARKUP), *TASK]
    await shop().run("Refund it", store=FileStore("saved.jsonl"))

    assert main(["report", "saved.jsonl"]) == 0
    page = (tmp_path / capsys.readouterr().out.strip()).read_text(encoding="utf-8")
    assert "&lt;img src=x" in page
    assert "<img src=x" not in page
    assert r"\u202e\x1b[2J” found nothing" in page


def test_a_conversation_without_requests_has_a_page(tmp_path):
    write_report(Conversation(), str(tmp_path / "page.html"))
    assert "no request yet" in (tmp_path / "page.html").read_text(encoding="utf-8")


async def test_a_folder_becomes_tables(api, shop, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    tools = [*TOOLS, shop_tool("idle_pin", pinned=True), shop_tool("busy_pin", pinned=True)]
    for number in range(3):
        knowledge._known.clear()  # as if each ran in a process of its own
        api.script = [Search(f"{MARKUP}\nrefund"), Search("post"), Use("busy_pin", {}), TASK[0], Say("Done")]
        result = await shop(tools=tools, system=f"Run {number}. {SYSTEM}").run("Refund it")
        assert not any(each.is_miss for each in result.cache)
        save(result.conversation, tmp_path / f"{number}.json")
    (tmp_path / "package.json").write_text("{}")
    (tmp_path / "loop.json").symlink_to("loop.json")

    assert main(["report", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    totals, misses, nothing, no_call, to_pin, pins = (" ".join(each.split()) for each in out.split("\n\n"))
    assert totals.startswith("Conversations: 3 ")
    assert "system_unstable The system prompt differs in each conversation, from line 1, column 5." in misses
    assert nothing.endswith("[red]x[/red] \\u202e\\x1b[2j 3")
    assert no_call.endswith("─ post post_message 3")
    assert "refund_order 3" in to_pin
    assert "refund_shipping" not in to_pin
    assert "idle_pin 3" in pins
    assert "busy_pin" not in pins
    assert "package.json" in err
    assert "loop.json" in err


async def test_a_workers_database_is_read_like_a_folder(api, shop, tmp_path, capsys, monkeypatch):
    from warmloop.worker import Worker
    from warmloop.worker.server import serving

    monkeypatch.setenv("WARMLOOP_TOKEN", "a-token-for-this-test")
    api.script, database = [Search("xylophone"), Say("Done")], f"sqlite:///{tmp_path}/worker.db"
    async with (
        serving(Worker(shop(), database=database, drain_seconds=0), "127.0.0.1", 0) as url,
        httpx2.AsyncClient(base_url=url, headers={"Authorization": "Bearer a-token-for-this-test"}) as client,
    ):
        sent = await client.post("/v1/conversations/music/messages", json={"content": "Play"})
        await client.get(f"/v1/runs/{sent.json()['run_id']}/events", timeout=60)
    capsys.readouterr()

    assert main(["report", "--database", database]) == 0
    assert "xylophone 1" in " ".join(capsys.readouterr().out.split())
    assert main(["report", "--database", database, "--conversation", "music", "-o", str(tmp_path / "page.html")]) == 0
    assert "“xylophone” found nothing" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ([], "give a conversation file"),
        (["missing.json"], "missing.json does not exist"),
        (["notes.txt"], "notes.txt can't be read"),
        (["empty"], "found no such conversation"),
        ([".", "--output", "page.html"], "pick it with --conversation"),
        (["a.json", "--output", "b.json"], "may hold a conversation"),
        (["a.json", "--output", "nowhere/page.html"], "can't be written"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(tmp_path, monkeypatch, capsys, arguments, error):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("Buy milk")
    for name in "ab":
        conversation = Conversation(name)
        conversation.append(Prompt(({"type": "text", "text": "Hello"},)))
        save(conversation, tmp_path / f"{name}.json")

    assert main(["report", *arguments]) == 2
    assert error in capsys.readouterr().err
    assert FileStore("b.json").load().id == "b"


@pytest.fixture
async def browse(tmp_path):
    """Open a conversation's page. It must load nothing, and raise no error or dialog."""
    from playwright.async_api import async_playwright

    seen = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page(viewport={"width": 1200, "height": 900})
        for event in ("request", "pageerror", "dialog", "console"):
            page.on(event, lambda what: seen.append(getattr(what, "url", what)))

        async def show(conversation):
            write_report(conversation, path)
            await page.goto(path.as_uri())
            await page.wait_for_selector("#chart .bars path", state="attached")
            return page

        path = tmp_path / "page.html"
        yield show
        await browser.close()
    assert seen == [path.as_uri()]


@pytest.mark.integration
async def test_the_page_draws_three_requests_and_keeps_text_as_text(api, shop, browse):
    api.script = [Search(f"refund {MARKUP}"), Say("Done")]
    agent = shop(delivery="dispatch")
    conversation = (await agent.run("Refund it", Conversation(MARKUP))).conversation
    api.clock.advance(301)
    api.script = answer
    await agent.run("Thanks", conversation)
    page = await browse(conversation)

    drawn = await page.evaluate("document.getElementById('chart').data.slice(0, 3).map(trace => trace.y)")
    fields = ("cache_read_input_tokens", "cache_creation_input_tokens", "input_tokens")
    assert drawn == [[request.usage[field] for request in api.requests] for field in fields]
    assert await page.locator("#chart .bars path").count() == 9
    assert await page.locator("#chart .scatterlayer .point").count() == 2
    assert "<img src=x onerror=alert(1)><b>bold</b>" in await page.inner_text(".timeline")
    assert await page.locator("img, b").count() == 0
    assert "ttl_expired" in await page.inner_text("#causes")
    assert "estimate" in await page.inner_text("#estimate")
    await page.locator("#chart .scatterlayer .point").first.hover(force=True)
    assert "ttl_expired" in await page.text_content("#chart .hovertext")


@pytest.mark.integration
async def test_the_page_stays_short_and_zooms_with_a_thousand_requests(api, shop, browse):
    api.script = [TASK[0], Search("xylophone"), Say("Done")]
    played = (await shop(delivery="dispatch").run("Refund it")).conversation.entries
    conversation = Conversation()
    conversation.append(next(entry for entry in played if isinstance(entry, Prefix)))
    for lap in range(250):
        for entry in played:
            if isinstance(entry, Prompt | Reply | Answer):
                conversation.append(entry)
        if lap % 50 == 49:
            conversation.append(Summary("So far, so good.", None))
    page = await browse(conversation)

    assert await page.locator("#chart .bars path").count() == 3_000
    width, height = await page.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]")
    assert (width, height < 1_800) == (1_200, True)
    area = await page.locator("#chart").bounding_box()
    await page.mouse.move(area["x"] + 300, area["y"] + 250)
    await page.mouse.down()
    await page.mouse.move(area["x"] + 350, area["y"] + 250, steps=3)
    await page.mouse.up()
    start, end = await page.evaluate("document.getElementById('chart').layout.xaxis.range")
    assert end - start < 100
