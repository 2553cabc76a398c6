"""OAuth through the SDK. `log_in` opens a browser; a connection only sends and refreshes what that stored."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress

import anyio
import httpx2
from mcp.client.auth import OAuthClientProvider, OAuthFlowError
from mcp.client.oauth import (
    AuthContext,
    AuthorizationFailedError,
    AuthorizationRequiredError,
    BrowserAuth,
    Challenge,
    InMemoryOAuthStore,
    OAuthApp,
    OAuthError,
    OAuthSteps,
    OAuthStore,
    RegisteredClient,
    ServerSettings,
    StepContext,
    UserAuth,
    authorize_in_browser,
    client_credentials,
)

from warmloop.conversation.errors import ConfigError
from warmloop.tools.mcp.login_store import Logins, OptionalLogins, ReplacingLogins
from warmloop.tools.mcp.server import McpServer, ServerState
from warmloop.tools.threads import in_thread

_USER = "local"


def auth_for(server: McpServer, state: ServerState) -> httpx2.Auth | None:
    """What a connection authenticates with."""
    if isinstance(server.auth, BrowserAuth | UserAuth) or type(server.auth) is OAuthClientProvider:
        return _PromptingOnce(server, state)
    if server.auth or not server.oauth or callable(server.headers):
        return server.auth
    return _user_auth(server, server.oauth.issuer, OptionalLogins())


async def refresh_token_of(auth: httpx2.Auth | None, url: str) -> str | None:
    """The refresh token that an `auth` has now. No request to the server carries it, but the server may know it."""
    auth = auth.inner if isinstance(auth, _PromptingOnce) else auth
    auth = auth.for_server(url) if isinstance(auth, BrowserAuth) else auth
    if isinstance(auth, OAuthClientProvider):
        return auth.context.current_tokens.refresh_token if auth.context.current_tokens else None
    with suppress(OAuthError):
        if isinstance(auth, UserAuth) and (tokens := await auth.get_tokens()):
            return tokens.refresh_token
    return None


async def log_in(server: McpServer, scopes: Sequence[str] = ()) -> None:
    """Have the user approve access in a browser, with `scopes` beside the usual ones, and store the tokens."""
    assert server.oauth
    assert server.url
    logins = ReplacingLogins()
    await in_thread(logins.set_aside_if_damaged)
    auth = _user_auth(server, server.oauth.issuer, logins)
    if server.oauth.client_id and not (await auth.get_settings()).client:
        auth = _user_auth(server, (await auth.discover()).authorization_server.issuer, logins)
    more = Challenge(server_url=server.url, params={"error": "insufficient_scope", "scope": " ".join(scopes)})
    await authorize_in_browser(auth, more if scopes else None)


async def log_out(server: McpServer) -> bool | None:
    """Delete the tokens of every login, and return whether all were revoked too. None means that there were none."""
    assert server.oauth
    assert server.url
    logins = Logins()
    auth = _user_auth(server, server.oauth.issuer, logins)
    context = StepContext(
        server_url=server.url, settings=await auth.get_settings(), client_metadata_url=server.oauth.client_metadata_url
    )
    revoked = [await auth.delete_tokens()] if await _plain_auth(server, logins).get_tokens() else []
    for tokens in await logins.take_replaced(server.url):
        try:
            revoked.append(await OAuthSteps().revoke(context, tokens))
        except OAuthError:
            revoked.append(False)
    return all(revoked) if revoked else None


def _user_auth(server: McpServer, issuer: str | None, logins: Logins) -> UserAuth:
    oauth = server.oauth
    assert oauth
    assert server.url

    def settings(issuer: str | None) -> ServerSettings:
        client = None
        if oauth.client_id and issuer:
            client = RegisteredClient(issuer=issuer, client_id=oauth.client_id, client_secret=oauth.client_secret)
        return ServerSettings(
            client=client,
            issuer=oauth.issuer,
            resource=oauth.resource,
            grant=None if oauth.needs_user else client_credentials,
            scopes=oauth.scopes or (None if oauth.needs_user else ()),
            redirect_uri=oauth.redirect_uri,
            allow_fixed_redirect_uri=bool(oauth.redirect_uri),
        )

    async def current_settings(_: AuthContext) -> ServerSettings:
        # A client's secret goes only to the issuer of its first login, whichever the server names later.
        tokens = await _plain_auth(server, logins).get_tokens() if oauth.client_id and not issuer else None
        return settings(tokens.authorization_server.issuer) if tokens else configured

    store: OAuthStore = logins if oauth.needs_user else InMemoryOAuthStore()
    try:
        configured = settings(issuer)
        app = OAuthApp(
            "warmloop", store=store, client_metadata_url=oauth.client_metadata_url, server_settings=current_settings
        )
    except ValueError as error:
        raise ConfigError(f'its "oauth" settings are not valid: {error}') from None
    return app.auth(server.url, user_id=_USER)


def _plain_auth(server: McpServer, logins: Logins) -> UserAuth:
    assert server.url
    return OAuthApp("warmloop", store=logins).auth(server.url, user_id=_USER)


class _PromptingOnce(httpx2.Auth):
    """The application's own OAuth. Once the user has left a login unfinished, only stored tokens are used."""

    def __init__(self, server: McpServer, state: ServerState) -> None:
        assert server.auth
        assert server.url
        self.inner, self._url, self._state = server.auth, server.url, state

    async def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        if self._state.login_abandoned:
            request.headers["Authorization"] = f"Bearer {await self._stored_token()}"
            yield request
            return
        async with aclosing(self.inner.async_auth_flow(request)) as flow:
            try:
                step = await anext(flow)
                while True:
                    step = await flow.asend((yield step))
            except StopAsyncIteration:
                return
            except (AuthorizationFailedError, OAuthFlowError, anyio.get_cancelled_exc_class()):
                self._state.login_abandoned = True
                raise

    async def _stored_token(self) -> str:
        auth = self.inner.for_server(self._url) if isinstance(self.inner, BrowserAuth) else self.inner
        if not isinstance(auth, UserAuth):
            raise AuthorizationRequiredError
        return await auth.get_access_token()
