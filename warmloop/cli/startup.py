"""A command's libraries are imported without the garbage collector, which would take over a third of a short run."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """What the block imports lasts as long as the process, so no collection looks at it: now, later or at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
