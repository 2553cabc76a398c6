"""The application's callbacks may be plain or async."""

import inspect
from typing import Any


async def awaited(value: Any) -> Any:
    """What a callback returned, awaited if it has to be."""
    return await value if inspect.isawaitable(value) else value
