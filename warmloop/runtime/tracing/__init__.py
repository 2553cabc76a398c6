"""Where the runtime meets telemetry: a decorator for each step that takes time, and a look at each entry and event.

Nothing here changes what a run does, and with no provider set it builds next to nothing.
"""

from warmloop.runtime.tracing.chat import ModelCall, model_call, wait_to_retry
from warmloop.runtime.tracing.steps import agent_run, observe_entry, observe_event, step, tool_call

__all__ = [
    "ModelCall",
    "agent_run",
    "model_call",
    "observe_entry",
    "observe_event",
    "step",
    "tool_call",
    "wait_to_retry",
]
