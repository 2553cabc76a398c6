"""A small agent's worth of tools and prompts, for the telemetry tests."""

from warmloop import Tool
from warmloop.testing import Say, Use

DELIVERIES = ["reference", "dispatch", "eager", "server_bm25", "server_regex"]
SYSTEM = "You run support for a shop.\n" + "Be brief, be kind, and check each order before you change it. " * 60
SWITCH = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def shop_tool(name, description=None, handler=lambda arguments: "ok", **options):
    schema = {"type": "object", "properties": {"note": {"type": "string", "description": "Free text. " * 20}}}
    return Tool(name, description or name.replace("_", " "), schema, handler, **options)


TOOLS = [
    *map(shop_tool, ["refund_order", "refund_shipping", "close_ticket", "post_message"]),
    *(shop_tool(f"filler{number}") for number in range(40)),
]
TASK = [Use("refund_order", {}, query="refund"), Use("close_ticket", {}, query="close ticket"), Say("Done")]


def answer(turn):
    return Say("Done")
