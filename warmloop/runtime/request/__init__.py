"""One request of a run: built from the log, sent with retries, and billed."""
