"""Tools, where they come from, and how they are found."""

from warmloop.tools.connector import Connector
from warmloop.tools.mcp import McpServer, Question, mcp_servers
from warmloop.tools.sandbox import CodeLimits
from warmloop.tools.schema.vocabulary import UnusableToolError
from warmloop.tools.search import Hit
from warmloop.tools.skill import skills

__all__ = ["CodeLimits", "Connector", "Hit", "McpServer", "Question", "UnusableToolError", "mcp_servers", "skills"]
