"""An async runtime for Claude agents with thousands of tools.

Names are imported on first use, since the `anthropic` package takes over a second.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warmloop.conversation import events as events
    from warmloop.conversation.calls import Approval
    from warmloop.conversation.errors import ConfigError, ConversationError, ModelError, WarmloopError
    from warmloop.conversation.log import Conversation
    from warmloop.conversation.result import Result, ToolCall
    from warmloop.conversation.usage import Bill, CacheDiagnosis, Usage
    from warmloop.policies.compaction import Compaction
    from warmloop.policies.models import Prices
    from warmloop.runtime.agent import Agent
    from warmloop.runtime.overview import Overview
    from warmloop.runtime.store import FileStore, Store
    from warmloop.runtime.sub_agent import fork_tool
    from warmloop.tools.catalog import Catalog
    from warmloop.tools.function import tool
    from warmloop.tools.profile import Profile
    from warmloop.tools.tool import CallContext, Content, Tool, ToolError

__all__ = [
    "Agent",
    "Approval",
    "Bill",
    "CacheDiagnosis",
    "CallContext",
    "Catalog",
    "Compaction",
    "ConfigError",
    "Content",
    "Conversation",
    "ConversationError",
    "FileStore",
    "ModelError",
    "Overview",
    "Prices",
    "Profile",
    "Result",
    "Store",
    "Tool",
    "ToolCall",
    "ToolError",
    "Usage",
    "WarmloopError",
    "events",
    "fork_tool",
    "tool",
]

_HOMES = {
    "conversation.calls": ("Approval",),
    "conversation.errors": ("ConfigError", "ConversationError", "ModelError", "WarmloopError"),
    "conversation.log": ("Conversation",),
    "conversation.result": ("Result", "ToolCall"),
    "conversation.usage": ("Bill", "CacheDiagnosis", "Usage"),
    "policies.compaction": ("Compaction",),
    "policies.models": ("Prices",),
    "runtime.agent": ("Agent",),
    "runtime.overview": ("Overview",),
    "runtime.store": ("FileStore", "Store"),
    "runtime.sub_agent": ("fork_tool",),
    "tools.catalog": ("Catalog",),
    "tools.function": ("tool",),
    "tools.profile": ("Profile",),
    "tools.tool": ("CallContext", "Content", "Tool", "ToolError"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "events":
            return import_module("warmloop.conversation.events")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"warmloop.{home}"), name)
        raise AttributeError(f"module 'warmloop' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
