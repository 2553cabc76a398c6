"""The user's directories. Everything under the cache directory can be deleted at any time, and is then rebuilt."""

import os
from pathlib import Path

from platformdirs import user_cache_path, user_data_path


def with_home(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a typo such as ~projects)


def cache_dir() -> Path:
    """Return `$WARMLOOP_CACHE_DIR`, or else the user's cache directory. It may not exist yet."""
    chosen = os.environ.get("WARMLOOP_CACHE_DIR")
    return with_home(chosen) if chosen else user_cache_path("warmloop", appauthor=False)


def data_dir() -> Path:
    """Return `$WARMLOOP_DATA_DIR`, or else the user's data directory, for what can't be rebuilt."""
    chosen = os.environ.get("WARMLOOP_DATA_DIR")
    return with_home(chosen) if chosen else user_data_path("warmloop", appauthor=False)
