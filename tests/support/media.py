"""Images and PDFs for tests, as content blocks."""

import base64
import io

from PIL import Image
from pypdf import PdfWriter
from pypdf.generic import ContentStream, DictionaryObject, NameObject


def block(kind, data, media_type):
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": kind, "source": source}


def image(picture=(32, 32), kind="PNG", label="image/png", **options):
    picture = Image.new("RGB", picture, "teal") if isinstance(picture, tuple) else picture
    picture.save(buffer := io.BytesIO(), kind, **options)
    return block("image", buffer.getvalue(), label)


def opened(image_block):
    return Image.open(io.BytesIO(base64.b64decode(image_block["source"]["data"])))


def pdf(*texts):
    def names(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    for text in texts:
        page = writer.add_blank_page(600, 800)
        font = names(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
        page[NameObject("/Resources")] = names(Font=names(F1=font))
        content = ContentStream(None, writer)
        content.set_data(f"BT /F1 12 Tf 50 700 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    writer.write(buffer := io.BytesIO())
    return block("document", buffer.getvalue(), "application/pdf")
