import anyio

from warmloop import events, tool
from warmloop.testing import Call, Reply, Say, Use

FILTER = """
import asyncio
pages = await asyncio.gather(*[fetch_rows(page=page) for page in range(20)])
[row["id"] for rows in pages for row in rows if row["total"] > 1995]
"""


@tool(read_only=True)
async def fetch_rows(page: int) -> list[dict]:
    """Fetch one page of a hundred orders."""
    numbers = range(page * 100, page * 100 + 100)
    return [{"id": number, "customer": f"Customer {number}", "total": number} for number in numbers]


async def test_filtering_in_code_takes_a_tenth_of_the_input(api, make_agent, shop, results, delivery):
    agent = make_agent(tools=[fetch_rows, *shop.tools], delivery=delivery, code=True)
    first = Use("fetch_rows", {"page": 0})
    api.script = [first, *(Call("fetch_rows", {"page": page}) for page in range(1, 20)), Say("Done")]
    direct = await agent.run("Find the largest orders")
    api.script = [first, Call("run_code", {"code": FILTER}), Say("Done")]
    from_code = await agent.run("Find the largest orders")

    assert results()[-1] == ("[1996,1997,1998,1999]", False)
    assert from_code.usage.total_input_tokens < direct.usage.total_input_tokens / 10


async def test_a_script_cannot_get_round_an_approval(api, make_agent, shop, results):
    api.script = [Call("run_code", {"code": "await pay(id=1)"}), Say("Done")]
    tools = [shop.tool("pay", needs_approval=True)]
    result = await make_agent(tools=tools, code=True).run("Go")
    assert (result.status, shop.ran) == ("completed", [])
    assert "needs approval. Make it directly" in results()[0][0]

    await make_agent(tools=tools, code=True, approve=lambda call, context: call.arguments == {"id": 1}).run("Go")
    assert shop.names == ["pay"]


async def test_a_scripts_calls_are_events_and_its_writes_never_overlap(api, make_agent, shop, events_of):
    happened = []

    async def write(arguments):
        happened.append("begin")
        await anyio.sleep(0.01)
        happened.append("end")

    code = "import asyncio\nawait asyncio.gather(write(id=1), write(id=2))"
    api.script = [Reply(Call("run_code", {"code": code})), Say("Done")]
    seen = await events_of(make_agent(tools=[shop.tool("write", write)], code=True), "Go")
    assert happened == ["begin", "end", "begin", "end"]
    assert [each.call.tool for each in seen if isinstance(each, events.CallFinished)] == ["write", "write", "run_code"]


async def test_wrong_arguments_in_a_script_come_back_with_the_schema(api, make_agent, shop, results):
    api.script = [Call("run_code", {"code": "await call_tool('get_van', {'van': 1})"}), Say("Done")]
    await make_agent(tools=shop.tools, code=True).run("Go")
    assert '"required":["id"]' in results()[0][0]


async def test_no_write_follows_one_that_a_script_left_running(api, make_agent, shop):
    code = "try:\n    await slow(id=1)\nexcept ToolError:\n    await pay(id=1)"
    api.script = [Reply(Call("run_code", {"code": code}), Call("pay", {"id": 2})), Say("Done")]
    tools = [shop.tool("slow", lambda arguments: anyio.sleep(60), timeout=0.01), shop.tool("pay")]
    await make_agent(tools=tools, code=True).run("Go")
    assert shop.ran == []
