"""A sample company: seven working tools for each kind of record in a short table, over data held in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from warmloop.conversation.encoding import Json
from warmloop.tools.catalog import Catalog
from warmloop.tools.tool import Tool, ToolError

_SERVERS = {
    "shop": "order: customer amount status; product: name amount sku; cart: customer amount; coupon: code amount due",
    "billing": "refund: order amount reason; invoice: customer amount due; plan: name amount; payout: amount due",
    "chat": "message: channel text; channel: name owner; reminder: owner text due; poll: channel title due",
    "support": "ticket: customer title status; macro: name text; article: title text; survey: title owner",
    "sales": "contact: name email; account: name owner; deal: title amount status; lead: name email status",
    "shipping": "shipment: order address status; carrier: name email; label: order address; pickup: address due",
    "stock": "item: sku name quantity; warehouse: name address; supplier: name email; transfer: sku quantity due",
    "people": "employee: name email title; absence: owner due reason; job: title status; candidate: name email",
    "code": "project: name owner; bug: title text status; release: name due; deployment: name owner status",
    "marketing": "campaign: name amount due; audience: name text; newsletter: title text; banner: title text",
    "office": "meeting: title owner due; room: name quantity; document: title text; expense: owner amount reason",
}
_FIELDS = {
    "address": ("string", "The full postal address"),
    "amount": ("number", "The amount in US dollars"),
    "channel": ("string", "The channel's name, such as #general"),
    "code": ("string", "The code that a customer types in"),
    "customer": ("string", "The customer's email address"),
    "due": ("string", "The date, as YYYY-MM-DD"),
    "email": ("string", "An email address"),
    "name": ("string", "The name that people see"),
    "order": ("integer", "The id of the order"),
    "owner": ("string", "The user name of whoever is responsible"),
    "quantity": ("integer", "How many there are"),
    "reason": ("string", "Why, in one sentence"),
    "sku": ("string", "The stock keeping unit"),
    "status": ("string", "Where it stands, such as open or closed"),
    "text": ("string", "The content, in Markdown"),
    "title": ("string", "A title of one line"),
}
_SAMPLES: dict[str, dict[int, Json]] = {
    "order": {
        1182: {"customer": "buyer@example.com", "amount": 49.5, "status": "paid"},
        1207: {"customer": "shopper@example.com", "amount": 18.25, "status": "paid"},
    }
}


def company() -> Catalog:
    """The company's tools, over data of their own."""
    tools: list[Tool] = []
    descriptions = {}
    for server, row in _SERVERS.items():
        kinds = {noun: fields.split() for noun, fields in (each.split(": ") for each in row.split("; "))}
        descriptions[server] = ", ".join(f"{noun}s" for noun in kinds)
        for noun, fields in kinds.items():
            tools += _Records(server, noun, fields, dict(_SAMPLES.get(noun, {}))).tools()
    return Catalog(tools, descriptions=descriptions)


@dataclass(frozen=True)
class _Records:
    server: str
    noun: str
    fields: list[str]
    rows: dict[int, Json] = field(repr=False)

    def tools(self) -> Iterator[Tool]:
        one, many = self.noun, f"{self.noun}s"
        values = {name: _property(*_FIELDS[name]) for name in self.fields}
        key = {"id": _property("integer", f"The id of the {one}")}
        words = {"text": _property("string", "The text to look for")}
        limit = {"limit": _property("integer", f"The most {many} to return")}
        yield self._tool(f"get_{one}", f"Fetch one {one} by its id.", self._get, key)
        yield self._tool(f"list_{many}", f"List the {many} that have these values.", self._list, {}, values | limit)
        yield self._tool(f"count_{many}", f"Count the {many} that have these values.", self._count, {}, values)
        yield self._tool(f"search_{many}", f"Find {many} that mention some text.", self._search, words, limit)
        yield self._tool(f"create_{one}", f"Create a new {one}, and return it.", self._create, values)
        yield self._tool(f"update_{one}", f"Change some values of one {one}.", self._update, key, values)
        yield self._tool(f"delete_{one}", f"Delete one {one} for good.", self._delete, key)

    def _tool(
        self,
        name: str,
        description: str,
        handler: Callable[[Json], object],
        required: Json,
        optional: Json | None = None,
    ) -> Tool:
        schema = {"type": "object", "properties": required | (optional or {}), "required": list(required)}
        read_only = handler in (self._get, self._list, self._count, self._search)
        return Tool(name, description, schema, handler, server=self.server, read_only=read_only)

    def _get(self, arguments: Json) -> Json:
        if (key := arguments["id"]) not in self.rows:
            raise ToolError(f"There is no {self.noun} with the id {key}.")
        return {"id": key, **self.rows[key]}

    def _list(self, arguments: Json) -> list[Json]:
        wanted = {name: arguments[name] for name in self.fields if name in arguments}
        return self._matching(lambda row: wanted.items() <= row.items(), arguments)

    def _count(self, arguments: Json) -> int:
        return len(self._list(arguments))

    def _search(self, arguments: Json) -> list[Json]:
        text = arguments["text"].lower()
        return self._matching(lambda row: any(text in str(value).lower() for value in row.values()), arguments)

    def _matching(self, fits: Callable[[Json], bool], arguments: Json) -> list[Json]:
        return [{"id": key, **row} for key, row in self.rows.items() if fits(row)][: arguments.get("limit")]

    def _create(self, arguments: Json) -> Json:
        self.rows[key := max(self.rows, default=0) + 1] = {}
        return self._update(arguments | {"id": key})

    def _update(self, arguments: Json) -> Json:
        row = self._get(arguments) | arguments
        self.rows[arguments["id"]] = {name: row[name] for name in self.fields}
        return self._get(arguments)

    def _delete(self, arguments: Json) -> Json:
        row = self._get(arguments)
        del self.rows[arguments["id"]]
        return {"deleted": row}


def _property(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}
