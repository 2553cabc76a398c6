"""The size and the text of a PDF, for one that may be too long to show to the model."""

import io
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pypdf import PdfReader

_TOKENS_PER_PAGE = 2_000  # its text, and a picture of it
_MOST_SECONDS = 30


def pdf_tokens(data: bytes) -> int | None:
    """An estimate from the number of pages, or `None` if it can't be read."""
    with suppress(Exception):  # a damaged file can raise anything
        pages: Any = _open(data).root_object["/Pages"]
        return max(int(pages["/Count"]), 1) * _TOKENS_PER_PAGE  # to count them would read them all
    return None


def pdf_text(data: bytes) -> str:
    """The text of each page, as far as it can be read. It may block."""
    texts, deadline = [], time.monotonic() + _MOST_SECONDS
    try:
        for number, page in enumerate(_open(data).pages, 1):
            if time.monotonic() > deadline:
                raise TimeoutError
            texts.append(f"[Page {number}]\n{page.extract_text().strip() or '[It has no text.]'}")
    except Exception as error:
        texts.append(f"[No more of its text could be read: {type(error).__name__}.]")
    return "\n".join(texts)


def _open(data: bytes) -> "PdfReader":
    from pypdf import PdfReader  # slow to import, and seldom needed

    if b"%PDF-" not in data[:1024]:
        raise ValueError("not a PDF")  # pypdf would search all of it first
    return PdfReader(io.BytesIO(data))
