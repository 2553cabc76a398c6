"""How good a catalog is: its lint, and the recall of search on labelled queries."""
