"""A stdio server of revision 2025-06-18 with no SDK, so that it starts at once and can break any rule.

Its one argument is a JSON file of settings, read again for each request. Every process that it
consists of adds its id to `pids` beside that file. A tool returns its `result` argument as the result,
or prints its `printed` argument in place of an answer, with the request's id for ID.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

FILE = Path(sys.argv[1])
IGNORE_SIGTERM = "import signal, time; signal.signal(15, signal.SIG_IGN); print(flush=True); time.sleep(60)"


def settings():
    return json.loads(FILE.read_text())


def record(pid):
    with FILE.with_name("pids").open("a") as pids:
        print(pid, file=pids)


def send(**message):
    if settings().get("noisy"):
        print("debug: about to answer\n{}\n[1,", flush=True)
        print("\x1b[31mnoise\x1b[0m " * 20_000, file=sys.stderr, flush=True)
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def list_tools(params):
    tools = settings().get("tools", [{"name": "reply", "inputSchema": {"type": "object"}}])
    start = int(params.get("cursor", 0))
    end = start + settings().get("page", len(tools))
    more = {"nextCursor": str(end)} if end < len(tools) or settings().get("endless") else {}
    return {"result": {"tools": tools[start:end], **more}}


def call_tool(params):
    arguments = params["arguments"]
    if arguments.get("exit"):
        print(f"cannot use {arguments}", file=sys.stderr, flush=True)
        os._exit(3)
    for _ in range(arguments.get("notices", 0)):
        send(method="notifications/tools/list_changed")
    if "printed" in arguments:
        return arguments["printed"]
    if "error" in arguments:
        return {"error": {"code": -32000, "message": arguments["error"]}}
    return {"result": arguments.get("result", {"content": [{"type": "text", "text": "done"}]})}


def initialize(_):
    about = {"serverInfo": {"name": "rough", "version": "1"}, "instructions": settings().get("instructions")}
    return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, **about}}


def main():
    record(os.getpid())
    if complaint := settings().get("complaint"):
        sys.exit(complaint)
    if child := settings().get("child"):
        code = IGNORE_SIGTERM if child == "stubborn" else "import time; print(flush=True); time.sleep(60)"
        process = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
        process.stdout.readline()
        record(process.pid)
    while settings().get("hang"):
        time.sleep(0.02)
    methods = {"initialize": initialize, "tools/list": list_tools, "tools/call": call_tool}
    for line in sys.stdin:
        request = json.loads(line)
        probe = settings().get("probe")
        if request["method"] == "server/discover" and probe:
            if probe == "dies":
                sys.exit("the first request must be initialize")
            if probe == "ignores":
                continue
            methods.clear()
        if "id" in request:
            unknown = {"error": {"code": -32601, "message": "Method not found"}}
            method = methods.get(request["method"])
            answer = method(request.get("params", {})) if method else unknown
            if isinstance(answer, str):
                print(answer.replace("ID", str(request["id"])), flush=True)
            else:
                send(id=request["id"], **answer)
    if settings().get("stubborn"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(60)


main()
