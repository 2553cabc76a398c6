from __future__ import annotations

import enum
import functools
import inspect
import sqlite3
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, Annotated, Literal

import pydantic
import pytest
from typing_extensions import TypeAliasType

from warmloop.conversation.errors import ConfigError, WarmloopError
from warmloop.tools.function import tool
from warmloop.tools.tool import CallContext, Tool, ToolError, running_call

if TYPE_CHECKING:
    from decimal import Decimal

Shopper = TypeAliasType("Shopper", CallContext[str])


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Address(pydantic.BaseModel, strict=True):
    city: str
    since: date


@pytest.fixture
def call():
    context = CallContext("ann", "toolu_1", "conv_1")
    token = running_call.set(context)
    yield context
    running_call.reset(token)


def test_the_definition_comes_from_hints_and_docstring():
    @tool
    def find_orders(customer: str, state: Literal["open", "paid"] = "open", limit: int | None = None):
        """Find a customer's orders.

        Newest first.

        Args:
            customer: The customer's id.

        Returns:
            Order ids.
        """

    assert find_orders.wire.definition == {
        "name": "find_orders",
        "description": "Find a customer's orders.\n\nNewest first.\n\nReturns: Order ids.",
        "input_schema": {
            "type": "object",
            "properties": {
                "customer": {"type": "string", "description": "The customer's id."},
                "state": {"type": "string", "enum": ["open", "paid"], "default": "open"},
                "limit": {"type": ["integer", "null"]},
            },
            "required": ["customer"],
            "additionalProperties": False,
        },
    }


@pytest.mark.parametrize(
    "docstring",
    [
        "Greet.\n\nArgs:\n    who (str): The name.",
        "Greet.\n\n:param who: The name.",
        "Greet.\n\nParameters\n----------\nwho : str\n    The name.",
    ],
)
def test_google_sphinx_and_numpy_docstrings_read_alike(docstring):
    def greet(who: str): ...

    greet.__doc__ = docstring
    made = tool(greet)
    assert (made.description, made.input_schema["properties"]["who"]["description"]) == (
        "Greet.",
        "The name.",
    )


def test_options_pass_through():
    @tool(name="other", description="Else.", server="shop", pinned=True, read_only=True, timeout=2)
    def greet():
        """Greet."""

    assert (greet.id, greet.description) == ("mcp__shop__other", "Else.")
    assert (greet.pinned, greet.read_only, greet.timeout) == (True, True, 2)


async def test_a_handler_is_async_exactly_if_its_function_is():
    async def later(a: int, b: int):
        return a + b

    def now(a: int):
        return a

    assert not inspect.iscoroutinefunction(tool(now).handler)
    handler = tool(functools.partial(later, 1)).handler
    assert inspect.iscoroutinefunction(handler)
    assert await handler({"b": 2}) == 3


def test_arguments_arrive_as_the_annotated_types():
    @dataclass
    class Parcel:
        grams: int

    @tool
    def ship(to: Address, /, speed: Speed, parcels: list[Parcel], size: tuple[int, int] = (1, 1)):
        return to, speed, parcels, size

    arguments = {"to": {"city": "Oslo", "since": "2027-01-02"}, "speed": "fast", "parcels": [{"grams": 5}]}
    address = Address(city="Oslo", since=date(2027, 1, 2))
    assert ship.handler(ship.wire.check(arguments)) == (address, Speed.FAST, [Parcel(5)], (1, 1))


def test_fields_and_names_that_a_model_class_would_reserve_work():
    @tool
    def query(
        schema: str,
        model_config: Annotated[int, pydantic.Field(ge=1, description="Which.")],
        from_: Annotated[str, pydantic.Field(alias="from")],
        _tags: list[str] = pydantic.Field(default_factory=list),  # noqa: B008
    ):
        """Query.

        Args:
            from_: The source.
        """
        return schema, model_config, from_, _tags

    properties = query.input_schema["properties"]
    assert properties["model_config"] == {"type": "integer", "minimum": 1, "description": "Which."}
    assert properties["from"] == {"type": "string", "description": "The source."}
    assert query.handler({"schema": "s", "model_config": 2, "from": "f"}) == ("s", 2, "f", [])


def test_a_failed_conversion_is_a_tool_error_and_the_functions_own_is_not():
    @tool
    def book(days: list[date]):
        Address.model_validate({"city": "secret"})

    with pytest.raises(ToolError, match=r"Invalid arguments: days\[1\]: Input should be a valid date"):
        book.handler({"days": ["2027-01-02", "soon"]})
    with pytest.raises(pydantic.ValidationError):
        book.handler({"days": []})


def test_the_context_is_filled_in_and_hidden_however_it_is_spelled(call):
    @tool
    def who(a: CallContext, b: CallContext[str], c: Annotated[Shopper, "x"], d: CallContext | None = None):
        return [a, b, c, d]

    assert who.input_schema["properties"] == {}
    assert who.handler({}) == [call] * 4


def test_outside_a_run_the_context_is_its_default_or_a_clear_error():
    def needs(call: CallContext): ...

    def may_have(call: CallContext | None = None, /):
        return call

    assert tool(may_have).handler({}) is None
    with pytest.raises(WarmloopError, match=r"'call' takes a CallContext.*run"):
        tool(needs).handler({})


def test_the_model_cannot_set_the_context_or_what_a_partial_bound(call):
    def count(db: sqlite3.Connection, *, tenant: Decimal, ctx: CallContext, **filters: int) -> Decimal:
        """Count rows."""
        return db, tenant, ctx, filters

    made = tool(functools.partial(count, "db", tenant="ours"))
    assert (made.name, made.description, made.input_schema["properties"]) == ("count", "Count rows.", {})
    assert made.handler({"year": 2027}) == ("db", "ours", call, {"year": 2027})
    for key in ("tenant", "ctx", "db"):
        with pytest.raises(ToolError, match=f"{key}: unexpected"):
            made.handler({key: 1})


def test_bound_methods_callable_objects_and_wrapped_functions_are_tools():
    class Shop:
        price = 3

        def quote(self, speed: Speed):
            return self.price, speed

        __call__ = quote

    @functools.cache
    def cached(speed: Speed):
        return 3, speed

    for made in (tool(Shop().quote), tool(Shop(), name="shop"), tool(cached)):
        assert made.handler({"speed": "slow"}) == (3, Speed.SLOW)


def test_a_default_that_json_lacks_stays_out_of_the_definition():
    unset = object()

    @tool
    def scale(limit: float = float("inf"), note=unset):
        return limit, note

    assert scale.wire.definition["input_schema"]["properties"] == {"limit": {"type": "number"}, "note": {}}
    assert scale.handler({}) == (float("inf"), unset)


def starred(*parts: str): ...
def opaque(name: str, db: sqlite3.Connection): ...
def unresolved(amount: Decimal): ...
def contexts(calls: list[CallContext]): ...
def unbound(self, a: int): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (starred, r"starred .* \*parts"),
        (opaque, "opaque .* 'db' has the type sqlite3.Connection"),
        (unresolved, "unresolved .* 'amount'.*Decimal"),
        (contexts, "contexts .* 'calls'"),
        (unbound, "unbound .* 'self'"),
        (generator, "generator .* is a generator"),
        (lambda: 1, "pass name="),
        ("find_orders", "takes a function"),
        (Address, "takes a function"),
    ],
)
def test_an_unsupported_signature_is_refused_by_name(function, cause):
    with pytest.raises(ConfigError, match=cause):
        tool(function)


def test_an_unknown_option_is_refused():
    with pytest.raises(ConfigError, match="no option 'pined'"):
        tool(pined=True)(opaque)


def test_examples_are_checked_when_the_tool_is_defined():
    def greet(who: str): ...

    assert tool(greet, input_examples=[{"who": "Ann"}]).wire.definition["input_examples"] == [{"who": "Ann"}]
    with pytest.raises(ConfigError, match=r"'greet': input_examples\[1\].*who: 3 is not of type"):
        tool(greet, input_examples=[{"who": "Ann"}, {"who": 3}])


async def ask(arguments): ...


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"name": " "}, "name"),
        ({"name": None}, "name"),
        ({"description": {"type": "object"}}, "description"),
        ({"handler": None}, "handler"),
        ({"timeout": 0}, "timeout"),
        ({"needs_approval": ask}, "async"),
        ({"input_examples": {"a": 1}}, "list"),
        ({"allowed_callers": "direct"}, "list"),
    ],
)
def test_an_obviously_wrong_tool_is_refused_at_once(mistake, cause):
    with pytest.raises(ConfigError, match=cause):
        Tool(**{"name": "a", "description": "", "input_schema": {}, "handler": print} | mistake)


def test_defining_a_tool_does_not_read_its_schema():
    assert "wire" not in vars(Tool("a", None, "not a schema", print))
