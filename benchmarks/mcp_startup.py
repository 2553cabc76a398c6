"""How long a very large MCP server takes to become searchable, and how long it blocks the event loop meanwhile.

    python benchmarks/mcp_startup.py DATA

DATA is as for recall.py. One server process lists all the tools of `large`, first with no cache, and then with one.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anyio
from recall import read

from warmloop.tools.catalog import Catalog
from warmloop.tools.mcp import Connections, McpServer

PAGE = 1_500  # above the most that one of these servers really lists


def serve(data: Path) -> None:
    """Speak just enough MCP to list the tools."""
    tools = [
        {"name": f"{row['server']}_{number}", "description": row["description"], "inputSchema": row["input_schema"]}
        for number, row in enumerate(read(data, "catalogs/large"))
    ]
    for request in map(json.loads, sys.stdin):
        answer: dict[str, object] = {"error": {"code": -32601, "message": "Method not found"}}
        if request["method"] == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "large", "version": "1"}}
            answer = {"result": {"protocolVersion": "2025-06-18", **about}}
        elif request["method"] == "tools/list":
            end = int(request.get("params", {}).get("cursor", 0)) + PAGE
            answer = {"result": {"tools": tools[end - PAGE : end], "nextCursor": str(end) if tools[end:] else None}}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)


async def measure(data: Path) -> str:
    catalog = Catalog([McpServer("large", command=sys.executable, args=[__file__, str(data), "--serve"])])
    connections, naps = Connections(catalog), [0.0]

    async def nap() -> None:
        while True:
            start = time.perf_counter()
            await anyio.sleep(0.001)
            naps.append(time.perf_counter() - start)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(nap)
        start = time.perf_counter()
        await tasks.start(connections.serve)
        await connections.ready(everything=True)
        listed = time.perf_counter() - start
        await anyio.to_thread.run_sync(catalog.search, "create an issue")
        searched = time.perf_counter() - start
        tasks.cancel_scope.cancel()
    return (
        f"{len(catalog)} tools listed at {listed:.2f} s, searched at {searched:.2f} s; longest stall {max(naps):.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.data)
    with tempfile.TemporaryDirectory() as os.environ["WARMLOOP_CACHE_DIR"]:
        for title in ("no cache", "cached"):
            with ProcessPoolExecutor(1) as pool:
                print(f"{title:9}", pool.submit(anyio.run, measure, options.data).result())
    return None


if __name__ == "__main__":
    main()
