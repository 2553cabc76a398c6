"""How far each call of the latest reply has come."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from warmloop.conversation.encoding import Json, to_text
from warmloop.conversation.entries import Answer, ApprovalRequest, Decision, Entry, Nested, Start

CallEntry: TypeAlias = ApprovalRequest | Decision | Start | Nested | Answer


class Edit(NamedTuple):
    """An approver's change to a call's arguments."""

    before: Json
    after: Json

    @property
    def remark(self) -> str:
        """For the model. It names only what changed, since a hook may have added a secret to the rest."""
        before, after = self
        changes = [f"{key} is {to_text(new)}" for key, new in after.items() if key not in before or before[key] != new]
        changes += [f"{key} is left out" for key in before if key not in after]
        return f"The approver changed this call's arguments: {'; '.join(changes)}." if changes else ""


@dataclass(slots=True)
class Call:
    """A call in the latest reply: pending, then started, then answered."""

    block: Json
    is_whole: bool
    input_error: str | None = None
    is_void: bool = False
    """Whether a model made it that then declined, and was replaced."""
    request: ApprovalRequest | None = None
    decision: Decision | None = None
    edit: Edit | None = None
    """It holds through any later request, so that approving that one can't bring back the model's arguments."""
    start: Start | None = None
    nested: list[Entry] = field(default_factory=list)
    """Of the sub-agent that it went to."""
    answer: Answer | None = None

    @property
    def started(self) -> bool:
        return self.start is not None

    @property
    def has_client_result(self) -> bool:
        """Whether a client has run it already, so that nothing the user says can stop it."""
        return self.decision is not None and self.decision.result is not None

    @property
    def id(self) -> str:
        return str(self.block["id"])

    def advance(self, entry: CallEntry) -> None:
        match entry:
            case ApprovalRequest():
                self.request, self.decision = entry, None
            case Decision():
                self.decision = entry
                if self.request and entry.arguments is not None:
                    self.edit = Edit(self.edit.before if self.edit else self.request.arguments, entry.arguments)
            case Start():
                self.start = entry
            case Nested():
                self.nested.append(entry.entry)
            case Answer():
                self.answer = entry
