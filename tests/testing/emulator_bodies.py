"""The parts of a request body, each in one call."""

MODEL = "claude-sonnet-5-6"


def define(name, description="", **more):
    return {"name": name, "description": description, "input_schema": {"type": "object"}, **more}


def deferred(tool):
    return tool | {"defer_loading": True}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def user(*content):
    return {"role": "user", "content": [text(part) if isinstance(part, str) else part for part in content]}


def assistant(*content):
    return user(*content) | {"role": "assistant"}


def call(call_id="toolu_1", name="search_tools", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def result(call_id="toolu_1", content="ok", **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


def reference(name):
    return {"type": "tool_reference", "tool_name": name}


def body(*messages, **fields):
    return {"model": MODEL, "max_tokens": 1000, "messages": list(messages or [user("Hi")])} | fields
