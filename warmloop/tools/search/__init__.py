"""Finding tools. `Catalog` is the way in; importing this package loads no numeric library."""

from warmloop.tools.search.hits import Hit, worth_showing
from warmloop.tools.search.plugins import Embedder, Ranker

__all__ = ["Embedder", "Hit", "Ranker", "worth_showing"]
