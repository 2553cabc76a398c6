"""Bounds the work of decoding images. Forty bytes of WebP can stand for a gigabyte of pixels."""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

MAX_IMAGE_PIXELS = 8000 * 8000
MAX_PIXELS = 600_000_000
FREE_PIXELS = 50_000_000
"""Enough for a blank screenshot of any display, however well it compresses."""
PIXELS_PER_BYTE = 1_000
"""About the most that a PNG with a byte to each pixel can hold."""

# How many images of up to each size are decoded at once. None waits behind a much larger one.
_AT_ONCE = {4_000_000: 4, 20_000_000: 2, MAX_IMAGE_PIXELS: 1}


class ImageTooLargeError(Exception):
    """To decode the image would take too much memory or time."""


@dataclass(slots=True)
class PixelBudget:
    """The pixels that may be decoded for one prompt or result, which grow with the bytes of its images."""

    _bytes: int = 0
    _pixels: int = 0

    def spend(self, pixels: int, size: int) -> None:
        """Count an image of `size` bytes, before it is decoded. Raises `ImageTooLargeError` past a limit."""
        if pixels > MAX_IMAGE_PIXELS:
            raise ImageTooLargeError("the image has too many pixels to be scaled down")
        if self._pixels + pixels > MAX_PIXELS:
            raise ImageTooLargeError("the images up to it have too many pixels for more to be scaled down")
        if self._pixels + pixels > FREE_PIXELS + PIXELS_PER_BYTE * (self._bytes + size):
            raise ImageTooLargeError(
                f"the images up to it have too many pixels for their bytes (over {PIXELS_PER_BYTE:,} to a byte)"
            )
        self._pixels += pixels
        self._bytes += size


def decoding_slot(pixels: int) -> threading.Semaphore:
    """What to hold while decoding an image that a budget has allowed, so that the process's memory is bounded."""
    return next(slots for most, slots in _slots(os.getpid()).items() if pixels <= most)


@cache
def _slots(_process: int) -> Mapping[int, threading.Semaphore]:
    """A forked process gets its own, since the threads that held its parent's are gone."""
    return {most: threading.Semaphore(count) for most, count in _AT_ONCE.items()}
