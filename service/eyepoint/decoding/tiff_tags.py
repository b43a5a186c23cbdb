"""A parser for the first image file directory (IFD) of a TIFF file or of an EXIF block.

Pillow's parser emits warnings for damaged tags, and a library must not change the host program's
warning filters.

The header holds the byte order ("II" or "MM"), a magic number and the offset of the first IFD. An
IFD is an entry count followed by entries of four fields: a 16-bit tag, a 16-bit type, a value
count, and either the values or, if they do not fit, their offset. Offsets and the last two fields
have 32 bits in TIFF and 64 bits in BigTIFF. The entry count has 16 bits in TIFF and 64 bits in
BigTIFF.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

# The `struct` code of each unsigned integer field type: BYTE, SHORT, LONG, IFD, LONG8 and IFD8.
_STRUCT_CODES_BY_FIELD_TYPE = {1: "B", 3: "H", 4: "I", 13: "I", 16: "Q", 18: "Q"}
_BIG_TIFF_MAGIC_NUMBER = 43
_TAG_AND_TYPE_BYTES = 4
_MAX_ENTRY_COUNT = 0xFFFF


class Tag(IntEnum):
    NEW_SUBFILE_TYPE = 254
    BITS_PER_SAMPLE = 258
    COMPRESSION = 259
    PHOTOMETRIC_INTERPRETATION = 262
    ORIENTATION = 274
    SAMPLES_PER_PIXEL = 277
    PLANAR_CONFIGURATION = 284
    TILE_WIDTH = 322
    SUB_IFDS = 330
    EXTRA_SAMPLES = 338
    SAMPLE_FORMAT = 339
    DNG_VERSION = 50706


_KNOWN_TAGS = frozenset(Tag)


class _ValueLocation(NamedTuple):
    struct_format: str
    offset: int


def read_tags(tiff: bytes) -> dict[Tag, int]:
    """Return the first value of each `Tag` in the first IFD. Raise if the IFD is truncated."""
    return {
        tag: struct.unpack_from(location.struct_format, tiff, location.offset)[0]
        for tag, location in _iter_value_locations(tiff)
    }


def replace_tag(tiff: bytes, tag: Tag, value: int) -> bytes:
    """Return a copy of `tiff` in which the first value of the existing `tag` is `value`."""
    location = dict(_iter_value_locations(tiff))[tag]
    modified = bytearray(tiff)
    struct.pack_into(location.struct_format, modified, location.offset, value)
    return bytes(modified)


def read_orientation(exif: bytes) -> int:
    """Return the orientation, from 1 to 8, in an EXIF block or a TIFF file.

    As in browsers, a missing or damaged tag gives 1, and an orientation in XMP is ignored.
    """
    try:
        orientation = read_tags(exif.removeprefix(b"Exif\0\0")).get(Tag.ORIENTATION, 1)
    except KeyError, OverflowError, struct.error:
        return 1
    return orientation if 1 <= orientation <= 8 else 1


def _iter_value_locations(tiff: bytes) -> Iterator[tuple[Tag, _ValueLocation]]:
    """Yield each `Tag` in the first IFD that has integer values, and where the first value is."""
    byte_order = {b"II": "<", b"MM": ">"}[tiff[:2]]

    def read_integer(struct_code: str, offset: int) -> int:
        return int(struct.unpack_from(byte_order + struct_code, tiff, offset)[0])

    is_big_tiff = read_integer("H", 2) == _BIG_TIFF_MAGIC_NUMBER
    word_code = "Q" if is_big_tiff else "I"
    word_size = 8 if is_big_tiff else 4
    entry_count_code = "Q" if is_big_tiff else "H"
    ifd_offset = read_integer(word_code, word_size)  # At byte 4 in TIFF, and at byte 8 in BigTIFF.
    entry_count = min(read_integer(entry_count_code, ifd_offset), _MAX_ENTRY_COUNT)
    entries_offset = ifd_offset + struct.calcsize(entry_count_code)
    entry_size = _TAG_AND_TYPE_BYTES + 2 * word_size
    for index in range(entry_count):
        entry_offset = entries_offset + index * entry_size
        tag = read_integer("H", entry_offset)
        if tag not in _KNOWN_TAGS:
            continue
        value_code = _STRUCT_CODES_BY_FIELD_TYPE.get(read_integer("H", entry_offset + 2))
        if value_code is None:
            continue
        value_count = read_integer(word_code, entry_offset + _TAG_AND_TYPE_BYTES)
        value_offset = entry_offset + _TAG_AND_TYPE_BYTES + word_size
        if value_count * struct.calcsize(value_code) > word_size:
            value_offset = read_integer(word_code, value_offset)
        yield Tag(tag), _ValueLocation(byte_order + value_code, value_offset)
