"""The HTTP API. Every route but the health checks learns its principal first, and can reach nothing of another's."""

import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Header, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from fastapi.routing import APIRoute
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from pydantic import AwareDatetime
from starlette.types import Scope

from warmloop.conversation.encoding import to_bytes
from warmloop.conversation.entries import Steer
from warmloop.conversation.errors import ConfigError, ConversationError
from warmloop.conversation.log import Conversation
from warmloop.runtime.agent import Agent
from warmloop.runtime.output import JsonSchema
from warmloop.tools.content import prompt_content
from warmloop.tools.threads import in_thread
from warmloop.worker import conversations, detail, ledger, limits, origins, shapes
from warmloop.worker.access import OPERATOR, HttpError, Principal
from warmloop.worker.approvals import Approvers
from warmloop.worker.database import Database
from warmloop.worker.maintenance import GAUGES
from warmloop.worker.recent import RecentLogs
from warmloop.worker.runs import Runs, Submission, delete_conversation
from warmloop.worker.transactions import UnavailableError
from warmloop.worker.watch import Watch


@dataclass(eq=False)
class Backend:
    """What the routes need of a worker that is running."""

    identify: Callable[[Request], Awaitable[Principal]]
    database: Database
    runs: Runs
    approvers: Approvers
    watch: Watch
    recent: RecentLogs
    max_body_bytes: int
    agent: Agent[Any]
    is_draining: bool = False


async def _backend(request: Request) -> Backend:
    backend: Backend | None = request.app.state.backend
    if backend is None:
        raise HttpError(503, "the worker is not running")
    return backend


async def _principal(request: Request) -> Principal:
    principal: Principal = request.state.warmloop_principal
    return principal


class _GuardedRoute(APIRoute):
    """FastAPI reads a body before it resolves dependencies, so these checks can't be among them."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            limits.check_head(request)
            backend = await _backend(request)
            request.state.warmloop_principal = await backend.identify(request)
            return await handle(Request(request.scope, limits.bounded_body(request, backend.max_body_bytes)))

        return guarded


@contextmanager
def _as_invalid() -> Iterator[None]:
    try:
        yield
    except (ConfigError, ConversationError) as error:
        raise HttpError(422, str(error)) from None


def _problems(causes: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": shapes.Problem, "description": cause} for status, cause in causes.items()}


Running = Annotated[Backend, Depends(_backend)]
Caller = Annotated[Principal, Depends(_principal)]
Name = Annotated[str, Path(alias="id", pattern=f"^{shapes.NAME}$")]
After = Annotated[str, Query(pattern=f"^({shapes.NAME})?$", description="`next` of the page before")]
Limit = Annotated[int, Query(ge=1, le=1000)]

_UNAVAILABLE = _problems({503: "The database or the worker is unavailable"})
_MISSING = _problems({404: "It doesn't exist, or belongs to another principal"})
_BAD_HEAD = _problems({414: "The query is too long", 431: "There are too many headers"})
_BAD_BODY = _problems({400: "The body can't be read", 413: "The body is too large"})
_TAKEN = _problems({409: "A conversation with this id exists"})
health = APIRouter()
guarded = APIRouter(
    route_class=_GuardedRoute,
    responses=_UNAVAILABLE | _BAD_HEAD | _problems({401: "No valid credentials", 422: "The request is not valid"}),
)


@health.get("/healthz", openapi_extra={"security": []})
async def check_health() -> shapes.Health:
    """The process answers. This doesn't depend on the database."""
    return shapes.Health()


@health.get("/readyz", responses=_UNAVAILABLE, openapi_extra={"security": []})
async def check_readiness(backend: Running) -> shapes.Health:
    """The database answers, and the worker isn't shutting down."""
    if backend.is_draining:
        raise HttpError(503, "the worker is shutting down")
    await backend.database.check()
    return shapes.Health()


@guarded.post(
    "/v1/conversations/{id}/messages",
    status_code=202,
    responses=_BAD_BODY
    | _MISSING
    | _problems({409: "The key belongs to another message", 429: "The caller's queue is full"}),
)
async def send_message(
    name: Name,
    message: shapes.NewMessage,
    request: Request,
    backend: Running,
    caller: Caller,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
) -> shapes.Accepted:
    """Queue a run. The first message creates its conversation."""
    content = message.model_dump(exclude_none=True, include={"content"})["content"]
    extras = {name: value for name, value in message if name != "content" and value is not None}
    if message.output_schema is not None:
        with _as_invalid():
            await in_thread(JsonSchema, message.output_schema)
    # Every attempt descends from this request's span. Where this worker records none, the caller's will do.
    propagator, carrier = TraceContextTextMapPropagator(), dict[str, str]()
    propagator.inject(carrier, None if trace.get_current_span().is_recording() else propagator.extract(request.headers))
    submission = Submission(caller, name, content, idempotency_key, carrier, extras)
    run_id = await backend.database.write(backend.runs.submit, submission)
    backend.runs.engine.wake()
    return shapes.Accepted(run_id=run_id)


@guarded.get("/v1/runs/{id}", responses=_MISSING)
async def get_run(run_id: Name, backend: Running, caller: Caller) -> shapes.Run:
    """A run's status. Its usage and cost cover all its attempts so far."""
    run = await backend.database.read(conversations.find_run, caller, run_id)
    return conversations.describe(run._asdict())


@guarded.get(
    "/v1/runs/{id}/events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}, 204: {"description": "There will be no more"}, **_MISSING},
)
async def get_events(
    run_id: Name, backend: Running, caller: Caller, last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0
) -> Response:
    """Server-sent events, up to `run_finished`, or to a `run_paused` that still awaits approval."""
    run = await backend.database.read(conversations.find_run, caller, run_id)
    if last_event_id > run.last_event:
        raise HttpError(422, f"Last-Event-ID is {last_event_id}, and the run has had {run.last_event} events")
    if last_event_id == run.last_event and run.status not in shapes.UNFINISHED:
        return Response(status_code=204)  # which stops a browser from connecting again
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(
        backend.watch.follow(run_id, last_event_id, run.last_event), 200, headers, "text/event-stream"
    )


@guarded.post(
    "/v1/runs/{id}/steer",
    status_code=202,
    responses=_BAD_BODY | _MISSING | _problems({409: "The run has ended", 429: "Too many messages are waiting"}),
)
async def steer_run(
    run_id: Name,
    message: shapes.Steering,
    backend: Running,
    caller: Caller,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
) -> shapes.Accepted:
    """Add a message to a run. The model reads it before any further call starts, and waiting calls are refused."""
    with _as_invalid():
        content = await prompt_content(message.model_dump(exclude_none=True)["content"])
    steer = Steer(content, caller.scoped(idempotency_key) if idempotency_key else uuid.uuid4().hex)
    await backend.database.write(backend.runs.steer, caller, run_id, steer)
    backend.runs.engine.wake()
    return shapes.Accepted(run_id=run_id)


@guarded.post("/v1/runs/{id}/cancel", status_code=202, responses=_MISSING)
async def cancel_run(run_id: Name, backend: Running, caller: Caller) -> shapes.Accepted:
    """Stop a run. One that has ended stays as it is."""
    await backend.database.write(backend.runs.cancel, caller, run_id)
    backend.runs.engine.wake()
    return shapes.Accepted(run_id=run_id)


@guarded.post(
    "/v1/runs/{id}/approvals",
    status_code=202,
    responses=_BAD_BODY | _MISSING | _problems({403: "The caller may not approve it", 409: "No such call is waiting"}),
)
async def decide_calls(run_id: Name, body: shapes.Approvals, backend: Running, caller: Caller) -> shapes.Accepted:
    """For each waiting call's id: true, false, the reason for a refusal, or a verdict. The same run then goes on."""
    await backend.approvers.decide(caller, run_id, body.model_dump()["approvals"])
    return shapes.Accepted(run_id=run_id)


@guarded.get("/v1/approvals")
async def list_approvals(
    backend: Running, caller: Caller, after: After = "", limit: Limit = 100
) -> shapes.ApprovalPage:
    """The runs with calls that the caller may decide, oldest first."""
    return await backend.approvers.awaiting(caller, after, limit)


@guarded.get("/v1/usage")
async def get_usage(
    backend: Running, caller: Caller, since: AwareDatetime | None = None, until: AwareDatetime | None = None
) -> shapes.Spending:
    """What the caller has spent, in deleted conversations too. The period is widened to whole quarters of an hour."""
    with _as_invalid():
        return await backend.database.read(ledger.spending, caller, since, until)


@guarded.get("/v1/conversations")
async def list_conversations(
    backend: Running, caller: Caller, after: After = "", limit: Limit = 100
) -> shapes.ConversationPage:
    """The caller's conversations, in the order of their ids."""
    return await backend.database.read(conversations.page, caller, after, limit)


@guarded.get("/v1/conversations/{id}", response_model=shapes.ConversationDetail, responses=_MISSING)
async def get_conversation(name: Name, backend: Running, caller: Caller) -> Response:
    """A conversation's runs, and what was said in it."""
    conversation = await backend.database.read(conversations.find, caller, name)
    return StreamingResponse(detail.stream(backend.database, conversation), media_type="application/json")


@guarded.put(
    "/v1/conversations/{id}",
    status_code=201,
    responses=_BAD_BODY | _MISSING | _TAKEN | _problems({403: "The caller doesn't hold the worker's own token"}),
)
async def import_conversation(
    name: Name, body: shapes.NewHistory, backend: Running, caller: Caller
) -> shapes.ConversationSummary:
    """Begin a conversation with a Messages API history."""
    if caller != OPERATOR:
        raise HttpError(403, "a history holds results of tools, so only the application can import one")
    with _as_invalid():
        past = await in_thread(Conversation.from_messages, body.messages)
    return await origins.add(backend.database, caller, name, past)


@guarded.post("/v1/conversations/{id}/forks", status_code=201, responses=_BAD_BODY | _MISSING | _TAKEN)
async def fork_conversation(
    name: Name, body: shapes.NewFork, backend: Running, caller: Caller
) -> shapes.ConversationSummary:
    """Copy a conversation under a new id: all of it, or up to the prompt with the index `before`."""
    return await origins.fork(backend.database, caller, name, body.id, body.before)


@guarded.delete("/v1/conversations/{id}", status_code=204, responses=_MISSING)
async def remove_conversation(name: Name, backend: Running, caller: Caller) -> None:
    """Delete a conversation with its runs and their events. A run under way is stopped."""
    log_id = await backend.database.write(delete_conversation, caller, name)
    backend.recent.take(log_id)
    with suppress(UnavailableError):  # pruning gets them later
        await backend.runs.engine.forget(await backend.runs.engine.jobs_of(log_id))
        await backend.database.call(backend.database.erase_deleted)


@guarded.post("/v1/ag-ui", include_in_schema=False)
async def speak_ag_ui(request: Request, backend: Running, caller: Caller) -> Response:
    try:
        from warmloop.worker import ag_ui
    except ConfigError as error:
        raise HttpError(501, str(error)) from None
    return await ag_ui.serve(request, caller, backend.agent, backend.approvers, backend.watch)


@guarded.get("/metrics", include_in_schema=False)
async def get_metrics(backend: Running, caller: Caller) -> PlainTextResponse:
    if caller != OPERATOR:
        raise HttpError(404, "these figures span all principals, so they go to OpenTelemetry only")
    backlog, text = await backend.database.read(conversations.backlog), ""
    for field, (dotted, unit, description) in GAUGES.items():
        name = dotted.replace(".", "_") + ("_seconds" if unit == "s" else "")
        text += f"# HELP {name} {description}\n# TYPE {name} gauge\n{name} {getattr(backlog, field)}\n"
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


@guarded.get("/openapi.json", include_in_schema=False)
async def describe_api(request: Request) -> JSONResponse:
    description = request.app.openapi()
    components = description["components"] | {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
    servers = [{"url": request.scope.get("root_path") or "/"}]
    return JSONResponse(description | {"components": components, "security": [{"token": []}], "servers": servers})


async def _explain(_: Request, error: Exception) -> Response:
    """Name the cause, and quote none of the input."""
    assert isinstance(error, RequestValidationError)
    if isinstance(error.body, bytes):
        return _problem(422, "the body must be JSON, sent with `Content-Type: application/json`")
    # Of a union's errors, that of the member which fitted best is the deepest.
    fault = max(error.errors(), key=lambda each: len(each["loc"]))
    place = ".".join(str(part)[:100] for part in fault["loc"] if "[" not in str(part))
    return _problem(422, f"{place}: {fault['msg'][:300]}")


async def _unavailable(_: Request, error: Exception) -> Response:
    return _problem(503, "the database is unavailable; try again", {"Retry-After": "1"})


def _problem(status: int, cause: str, headers: dict[str, str] | None = None) -> Response:
    return Response(to_bytes({"detail": cause}), status, headers, "application/json")


def _is_probe(scope: Scope) -> bool:
    return scope["path"].removeprefix(scope.get("root_path", "")) in ("/healthz", "/readyz", "/metrics")


def create_app(lifespan: Any) -> FastAPI:
    app = FastAPI(
        title="warmloop worker",
        version="1",
        openapi_url=None,
        lifespan=lifespan,
        redirect_slashes=False,
        # FastAPI's own log records would quote bodies and exceptions.
        telemetry={"logs": False, "operation_spans": False, "exclude": _is_probe},
        exception_handlers={RequestValidationError: _explain, UnavailableError: _unavailable},
        generate_unique_id_function=lambda route: route.name,
    )
    app.include_router(health)
    app.include_router(guarded)
    app.state.backend = None
    return app
