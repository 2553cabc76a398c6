"""The one way in which derived values are kept: on the object that they come from, and for as long as it lives."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any, Self, TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Memoizing:
    @cached_property
    def _memo(self) -> dict[object, tuple[object, Any]]:
        return {}

    def sibling(self, **changes: object) -> Self:
        """A copy with these changes, which shares all that is kept. Nothing that is kept may depend on them."""
        vars(other := copy(self)).update(changes, _memo=self._memo)
        return other

    def once(self, compute: Callable[[Self, *Arguments], T], *arguments: *Arguments, version: object = None) -> T:
        """Return `compute(self, *arguments)`, which is called again only for another `version`."""
        if (kept := self._memo.get((compute, arguments))) is None or kept[0] != version:
            kept = self._memo[compute, arguments] = version, compute(self, *arguments)
        value: T = kept[1]
        return value
