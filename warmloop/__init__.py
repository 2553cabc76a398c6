"""An async runtime for Claude agents with thousands of tools."""
