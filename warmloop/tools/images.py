"""Images are given the size and the media type that the API takes."""

import base64
import io
import zlib
from contextlib import suppress

from PIL import Image, ImageOps

from warmloop.conversation.encoding import Json

MAX_IMAGE_BYTES = 3_750_000  # 5 MB in base64
MAX_IMAGE_SIDE = 2000  # the API's limit once a request holds more than 20 images
MAX_IMAGE_PIXELS = 8000 * 8000

_MEDIA_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "GIF": "image/gif", "WEBP": "image/webp"}


def image_block(data: bytes) -> Json | None:
    """Go by the bytes, since servers mislabel images and the API checks."""
    data = _without_damaged_metadata(data) if data.startswith(b"\x89PNG") else data
    with (
        suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError),
        Image.open(io.BytesIO(data), formats=list(_MEDIA_TYPES)) as image,
    ):
        if image.width * image.height > MAX_IMAGE_PIXELS:
            return None
        image.load()
        kind = image.format or ""
        if max(image.size) > MAX_IMAGE_SIDE or len(data) > MAX_IMAGE_BYTES or kind not in _MEDIA_TYPES:
            data, kind = _shrink(image)
        source = {"type": "base64", "media_type": _MEDIA_TYPES[kind], "data": base64.b64encode(data).decode()}
        return {"type": "image", "source": source}
    return None


def _without_damaged_metadata(png: bytes) -> bytes:
    """Viewers skip an optional chunk with a bad checksum, as in MCP's sample image. Pillow refuses it."""
    kept, start = [png[:8]], 8
    while start < len(png):
        chunk = png[start : start + 12 + int.from_bytes(png[start : start + 4])]
        if chunk[4:5].isupper() or zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            kept.append(chunk)
        start += len(chunk)
    return b"".join(kept)


def _shrink(image: Image.Image) -> tuple[bytes, str]:
    image = ImageOps.exif_transpose(image).convert("RGBA")
    image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    image.save(lossless := io.BytesIO(), "PNG")
    if lossless.tell() <= MAX_IMAGE_BYTES:
        return lossless.getvalue(), "PNG"
    image.convert("RGB").save(lossy := io.BytesIO(), "JPEG")
    return lossy.getvalue(), "JPEG"
