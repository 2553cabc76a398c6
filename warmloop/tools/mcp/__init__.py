"""MCP servers as sources of tools. The SDK takes a second to import, so it waits for the first connection."""

from warmloop.tools.mcp.config import mcp_servers
from warmloop.tools.mcp.connections import Connections
from warmloop.tools.mcp.question import Question
from warmloop.tools.mcp.server import McpServer

__all__ = ["Connections", "McpServer", "Question", "mcp_servers"]
