"""Everything under the cache directory can be deleted at any time, and is then rebuilt."""

import os
from pathlib import Path

from platformdirs import user_cache_path, user_data_path


def cache_dir() -> Path:
    """Return `$WARMLOOP_CACHE_DIR`, or else the user's cache directory. It may not exist yet."""
    chosen = os.environ.get("WARMLOOP_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else user_cache_path("warmloop", appauthor=False)


def data_dir() -> Path:
    """Return `$WARMLOOP_DATA_DIR`, or else the user's data directory, for what can't be rebuilt."""
    chosen = os.environ.get("WARMLOOP_DATA_DIR")
    return Path(chosen).expanduser() if chosen else user_data_path("warmloop", appauthor=False)
