"""The two places where an application can put its own search. Both are called in worker threads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from warmloop.tools.tool import Tool

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@runtime_checkable
class Embedder(Protocol):
    """Turns texts into vectors that lie close together when the texts mean the same."""

    @property
    def name(self) -> str:
        """Vectors are cached on disk under this name, so change it when the model changes."""

    def embed(self, texts: Sequence[str], /) -> ArrayLike:
        """Return one vector for each text."""


class Ranker(Protocol):
    """Scores tools in place of the built-in ranking. Exact names, filters and the limit still apply."""

    def __call__(self, query: str, tools: Sequence[Tool], /) -> ArrayLike:
        """Return one score for each tool: higher is better, and zero or less is no match.

        `tools` is the same object until the catalog changes, so an index of it can be kept.
        """
