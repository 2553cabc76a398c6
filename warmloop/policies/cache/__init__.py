"""The prompt cache: which TTL to use, and why a request missed."""
