"""One module for each system. Each runs in its own environment, so it imports only that system and `serving`."""
