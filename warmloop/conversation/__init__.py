"""A conversation as plain data: its log, the entries in it, and the events of a run."""
