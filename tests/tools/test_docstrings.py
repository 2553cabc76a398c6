import re
from functools import partial
from typing import Annotated

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field

from warmloop import CallContext, tool


def read(docstring):
    def fetch(url: str, mode: str = "fast", size=1, **more: str): ...

    fetch.__doc__ = docstring
    made = tool(fetch)
    fields = made.input_schema["properties"].items()
    return made.description, {name: field["description"] for name, field in fields if "description" in field}


GOOGLE = """Fetch a page.

Args:
    url (str):
        Where it is, as follows:
    mode: One of:
        - fast: quick
        - deep: slow
    size (int): How much.
    accept: A header.

Never fetch twice.

Raises:
    ToolError: It is gone.

Caveats:
    First.
    Second.
"""
NUMPY = """Fetch a page.

Parameters
----------
url : str
    Where it is, as follows:
mode : str, optional
    One of:
    - fast: quick
    - deep: slow
size : int
    How much.

Returns
-------
url : str
    Where it ended up.
"""
SPHINX = """Fetch a page.

:param str url: Where it is, as follows:
:param mode: One of:
    - fast: quick
    - deep: slow
:type size: int
:param size: How much.
:raises ToolError: It is gone.

.. warning:: Never fetch twice.
"""


@pytest.mark.parametrize(
    ("docstring", "rest"),
    [
        (
            GOOGLE,
            "Args: accept: A header.\n\nNever fetch twice.\n\nRaises: ToolError: It is gone.\n\n"
            "Caveats:\n    First.\n    Second.",
        ),
        (NUMPY, "Returns\n-------\nurl : str\n    Where it ended up."),
        (SPHINX, ":raises ToolError: It is gone.\n\n.. warning:: Never fetch twice."),
    ],
)
def test_parameters_go_to_the_schema_and_all_else_to_the_description(docstring, rest):
    notes = {
        "url": "Where it is, as follows:",
        "mode": "One of:\n- fast: quick\n- deep: slow",
        "size": "(int) How much.",
    }
    assert read(docstring) == (f"Fetch a page.\n\n{rest}", notes)


@pytest.mark.parametrize(
    ("docstring", "notes"),
    [
        ("Args:\n    url: Where.\n    mode: How.", {"url": "Where.", "mode": "How."}),
        ("Parameters\n---\nurl, mode : str\n    Both.", {"url": "Both.", "mode": "Both."}),
        ("Parameters\n---\nmode : {'a', 'b'}\n    How.", {"mode": "({'a', 'b'}) How."}),
        (
            "Keyword Args:\n    url (str, in lower case): Where (or not): here.",
            {"url": "(str, in lower case) Where (or not): here."},
        ),
        (
            "Args:\n    url (cents): How much.\n    mode (YYYY-MM-DD):",
            {"url": "(cents) How much.", "mode": "(YYYY-MM-DD)"},
        ),
        ("Parameters\n---\nurl : 1-100\nmode : int (seconds)", {"url": "(1-100)", "mode": "(int (seconds))"}),
        (":param path url: Where.\n:type mode: Optional[list[str]]", {"url": "(path) Where."}),
        ("@param url: Where.\n@type url: str", {"url": "Where."}),
    ],
)
def test_less_usual_forms(docstring, notes):
    assert read(docstring) == ("", notes)


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([0, 2, 4, 8]), st.integers(0, 16)), max_size=12))
def test_no_word_is_lost_whatever_the_layout(layout):
    forms = ["", "Args:", "Parameters", "-----", "Returns:", "Notes", "@", "url: @", "url : str", "other: @"]
    forms += ["mode (str): @", ":param url: @", ":returns: @", "**more: @", "mode (@):", "url : @", ":type url: @"]
    lines = [" " * indent + forms[form].replace("@", f"word{at}") for at, (indent, form) in enumerate(layout)]
    docstring = "\n".join(["Fetch.", *lines])
    assert set(re.findall(r"word\d+", repr(read(docstring)))) == set(re.findall(r"word\d+", docstring))


def test_a_fields_own_description_is_joined_and_hidden_parameters_are_not_mentioned():
    def fetch(key: str, url: Annotated[str, Field(description="A URL.")], call: CallContext):
        """Fetch.

        Args:
            key: The service's key.
            url: Never a local one.
            call: The context.
        """

    made = tool(partial(fetch, "k"))
    assert made.description == "Fetch."
    assert made.input_schema["properties"]["url"]["description"] == "A URL.\nNever a local one."


def test_a_callable_object_is_described_by_its_class_and_its_method():
    class Fetch:
        """Fetch a page."""

        def __call__(self, url: str):
            """Never twice.

            :param url: Where.
            """

    made = tool(Fetch(), name="fetch")
    assert made.description == "Fetch a page.\n\nNever twice."
    assert made.input_schema["properties"]["url"]["description"] == "Where."
