"""One agent for many users, behind any AG-UI frontend. A run outlives the browser that began it.

uvicorn web_service:app

For runs that also outlive the process, see `warmloop serve`, which speaks the same protocol.
"""

import os
import secrets

from starlette.requests import Request

from warmloop import Agent
from warmloop.ag_ui import AgUi


def authenticate(request: Request) -> str | None:
    """Put your own sign-in here. This one trusts a proxy that knows a secret to name the user."""
    given, secret = request.headers.get("x-proxy-secret", ""), os.environ["PROXY_SECRET"]
    return request.headers.get("x-user") if secrets.compare_digest(given.encode(), secret.encode()) else None


app = AgUi(Agent(system="You are the help desk."), "conversations", authenticate=authenticate)
