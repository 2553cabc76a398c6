"""An MCP server on loopback with no SDK, so that it starts at once and a test can say what it answers."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from warmloop.tools import McpServer

MODERN, LEGACY = "2026-07-28", "2025-11-25"


@dataclass
class Reply:
    """An HTTP answer. A dict for `body` is part of a JSON-RPC response, and bytes go as they are."""

    status: int = 200
    body: dict | bytes = b""
    headers: dict = field(default_factory=dict)


def error(code, message, data=None, status=200):
    return Reply(status, {"error": {"code": code, "message": message, "data": data}})


def text(words):
    return {"content": [{"type": "text", "text": words}]}


def tool(name, **fields):
    return {"name": name, "inputSchema": {"type": "object"}, **fields}


class WebServer(ThreadingHTTPServer):
    """`answers` has a result, a `Reply` or a function of the params for each method."""

    def __init__(self, revision=MODERN):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/mcp"
        self.revision, self.capabilities = revision, {"tools": {}}
        self.answers = {"tools/list": {"tools": [tool("act")]}, "tools/call": text("done")}
        self.received, self.sessions = [], set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up."""

    def server(self, **options):
        return McpServer("web", url=self.url, **options)

    def params_of(self, method):
        return [message.get("params", {}) for message in self.received if message.get("method") == method]

    def respond(self, request, body):
        if request.command != "POST":
            return Reply(405)
        self.received.append(message := json.loads(body))
        if "id" not in message:
            return Reply(202)
        if (session := request.headers.get("mcp-session-id")) and session not in self.sessions:
            return Reply(400, b"Bad Request")
        answer = self.answers.get(message["method"]) or self._greeting(message["method"])
        answer = answer(message.get("params", {})) if callable(answer) else answer
        reply = answer if isinstance(answer, Reply) else Reply(200, {"result": answer})
        if isinstance(reply.body, bytes):
            return reply
        whole = {"jsonrpc": "2.0", "id": message["id"], **reply.body}
        return Reply(reply.status, json.dumps(whole).encode(), reply.headers)

    def _greeting(self, method):
        if (method, self.revision) == ("server/discover", MODERN):
            cached = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
            return {"supportedVersions": [MODERN], "capabilities": self.capabilities, **cached}
        if method == "initialize" and self.revision != MODERN:
            self.sessions.add(session := f"session-{len(self.received)}")
            about = {"capabilities": self.capabilities, "serverInfo": {"name": "web", "version": "1"}}
            return Reply(200, {"result": {"protocolVersion": self.revision, **about}}, {"Mcp-Session-Id": session})
        return error(-32601, "Method not found")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        reply = self.server.respond(self, self.rfile.read(int(self.headers.get("content-length", 0))))
        self.send_response(reply.status)
        headers = {"Content-Type": "application/json", "Content-Length": len(reply.body), **reply.headers}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(reply.body)

    do_GET = do_DELETE = do_POST  # noqa: N815

    def log_message(self, *_):
        pass
