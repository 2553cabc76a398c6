"""The other files of a skill. None is listed or read that is hidden, or that lies outside the skill's folder."""

import codecs
import math
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from warmloop.conversation.blocks import text_block
from warmloop.conversation.encoding import Json
from warmloop.tools.pdfs import pdf_blocks
from warmloop.tools.pixels import PixelBudget
from warmloop.tools.tool import ToolError

PART_BYTES = 1_000_000
MAX_MEDIA_BYTES = 20_000_000

_MOST_LISTED = 100
_SNIFFED_BYTES = 8_000


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """What a folder holds, by name, less hidden files and those of package managers."""
    with os.scandir(folder) as found:
        wanted = (each for each in found if each.name[0] != "." and each.name not in ("node_modules", "__pycache__"))
        return sorted(wanted, key=lambda each: each.name)


def listing(folder: Path, start: Path) -> list[str]:
    """The paths of the first files under `start`, the shallowest first."""
    paths = list(islice(_walk(folder, start), _MOST_LISTED + 1))
    return [*paths[:_MOST_LISTED], *(["[There are more. Give a folder to list it.]"] if paths[_MOST_LISTED:] else [])]


def _walk(folder: Path, start: Path) -> Iterator[str]:
    waiting = deque([start])
    while waiting:
        with suppress(OSError):
            for entry in entries(waiting.popleft()):
                path = Path(entry)
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(path)
                elif not entry.is_symlink() or (_is_inside(folder, path) and path.exists()):
                    yield path.relative_to(folder).as_posix()


def _is_inside(folder: Path, path: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def read_file(folder: Path, name: str, part: int) -> list[Json]:
    """The blocks that show a file, or list a folder. Raises `ToolError`."""
    path = Path(os.path.normpath(folder / name.replace("\\", "/")))
    try:
        if not (path.is_relative_to(folder) and _is_inside(folder, path)):
            raise ToolError("That is outside the skill's folder, and only its own files can be read.")
        target = path.resolve().relative_to(folder.resolve())
        if any(each.startswith(".") for each in (*path.relative_to(folder).parts, *target.parts)):
            raise ToolError("Hidden files can't be read.")
        if path.is_dir():
            return [text_block("\n".join(listing(folder, path)) or "[The folder is empty.]")]
        if not path.is_file():
            raise ToolError("\n".join(["The skill has no such file. It has:", *listing(folder, folder)]))
        with path.open("rb") as file:
            return _blocks(file, os.fstat(file.fileno()).st_size, part)
    except (OSError, ValueError, RuntimeError) as error:  # the last is for a loop of links
        raise ToolError(f"That file can't be read: {getattr(error, 'strerror', error)}.") from None


def _blocks(file: BinaryIO, size: int, part: int) -> list[Json]:
    head = file.read(_SNIFFED_BYTES)
    if b"\0" not in head and not head.startswith(b"%PDF-"):
        return [text_block(_text(file, size, part))]
    from warmloop.tools.images import image_blocks  # Pillow is slow to import

    data = head + file.read(MAX_MEDIA_BYTES) if size <= MAX_MEDIA_BYTES else b""
    if media := pdf_blocks(data) or image_blocks(data, PixelBudget()):
        return media
    shown = f"UTF-8 text, and images and PDFs of up to {MAX_MEDIA_BYTES:,} bytes"
    return [text_block(f"[A binary file of {size:,} bytes. Only {shown} are shown.]")]


def _text(file: BinaryIO, size: int, part: int) -> str:
    """One part of a text file, since the log keeps whatever is read."""
    parts = max(math.ceil(size / PART_BYTES), 1)
    if part > parts:
        raise ToolError(f"The last part of that file is {parts}.")
    # A character that spans two parts goes with the second, so the decoder starts a little before it.
    decoder, start = codecs.getincrementaldecoder("utf-8-sig")("replace"), (part - 1) * PART_BYTES
    file.seek(max(start - 4, 0))
    decoder.decode(file.read(start - file.tell()))
    text = decoder.decode(file.read(PART_BYTES), part == parts).replace("\r\n", "\n")
    if parts > 1:
        return f"[Part {part} of {parts}. For another, call again with its number as `part`.]\n{text}"
    return text if text.strip() else "[The file is empty.]"
