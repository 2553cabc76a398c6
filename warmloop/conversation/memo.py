"""The one way in which derived values are kept: on the object that they come from, and for as long as it lives."""

from collections.abc import Callable
from copy import copy
from typing import Any, Self, TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Memoizing:
    def sibling(self, **changes: object) -> Self:
        """A copy with these changes, which shares all that is kept. Nothing that is kept may depend on them."""
        vars(self).setdefault("_memo", {})
        vars(other := copy(self)).update(changes)
        return other

    def once(self, compute: Callable[[Self, *Arguments], T], *arguments: *Arguments, version: object = None) -> T:
        """Return `compute(self, *arguments)`, which is called again only for another `version`."""
        memo: dict[object, tuple[object, Any]] = vars(self).setdefault("_memo", {})
        if (kept := memo.get(key := (compute, arguments))) is None or kept[0] != version:
            kept = memo[key] = version, compute(self, *arguments)
        value: T = kept[1]
        return value
