"""Figures as Markdown."""

from collections.abc import Iterable, Sequence


def table(caption: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (columns, *rows)]
    return "\n".join([caption, "", lines[0], "|---" * len(columns) + "|", *lines[1:], ""]).lstrip()


def figure(value: float) -> str:
    """Two or three significant digits, which is all that a timing has."""
    return f"{value:.{2 if value < 2 else 1}f}" if value < 20 else f"{value:,.0f}"
