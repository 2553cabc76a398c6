"""MCP servers from a config file. Reading is allowed; for anything else the run stops, is saved, and asks.

python mcp_with_approvals.py .mcp.json "Commit my changes"
"""

import asyncio
import sys

from warmloop import Agent, Conversation
from warmloop.tools import mcp_servers

READING = ["mcp__git__git_status", "mcp__git__git_diff*", "mcp__git__git_log"]


async def main(config: str, prompt: str) -> None:
    async with Agent(tools=mcp_servers(config), allowed_tools=READING, denied_tools=["mcp__git__git_reset"]) as agent:
        result = await agent.run(prompt)
        while result.status == "approval_required":
            saved = result.conversation.to_json()  # this could wait for days, and go on in another process
            approvals = {}
            for call in result.pending:
                answer = await asyncio.to_thread(input, f"Allow {call.tool!r} with {call.arguments!r}? [y/N] ")
                approvals[call.id] = answer.strip().lower() == "y"
            result = await agent.run(conversation=Conversation.from_json(saved), approvals=approvals)
    print(result.text)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
