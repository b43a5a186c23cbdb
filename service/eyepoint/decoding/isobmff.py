"""A parser for the codec and orientation in a HEIF container, which HEIC and AVIF share.

A file's brand need not identify its codec, and neither decoder reports the orientation that it
applies. HEIF (ISO/IEC 23008-12) is a tree of ISO base media file format boxes. These are read:

    meta            The image metadata.
      pitm          The ID of the primary item, which is the image to display.
      iprp          The item properties.
        ipco        A list of property boxes, such as hvcC, av1C, irot and imir.
        ipma        For each item, the indices of its properties in ipco.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from eyepoint.imaging.geometry import AffineTransform
from eyepoint.runtime.cancellation import raise_if_cancelled

_BOX_HEADER_BYTES = 8
_LARGE_BOX_HEADER_BYTES = 16
# The payloads of meta, pitm and ipma start with a one-byte version and three bytes of flags.
_VERSION_AND_FLAGS_BYTES = 4
_IPMA_ENTRY_COUNT_BYTES = 4

# With a size of 0x0, each transform holds only the rotation and mirroring of its orientation.
_ORIENTATIONS_BY_TRANSFORM = {
    AffineTransform.from_exif_orientation(orientation, 0, 0): orientation
    for orientation in range(1, 9)
}
_HORIZONTAL_FLIP = AffineTransform(0j, -1, 1j)
_VERTICAL_FLIP = AffineTransform(0j, 1, -1j)


class _Box(NamedTuple):
    type: bytes
    payload: memoryview


class HeifContainer:
    """The item properties of a HEIF file."""

    def __init__(self, data: bytes) -> None:
        meta = _find_payload(memoryview(data), b"meta")[_VERSION_AND_FLAGS_BYTES:]
        primary_item_id = int.from_bytes(_find_payload(meta, b"pitm")[_VERSION_AND_FLAGS_BYTES:])
        iprp = _find_payload(meta, b"iprp")
        self._properties = list(_iter_boxes(_find_payload(iprp, b"ipco")))
        indices = _read_property_indices(_find_payload(iprp, b"ipma"), primary_item_id)
        # The indices start at 1, and 0 means no property.
        self._primary_properties = [self._properties[index - 1] for index in indices if index]

    def has_property(self, box_type: bytes) -> bool:
        """Return True if any item has the property. In a grid, only the tiles name the codec."""
        return any(box.type == box_type for box in self._properties)

    @property
    def orientation(self) -> int:
        """The EXIF orientation that equals the primary item's irot and imir, applied in order."""
        upright_to_stored = AffineTransform.from_scale(1)
        for box_type, payload in self._primary_properties:
            if box_type == b"irot":
                # The low two bits count counterclockwise quarter rotations. The transform maps
                # from output to input, so it rotates clockwise.
                rotation = (1, 1j, -1, -1j)[payload[0] & 3]
                upright_to_stored = AffineTransform(0j, rotation, rotation * 1j).compose_transform(
                    upright_to_stored
                )
            elif box_type == b"imir":
                # A low bit of 1 exchanges left and right, and 0 exchanges top and bottom.
                flip = _HORIZONTAL_FLIP if payload[0] & 1 else _VERTICAL_FLIP
                upright_to_stored = flip.compose_transform(upright_to_stored)
        return _ORIENTATIONS_BY_TRANSFORM[upright_to_stored]


def _iter_boxes(parent: memoryview) -> Iterator[_Box]:
    """Yield the consecutive boxes in `parent`.

    A box starts with a 32-bit size, which includes the header, and a four-byte type. A size of 1
    means that a 64-bit size follows the type. A size of 0 means that the box extends to the end.
    """
    start = 0
    while start < len(parent):
        raise_if_cancelled()
        size, box_type = struct.unpack_from(">I4s", parent, start)
        header_size = _BOX_HEADER_BYTES
        if size == 1:
            (size,) = struct.unpack_from(">Q", parent, start + _BOX_HEADER_BYTES)
            header_size = _LARGE_BOX_HEADER_BYTES
        end = start + max(size, header_size) if size else len(parent)
        yield _Box(box_type, parent[start + header_size : end])
        start = end


def _find_payload(parent: memoryview, box_type: bytes) -> memoryview:
    """Return the payload of the first box of `box_type` in `parent`."""
    for box in _iter_boxes(parent):
        if box.type == box_type:
            return box.payload
    raise ValueError(f"The required {box_type!r} box is missing.")


def _read_property_indices(ipma: memoryview, item_id: int) -> list[int]:
    """Return the one-based indices into ipco of the properties of the item `item_id`.

    Each ipma entry is an item ID, a one-byte association count, and that many associations. The
    top bit of an association is the "essential" flag, and its other bits are the index.
    """
    version = ipma[0]
    has_wide_associations = ipma[3] & 1  # The lowest bit of the flags.
    id_size = 4 if version else 2
    association_size = 2 if has_wide_associations else 1
    index_mask = (1 << (8 * association_size - 1)) - 1
    entry_start = _VERSION_AND_FLAGS_BYTES + _IPMA_ENTRY_COUNT_BYTES
    while entry_start < len(ipma):
        raise_if_cancelled()
        association_count = ipma[entry_start + id_size]
        associations_start = entry_start + id_size + 1
        entry_end = associations_start + association_count * association_size
        if int.from_bytes(ipma[entry_start : entry_start + id_size]) == item_id:
            return [
                int.from_bytes(ipma[offset : offset + association_size]) & index_mask
                for offset in range(associations_start, entry_end, association_size)
            ]
        entry_start = entry_end
    return []
