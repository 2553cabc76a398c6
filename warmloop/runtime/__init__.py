"""The agent and its loop: everything that does I/O on a conversation's behalf."""
