"""One agent streaming to many users. A run belongs to the service, not to the request, so it outlives a browser.

uvicorn web_service:app

Add your own authentication. For runs that also outlive the process, see `warmloop serve`.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated
from uuid import UUID

from fastapi import Body, FastAPI, HTTPException
from fastapi.responses import PlainTextResponse, StreamingResponse

from warmloop import Agent, FileStore, WarmloopError, events

FOLDER = Path("conversations")

agent = Agent(system="You are the help desk.")
runs: dict[UUID, asyncio.Task[None]] = {}


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    await asyncio.to_thread(FOLDER.mkdir, exist_ok=True)
    async with agent:
        yield
        await asyncio.gather(*runs.values())


app = FastAPI(lifespan=lifespan)


def store_of(chat: UUID) -> FileStore:
    return FileStore(FOLDER / f"{chat}.jsonl")


async def answer(chat: UUID, prompt: str, outbox: asyncio.Queue[dict[str, str]]) -> None:
    def forward(event: events.Event) -> None:
        match event:
            case events.TextDelta():
                outbox.put_nowait({"text": event.text})
            case events.Retrying():
                outbox.put_nowait({"discard": "the text of this turn"})

    store, status = store_of(chat), "failed"
    try:
        conversation = await asyncio.to_thread(store.load)
        status = (await agent.run(prompt, conversation, store=store, on_event=forward)).status
    except WarmloopError:
        logging.exception("A run failed.")
    finally:
        del runs[chat]
        outbox.put_nowait({"status": status})


@app.post("/chats/{chat}")
async def send(chat: UUID, prompt: Annotated[str, Body(embed=True)]) -> StreamingResponse:
    if chat in runs:
        raise HTTPException(409, "The last message is still being answered.")
    outbox: asyncio.Queue[dict[str, str]] = asyncio.Queue()
    runs[chat] = asyncio.create_task(answer(chat, prompt, outbox))

    async def stream() -> AsyncIterator[str]:
        message: dict[str, str] = {}
        while "status" not in message:
            message = await outbox.get()
            yield f"data: {json.dumps(message)}\n\n"

    return StreamingResponse(stream(), media_type="text/event-stream")


@app.get("/chats/{chat}", response_class=PlainTextResponse)
def read(chat: UUID) -> str:
    return store_of(chat).load().transcript()
