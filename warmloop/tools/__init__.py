"""Tools, where they come from, and how they are found."""

from warmloop.tools.connector import Connector
from warmloop.tools.mcp import McpServer, mcp_servers
from warmloop.tools.sandbox import CodeLimits

__all__ = ["CodeLimits", "Connector", "McpServer", "mcp_servers"]
