"""What a caller gives a run, on its way into the log: a prompt or decisions, its own settings, and later messages."""
