"""An emulator of the Messages API with a scripted model, for testing agents without a key.

It imports nothing from the rest of warmloop, or it would share the mistakes that it is there to catch.
"""

from warmloop.testing.emulator import Emulator
from warmloop.testing.gateway.faults import Fault
from warmloop.testing.record import Request, assert_extends
from warmloop.testing.script.steps import Call, Fail, Replay, Reply, Say, Script, Search, Step, Use
from warmloop.testing.script.turn import ToolResult, Turn
from warmloop.testing.settings import Clock

__all__ = [
    "Call",
    "Clock",
    "Emulator",
    "Fail",
    "Fault",
    "Replay",
    "Reply",
    "Request",
    "Say",
    "Script",
    "Search",
    "Step",
    "ToolResult",
    "Turn",
    "Use",
    "assert_extends",
]
