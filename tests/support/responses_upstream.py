"""A stand-in for OpenAI's Responses API, for a gateway to translate to. It knows neither deferral nor references.

Its model goes through the task's needs with only what the request shows it, and its cache keeps any common prefix.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from os.path import commonprefix

from endpoint_task import NEEDS


@contextmanager
def responses_upstream():
    """Yields a server with its `url`, and in `bodies` the requests that it has answered."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.bodies = f"http://127.0.0.1:{server.server_port}/v1", []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path != "/v1/responses":
            self.send_error(404)
            return
        events = _events(_next_item(body), _usage(body, self.server.bodies))
        self.server.bodies.append(body)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for number, event in enumerate(events):
            data = json.dumps(event | {"sequence_number": number})
            self.wfile.write(f"event: {event['type']}\ndata: {data}\n\n".encode())

    def log_message(self, *arguments):
        pass


def _next_item(body):
    items = body["input"]
    shown = json.dumps([item["output"] for item in items if item.get("type") == "function_call_output"])
    called = [json.loads(item["arguments"]).get("name") for item in items if item.get("name") == "call_tool"]
    name = next((name for name in NEEDS if name not in called), None)
    if name is None or "call_tool" not in [tool["name"] for tool in body["tools"]]:
        text = {"type": "output_text", "text": "I have no way to call it." if name else "Done", "annotations": []}
        return {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [text]}
    tool, arguments = ("call_tool", {"name": name, "arguments": {"id": 1}})
    if name not in shown:
        tool, arguments = "search_tools", {"query": NEEDS[name]}
    call = {"id": f"fc_{len(items)}", "call_id": f"call_{len(items)}", "name": tool, "arguments": json.dumps(arguments)}
    return {"type": "function_call", "status": "completed", **call}


def prompt_of(body):
    """The request as one text, which a later request of its conversation starts with."""
    return json.dumps([body["tools"], body.get("instructions"), *body["input"]])[:-1]


def _usage(body, earlier):
    prompt = prompt_of(body)
    cached = max((len(commonprefix([prompt, prompt_of(each)])) for each in earlier), default=0)  # noqa: RUF071
    tokens = round(len(prompt) / 2.5)
    return {
        "input_tokens": tokens,
        "input_tokens_details": {"cached_tokens": round(cached / 2.5)},
        "output_tokens": 20,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": tokens + 20,
    }


def _events(item, usage):
    response = {"id": "resp_1", "object": "response", "created_at": 1, "model": "gpt-4.1", "output": []}
    place = {"output_index": 0, "item_id": item["id"]}
    if item["type"] == "message":
        empty = {"content": []}
        delta = {"type": "response.output_text.delta", "content_index": 0, "delta": item["content"][0]["text"]}
    else:
        empty = {"arguments": ""}
        delta = {"type": "response.function_call_arguments.delta", "delta": item["arguments"]}
    finished = {"status": "completed", "output": [item], "usage": usage}
    return [
        {"type": "response.created", "response": response | {"status": "in_progress"}},
        {"type": "response.output_item.added", "output_index": 0, "item": item | empty},
        delta | place,
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": response | finished},
    ]
