"""Conversations that begin with a past: an imported history, or a fork of another."""

import uuid
from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from warmloop.conversation.errors import ConversationError
from warmloop.conversation.log import Conversation
from warmloop.tools.threads import in_thread
from warmloop.worker import conversations as reading
from warmloop.worker.access import HttpError, Principal
from warmloop.worker.database import Database
from warmloop.worker.schema import Now, conversations, entries
from warmloop.worker.shapes import ConversationSummary


class NewLog(NamedTuple):
    id: str
    lines: Sequence[str]


def log_id_for(name: str) -> str:
    """Tools and gateways key things by this id, so two owners who choose one name must not share it."""
    return f"{name}~{uuid.uuid4().hex[:16]}"


async def load_log(database: Database, log_id: str) -> Conversation:
    if not (stored := await database.read(reading.stored_log, log_id)):
        raise HttpError(404, "there is no such conversation")
    return await in_thread(Conversation.from_json, *stored)


async def add(database: Database, principal: Principal, name: str, past: Conversation) -> ConversationSummary:
    log = NewLog(log_id_for(name), await in_thread(past.entries_to_json, 0))
    return await database.write(insert, principal, name, log)


async def fork(
    database: Database, principal: Principal, parent: str, name: str, before: int | None
) -> ConversationSummary:
    conversation = await load_log(database, (await database.read(reading.find, principal, parent)).id)
    try:
        forked = await in_thread(lambda: conversation.fork(before=before))
    except ConversationError as error:
        raise HttpError(422, str(error)) from None
    return await add(database, principal, name, forked)


def insert(connection: sa.Connection, principal: Principal, name: str, log: NewLog) -> ConversationSummary:
    row = {"id": log.id, "owner": principal.owner, "name": name, "head": Conversation(log.id).to_json()}
    try:
        connection.execute(conversations.insert().values(created_at=Now()), row)
    except sa.exc.IntegrityError as error:
        raise HttpError(409, "a conversation with this id exists already") from error
    if rows := [{"conversation": log.id, "position": n, "entry": line} for n, line in enumerate(log.lines)]:
        connection.execute(entries.insert(), rows)
    return ConversationSummary(id=name, created_at=reading.find(connection, principal, name).created_at)
