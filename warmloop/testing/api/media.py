"""Images and documents: what they cost, and which ones the API rejects.

Data that isn't a readable image is let through at a flat cost, so that a test can use a placeholder.
"""

import math
from base64 import b64decode
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO

from warmloop.testing.api.models import Model
from warmloop.testing.api.wire import ApiError, Json

FLAT_TOKENS = 1600
MEDIA_TYPES = {"JPEG": "image/jpeg", "PNG": "image/png", "GIF": "image/gif", "WEBP": "image/webp"}
PATCH_PIXELS = 28
MAX_SIDE = 8000
MANY_IMAGES, MAX_SIDE_OF_MANY = 20, 2000


@dataclass(frozen=True, slots=True)
class Media:
    """An image or a document in a message."""

    type: str
    source: Json
    path: str
    """From its message down, such as `content.1.content.0`."""
    size: tuple[int, int] | None = None
    """In pixels, if it is an image that could be read."""

    def tokens(self, model: Model) -> int:
        """One token for each patch, once the image is scaled down to what the model takes."""
        if self.size is None:
            return FLAT_TOKENS
        longest_side, most = (2576, 4784) if model.version >= 4.7 else (1568, 1568)
        scale = min(longest_side / max(self.size), 1)
        return min(math.prod(math.ceil(side * scale / PATCH_PIXELS) for side in self.size), most)


def read_media(block: Json, path: str) -> Iterator[Media]:
    """The block as media, unless it is something else or a plain-text document."""
    source = block.get("source")
    if block["type"] not in ("image", "document") or not source or source.get("type") in ("text", "content"):
        return
    is_inline_image = (block["type"], source.get("type")) == ("image", "base64")
    yield Media(block["type"], source, path, _image_size(source, f"{path}.image.source") if is_inline_image else None)


def _image_size(source: Json, path: str) -> tuple[int, int] | None:
    from PIL import Image  # slow to import, and few requests have images

    if (declared := source.get("media_type")) not in MEDIA_TYPES.values():
        raise ApiError(f"{path}.base64.media_type: Input should be one of {', '.join(MEDIA_TYPES.values())}")
    try:
        image = Image.open(BytesIO(b64decode(source.get("data", ""))), formats=list(MEDIA_TYPES))
    except Image.DecompressionBombError:
        return MAX_SIDE + 1, MAX_SIDE + 1
    except (OSError, ValueError, TypeError):
        return None
    if declared != MEDIA_TYPES.get(str(image.format), "image/jpeg"):  # Pillow calls some cameras' JPEGs "MPO"
        raise ApiError(f"{path}.base64.data: Image does not match the provided media type {declared}")
    return image.size


def check_images(media: dict[str, Media], model: Model, max_bytes: int) -> None:
    """Reject too many images, or ones that are too large. `media` is keyed by path in the request."""
    images = {path: each for path, each in media.items() if each.type == "image"}
    if len(images) > model.max_images:
        raise ApiError(f"too much media: 0 document pages + {len(images)} images > {model.max_images}")
    for path, image in images.items():
        if (size := len(str(image.source.get("data", "")))) > max_bytes:
            limit = f"{max_bytes // 2**20} MB maximum: {size} bytes > {max_bytes} bytes"
            raise ApiError(f"{path}.image.source.base64: image exceeds {limit}")
    are_many = len(images) > MANY_IMAGES
    side = MAX_SIDE_OF_MANY if are_many else MAX_SIDE
    if paths := [path for path, image in images.items() if image.size and max(image.size) > side]:
        raise ApiError(
            f"{paths[0]}.image.source.base64.data: At least one of the image dimensions exceed max allowed size"
            f"{' for many-image requests' if are_many else ''}: {side} pixels",
            code="image_dimensions_too_large",
            details={"max_side_length_pixels": side, "paths": paths},
        )
