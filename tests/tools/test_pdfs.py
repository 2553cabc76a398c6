import base64
import io
import itertools
from types import SimpleNamespace

from media import pdf
from pypdf import PdfWriter

from warmloop.tools import pdfs


def compressed(*texts):
    writer = PdfWriter(clone_from=io.BytesIO(base64.b64decode(pdf(*texts)["source"]["data"])))
    for page in writer.pages:
        page.compress_content_streams()
    writer.write(buffer := io.BytesIO())
    return buffer.getvalue()


def test_a_page_that_inflates_far_beyond_its_file_is_not_read():
    text = pdfs.PdfTextReader().text(compressed("One", "a" * 500_000))
    assert text == "[Page 1]\nOne\n[No more of its text could be read: LimitReachedError.]"


def test_time_runs_out_within_a_page_and_for_the_next_pdf_too(monkeypatch):
    monkeypatch.setattr(pdfs, "time", SimpleNamespace(thread_time=itertools.count(step=0.1).__next__))
    short = compressed("One")
    assert pdfs.PdfTextReader().text(short) == "[Page 1]\nOne"
    reader = pdfs.PdfTextReader()
    assert "TimeoutError" in reader.text(compressed("a) Tj (" * 100))
    assert "TimeoutError" in reader.text(short)


def test_a_pdf_is_opened_once_to_be_measured(monkeypatch):
    assert pdfs.pdf_tokens(data := compressed("One", "Two")) == 4_000
    monkeypatch.delattr(pdfs, "_opened")
    assert pdfs.pdf_tokens(data) == 4_000
