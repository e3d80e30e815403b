"""Which way up a photograph is, whatever else is wrong with its EXIF tags."""

from __future__ import annotations

import contextlib
import io
import mmap
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, cast

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

_TRANSPOSITIONS = {
    1: None,
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SPELLINGS = {spelling: n for n in _TRANSPOSITIONS for spelling in (bytes([n]), b"%d" % n)}
_TABLE_HEADER = re.compile(rb"II\*\0|MM\0\*")
_PIXEL_OFFSET_TAGS = {ExifTags.Base.StripOffsets, ExifTags.Base.TileOffsets}
_ENTRY_BYTES = 12
_SEARCHED_BYTES = 1 << 18
_DESCRIPTIVE_TAGS = {269, 270, 271, 272, 282, 283, 285, 296, 305, 306, 315, 316}
"""Those among a TIFF's tags that say nothing about its pixels: names, dates and resolution."""


class _MappedFile(mmap.mmap):
    def fileno(self) -> int:
        """Pillow asks every file for its descriptor, which would bypass the changes made here."""
        raise io.UnsupportedOperation("fileno")


def _entries(content: bytes | mmap.mmap) -> Iterator[tuple[int, int, bytes]]:
    """The offset, tag and value of each entry in the first table, as far as it goes."""
    header = _TABLE_HEADER.search(content, 0, _SEARCHED_BYTES)
    if header is None:
        return
    order = "<" if header[0].startswith(b"II") else ">"
    with contextlib.suppress(struct.error):
        start = header.start() + struct.unpack_from(f"{order}I", content, header.end())[0]
        for index in range(struct.unpack_from(f"{order}H", content, start)[0]):
            offset = start + 2 + index * _ENTRY_BYTES
            tag, _type, _count, value = struct.unpack_from(f"{order}HHI4s", content, offset)
            yield offset, tag, value


def _search_orientation(exif: bytes) -> int:
    """Pillow stops at the first bad entry, and takes the number in few of the types written."""
    values = (value for _, tag, value in _entries(exif) if tag == ExifTags.Base.Orientation)
    return _SPELLINGS.get(next(values, b"").strip(b"\0"), 1)


def upright_transposition(image: Image.Image) -> Image.Transpose | None:
    """For a loaded image. ``ImageOps.exif_transpose`` fails on any tag it cannot write back."""
    with contextlib.suppress(Exception):  # Malformed tags raise nearly anything.
        return _TRANSPOSITIONS[image.getexif()[ExifTags.Base.Orientation]]
    return _TRANSPOSITIONS[_search_orientation(image.info.get("exif", b""))]


def _open_with_tags_hidden(path: Path, formats: Sequence[str]) -> Image.Image | None:
    """Pillow skips an entry whose type is 0. The file itself does not change."""
    with path.open("rb") as file:
        if not _TABLE_HEADER.search(file.read(_SEARCHED_BYTES)):
            return None
        content = _MappedFile(file.fileno(), 0, access=mmap.ACCESS_COPY)
    is_tiff = _TABLE_HEADER.match(content)
    for offset, tag, _ in _entries(content):
        if tag in _DESCRIPTIVE_TAGS or not (is_tiff or tag == ExifTags.Base.Orientation):
            content[offset + 2 : offset + 4] = bytes(2)
    with contextlib.suppress(Image.UnidentifiedImageError):
        return Image.open(cast(IO[bytes], content), formats=list(formats))
    return None


def open_despite_tags(path: Path, formats: Sequence[str]) -> Image.Image:
    """Pillow reads some tags as it opens or loads a file, and a bad one makes it give up."""
    try:
        image: Image.Image = Image.open(path, formats=list(formats))
    except (Image.UnidentifiedImageError, AttributeError, ValueError):
        if not (repaired := _open_with_tags_hidden(path, formats)):
            raise
        image = repaired
    if isinstance(image, TiffImageFile) and not _PIXEL_OFFSET_TAGS & image.tag_v2.keys():
        # Pillow stopped at a bad entry, so it has missed the orientation too.
        image.close()
        image = _open_with_tags_hidden(path, formats) or image
    if image.format == "TIFF":
        for table in ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo, ExifTags.IFD.Interop:
            image.getexif().pop(table, None)
    return image
