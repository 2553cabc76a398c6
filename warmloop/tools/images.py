"""Gives an image the size and the media type that the API takes. It goes by the bytes, since labels are often wrong."""

from __future__ import annotations

import base64
import io
import math
import zlib
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from warmloop.conversation.blocks import text_block
from warmloop.conversation.encoding import Json
from warmloop.tools.pixels import ImageTooLargeError, PixelBudget, decoding_slot

if TYPE_CHECKING:  # most programs never meet an image
    from PIL import Image

MAX_IMAGE_BYTES = 3_750_000  # 5 MB in base64
MAX_IMAGE_SIDE = 2000  # the API's limit once a request holds more than 20 images

_MOST_TOKENS = 4_784
_PIXELS_PER_TOKEN = 750
_JPEG_SCAN = b"\xff\xda"
_USUAL_SCANS = 32
_MEDIA_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "GIF": "image/gif", "WEBP": "image/webp"}


@dataclass(frozen=True, slots=True)
class FittedImage:
    source: Json
    note: str = ""
    """If it was scaled, how to get back to the original's coordinates."""


def image_blocks(data: bytes, budget: PixelBudget) -> list[Json]:
    """A block that the API is sure to take, and any note of its scale. Nothing, if it isn't a whole, usable image."""
    with suppress(ImageTooLargeError):
        if fitted := fit_image(data, budget, verify=True):
            return [{"type": "image", "source": fitted.source}, *([text_block(fitted.note)] if fitted.note else [])]
    return []


def fit_image(data: bytes, budget: PixelBudget, *, may_scale: bool = True, verify: bool = False) -> FittedImage | None:
    """The image upright and within the limits, or `None` if it can't be read. It may block.

    One that needs no change keeps its bytes, and is decoded only to `verify` it.
    """
    from PIL import ExifTags, Image

    data = _without_damaged_metadata(data) if data.startswith(b"\x89PNG") else data
    try:
        with Image.open(io.BytesIO(data), formats=list(_MEDIA_TYPES)) as image:
            longest = max(image.size)
            side = MAX_IMAGE_SIDE if may_scale else longest
            is_upright = "exif" not in image.info or image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            kind = image.format if is_upright and longest <= side and len(data) <= MAX_IMAGE_BYTES else None
            if verify or kind not in _MEDIA_TYPES or longest > MAX_IMAGE_SIDE:  # even to open a large one takes time
                budget.spend(pixels := _prepare(image, data, side), len(data))
                with decoding_slot(pixels), closing(image):
                    if kind not in _MEDIA_TYPES:
                        return _redraw(image, longest, side)
                    if verify:
                        image.load()
            return FittedImage(_source(data, kind))
    except ImageTooLargeError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ImageTooLargeError("the image has too many pixels to be scaled down") from error
    except Exception:  # a damaged file can raise anything
        return None


def image_tokens(data: bytes) -> int | None:
    """What an image costs at most, or `None` if it can't be read."""
    from PIL import Image

    with (
        suppress(Exception),
        Image.open(io.BytesIO(data), formats=list(_MEDIA_TYPES)) as image,
    ):
        return min(image.width * image.height // _PIXELS_PER_TOKEN + 1, _MOST_TOKENS)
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


def _prepare(image: Image.Image, data: bytes, side: int) -> int:
    """Have a JPEG decoded at a fraction of its size. Returns the work of decoding, as pixels of a PNG."""
    whole = image.width * image.height
    width, height = (math.ceil(each * side / max(image.size)) for each in image.size)
    image.draft(None, (width, height))
    if image.info.get("progressive"):  # all of it is held in memory, and each scan passes over it
        return whole * math.ceil(data.count(_JPEG_SCAN) / _USUAL_SCANS)
    return whole * 2 if image.format == "WEBP" else image.width * image.height  # its decoder keeps more copies


def _redraw(image: Image.Image, longest: int, side: int) -> FittedImage:
    """Of an animation this keeps the first frame, which is all that the API reads."""
    from PIL import ImageOps

    is_photo = image.format in ("JPEG", "MPO")
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "I;16":  # to convert would clip it to white
        image = image.point(lambda level: level / 256)
    if image.mode != (mode := "RGBA" if image.has_transparency_data else "RGB"):
        image = image.convert(mode)
    image.thumbnail((side, side))
    note = (
        f"[That image was scaled down to {image.width}x{image.height}. "
        f"Multiply its coordinates by {longest / side:.4g} to get the original's.]"
    )
    return FittedImage(_source(*_compress(image, is_photo)), note if longest > side else "")


def _compress(image: Image.Image, is_photo: bool) -> tuple[bytes, str]:
    from PIL import Image

    if not is_photo:
        image.save(lossless := io.BytesIO(), "PNG")
        if lossless.tell() <= MAX_IMAGE_BYTES:
            return lossless.getvalue(), "PNG"
    opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    for quality in (90, 75, 40):
        opaque.save(lossy := io.BytesIO(), "JPEG", quality=quality)
        if lossy.tell() <= MAX_IMAGE_BYTES:
            break
    return lossy.getvalue(), "JPEG"


def _source(data: bytes, kind: str) -> Json:
    return {"type": "base64", "media_type": _MEDIA_TYPES[kind], "data": base64.b64encode(data).decode()}
