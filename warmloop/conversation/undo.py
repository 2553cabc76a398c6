"""Taking back a prompt, where the conversation that had it isn't kept."""

from dataclasses import replace

from warmloop.conversation.entries import Fork, Reply, SideRequest
from warmloop.conversation.forks import shared_length
from warmloop.conversation.log import Conversation


def without_last_prompt(conversation: Conversation) -> Conversation:
    """A fork to stand in for the conversation. It has all of its bills, those of the part that is gone too."""
    *kept, fork = conversation.fork(before=-1).entries
    assert isinstance(fork, Fork)
    start, inherited = shared_length(conversation.entries, -1), conversation.state.inherited
    other = Conversation.of_entries([*kept, replace(fork, replaces_parent=start >= inherited)])
    for entry in conversation.entries[max(start, inherited) :]:
        if isinstance(entry, Reply | SideRequest):
            other.append(SideRequest("undone", entry.bill))
    return other
