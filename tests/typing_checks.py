"""What the type checker infers for users. It is checked by mypy, and never run."""

from typing import assert_type

from pydantic import BaseModel

from warmloop import Agent, Result, ToolCall


class User(BaseModel):
    is_admin: bool


class Answer(BaseModel):
    text: str


def approve(call: ToolCall, user: User) -> bool:
    return user.is_admin


async def types_are_inferred(user: User) -> None:
    agent = Agent(approve=approve)
    assert_type(agent, Agent[User])
    assert_type(await agent.run("Go", context=user), Result[None])
    assert_type(await agent.run("Go", context=user, output=Answer), Result[Answer])
    assert_type(agent.run_sync("Go", output=list[Answer]).output, list[Answer] | None)
    async with agent.stream("Go", output=Answer) as events:
        assert_type(events.result, Result[Answer])
    await agent.run("Go", context="not a user")  # type: ignore[call-overload]
