"""The emulated Messages API: what it accepts, caches, bills and answers."""
