import pytest

from warmloop import Tool

BY_ID = {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]}


class Shop:
    """Forty tools, too many for `auto` to load, which note their calls in `ran`."""

    def __init__(self):
        self.ran = []
        nouns = ["order", "customer", "ticket", "invoice", "coupon", "parcel", "review", "supplier", "shelf", "van"]
        self.tools = [self.tool(f"{verb}_{noun}") for verb in ("get", "create", "cancel", "list") for noun in nouns]

    def tool(self, name, handler=None, **options):
        async def note(arguments):
            self.ran.append((name, arguments))
            return f"{name} done"

        return Tool(name, f"{name.replace('_', ' ').capitalize()}.", BY_ID, handler or note, **options)

    def plus(self, name, handler=None, **options):
        return [*self.tools, self.tool(name, handler, **options)]

    @property
    def names(self):
        return [name for name, _ in self.ran]


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture(params=["reference", "dispatch", "eager", "server_bm25"])
def delivery(request):
    return request.param


@pytest.fixture
def turns(api):
    """The requests of conversations, without the probe."""
    return lambda: [request for request in api.requests if not request.is_probe]


@pytest.fixture
def results(api):
    """The tool results in the latest request, in order, each as (text, is_error)."""

    def read():
        blocks = [block for message in api.requests[-1].body["messages"] for block in message["content"]]
        return [
            ("\n".join(part.get("text") or part.get("tool_name", "") for part in each["content"]), "is_error" in each)
            for each in blocks
            if each["type"] == "tool_result"
        ]

    return read


@pytest.fixture
def events_of():
    async def collect(agent, *arguments, **options):
        async with agent.stream(*arguments, **options) as events:
            return [event async for event in events]

    return collect
