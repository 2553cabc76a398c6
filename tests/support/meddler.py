"""A gateway before the emulator, for behaviour that the emulator has no switch for."""

import json
import re

import httpx2


class Meddler(httpx2.AsyncHTTPTransport):
    """`meddle(path, body)` may answer in the emulator's place, raise, or return `None`. `recount(body, tokens)`
    gives the input that is reported, all of it as uncached."""

    content_type = None

    def __init__(self, meddle=None, recount=None):
        super().__init__(verify=False)
        self.meddle, self.recount, self.bodies = meddle, recount, []

    async def handle_async_request(self, request):
        self.bodies.append(body := json.loads(request.content))
        if self.meddle and (response := await self.meddle(request.url.path, body)):
            return response
        response = await super().handle_async_request(request)
        if not self.recount:
            return response
        await response.aread()
        text = re.sub(r"(?m)^(data: )?(\{.*)", lambda line: self._recounted(body, line), response.text)
        headers = {"content-type": self.content_type or response.headers["content-type"]}
        return httpx2.Response(response.status_code, headers=headers, text=text)

    def _recounted(self, body, line):
        event = json.loads(line[2])
        usage = event.get("message", event).get("usage", event)
        if "input_tokens" in usage:
            cached = sum(usage.pop(f"cache_{kind}_input_tokens", 0) for kind in ("read", "creation"))
            usage["input_tokens"] = round(self.recount(body, usage["input_tokens"] + cached))
        return (line[1] or "") + json.dumps(event)


def error(status, message="No."):
    return httpx2.Response(status, json={"type": "error", "error": {"type": "api_error", "message": message}})


def is_turn(body):
    return body.get("max_tokens", 1) > 1
