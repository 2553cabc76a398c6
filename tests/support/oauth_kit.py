"""An MCP server that is its own authorization server, and a browser whose user agrees to everything."""

import base64
import hashlib
import json
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx2
from web_server import Reply, WebServer


class Browser:
    def __init__(self):
        self.opened = 0

    def open(self, url):
        self.opened += 1
        with httpx2.Client(trust_env=False) as http:
            while url and urlsplit(url).hostname in ("localhost", "127.0.0.1"):
                url = http.get(url).headers.get("location")


class GuardedServer(WebServer):
    """Every token that it issues holds the word in `MARK`, and each refresh token works once."""

    MARK = "t0ps3cret"

    def __init__(self):
        super().__init__()
        self.access, self.refresh, self.grants = {}, {}, []
        self.needed_scope = None
        self.can_register = self.user_agrees = True
        self.authorization = {}

    def respond(self, request, body):
        url = urlsplit(request.path)
        if endpoint := {"/authorize": self._authorize, "/token": self._token, "/revoke": self._revoke}.get(url.path):
            return endpoint(dict(parse_qsl(url.query or body.decode())))
        if url.path == "/register":
            return _json(201, json.loads(body) | {"client_id": "registered"}) if self.can_register else Reply(404)
        if url.path.startswith("/.well-known/"):
            return _json(200, self._metadata(url.path))
        scopes = self.access.get(request.headers.get("authorization", "").removeprefix("Bearer "))
        if scopes is None:
            return Reply(401, headers={"WWW-Authenticate": "Bearer"})
        if self.needed_scope and self.needed_scope not in scopes and b"tools/call" in body:
            challenge = f'Bearer error="insufficient_scope", scope="{self.needed_scope}"'
            return Reply(403, headers={"WWW-Authenticate": challenge})
        return super().respond(request, body)

    def _metadata(self, path):
        if "protected-resource" in path:
            return {"resource": self.url, "authorization_servers": [self.origin], "scopes_supported": ["read"]}
        paths = {"authorization": "authorize", "token": "token", "registration": "register", "revocation": "revoke"}
        endpoints = {f"{name}_endpoint": f"{self.origin}/{path}" for name, path in paths.items()}
        endpoints["token_endpoint_auth_methods_supported"] = ["none", "client_secret_post"]
        return {"issuer": self.origin, "code_challenge_methods_supported": ["S256"], **endpoints}

    def _authorize(self, query):
        self.authorization = query
        verdict = {"code": f"code-{self.MARK}"} if self.user_agrees else {"error": "access_denied"}
        back = urlencode({"state": query["state"], **verdict})
        return Reply(302, headers={"Location": f"{query['redirect_uri']}?{back}"})

    def _token(self, form):
        self.grants.append(form)
        scopes = None
        if form["grant_type"] == "refresh_token":
            scopes = self.refresh.pop(form["refresh_token"], None)
        elif form["grant_type"] == "client_credentials":
            scopes = []
        elif _s256(form["code_verifier"]) == self.authorization["code_challenge"]:
            scopes = self.authorization["scope"].split()
        if scopes is None:
            return _json(400, {"error": "invalid_grant", "error_description": f"No good: {form}"})
        access, refresh = (f"{kind}-{len(self.grants)}-{self.MARK}" for kind in ("access", "refresh"))
        self.access[access] = self.refresh[refresh] = scopes
        return _json(200, {"access_token": access, "refresh_token": refresh, "token_type": "Bearer"})

    def _revoke(self, form):
        if self.refresh.pop(form["token"], None) is not None:
            self.access.clear()
        return Reply(200)


def _json(status, value):
    return Reply(status, json.dumps(value).encode())


def _s256(verifier):
    return base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")
