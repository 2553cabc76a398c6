"""A PDF as a block, and its size and text, for one that may be too long to show to the model."""

import base64
import hashlib
import io
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from warmloop.conversation.encoding import Json

if TYPE_CHECKING:
    from pypdf import PdfReader

_TOKENS_PER_PAGE = 2_000  # its text, and a picture of it

# A few kilobytes can inflate to hours of parsing, so the work that is allowed grows with the size.
_FREE_SECONDS = 1
_BYTES_PER_SECOND = 10_000
_MOST_SECONDS = 30
_FREE_BYTES = 100_000
_MOST_INFLATION = 50
_MOST_STREAM_BYTES = 20_000_000
_STREAM_KINDS = ("zlib", "lzw", "run_length", "brotli", "ascii85", "array_based_stream")


def pdf_blocks(data: bytes) -> list[Json]:
    """A block for a PDF. Nothing if it is none, or is cut short or encrypted, which the API rejects."""
    if not (data.startswith(b"%PDF-") and b"%%EOF" in data[-2048:] and b"/Encrypt" not in data):
        return []
    source = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(data).decode()}
    return [{"type": "document", "source": source}]


def pdf_tokens(data: bytes) -> int | None:
    """An estimate from the number of pages, or `None` if it can't be read. The first call for a PDF may block."""
    if not (known := _estimate_for(hashlib.sha256(data).digest())):
        known.append(_estimate(data))
    return known[0]


@lru_cache(maxsize=1_024)
def _estimate_for(_digest: bytes) -> list[int | None]:
    """Where an estimate is kept, so that the cache holds no PDF."""
    return []


def _estimate(data: bytes) -> int | None:
    with suppress(Exception), _opened(data) as pdf:  # a damaged file can raise anything
        pages: Any = pdf.root_object["/Pages"]
        return max(int(pages["/Count"]), 1) * _TOKENS_PER_PAGE  # to count them would read them all
    return None


class PdfTextReader:
    """Reads the PDFs of one result, in one thread. They share an allowance of CPU time."""

    def __init__(self) -> None:
        self._start = time.thread_time()
        self._seconds: float = _FREE_SECONDS

    def text(self, data: bytes) -> str:
        """The text of each page, as far as it can be read. It may block."""
        self._seconds = min(self._seconds + len(data) / _BYTES_PER_SECOND, _MOST_SECONDS)
        texts = []
        try:
            self._check_time()
            with _opened(data) as pdf:
                for number, page in enumerate(pdf.pages, 1):
                    self._check_time()
                    text = page.extract_text(visitor_operand_before=self._check_time).strip()
                    texts.append(f"[Page {number}]\n{text or '[It has no text.]'}")
        except Exception as error:
            texts.append(f"[No more of its text could be read: {type(error).__name__}.]")
        return "\n".join(texts)

    def _check_time(self, *_: object) -> None:
        if time.thread_time() - self._start > self._seconds:
            raise TimeoutError


@contextmanager
def _opened(data: bytes) -> Iterator["PdfReader"]:
    from pypdf import PdfReader, apply_configuration  # slow to import, and seldom needed

    if b"%PDF-" not in data[:1024]:
        raise ValueError("not a PDF")  # pypdf would search all of it first
    most = min(_FREE_BYTES + _MOST_INFLATION * len(data), _MOST_STREAM_BYTES)
    limits: dict[str, Any] = {f"{kind}_maximum_output_length": most for kind in _STREAM_KINDS}
    with apply_configuration(**limits):
        yield PdfReader(io.BytesIO(data))
