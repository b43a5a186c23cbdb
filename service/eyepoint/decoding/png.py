"""PNG decoding with libvips.

A PNG file is a signature followed by chunks. Each chunk is a four-byte payload length, a four-byte
type, the payload, and a four-byte CRC. This module parses the metadata chunks itself.
"""

import contextlib
import io
import struct
import zlib
from collections.abc import Iterator

import pyvips

from eyepoint.decoding.base import create_unsupported_error
from eyepoint.decoding.tiff_tags import read_orientation
from eyepoint.decoding.vips import LOADER_OPTIONS, VipsDecoder
from eyepoint.runtime.cancellation import raise_if_cancelled

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_HEADER_BYTES = 8
_CRC_BYTES = 4
# The header, the palette, the transparency and the compressed pixels.
_PIXEL_CHUNK_TYPES = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_IEND_CHUNK = b"\0\0\0\0IEND\xae\x42\x60\x82"
_MAX_ICC_PROFILE_BYTES = 2**22


class PngDecoder(VipsDecoder):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        # The first chunk is IHDR, whose payload starts with the width and the height.
        first_type, self.width, self.height = struct.unpack_from(">4x4sII", data, len(SIGNATURE))
        if first_type == b"CgBI":
            raise create_unsupported_error("a PNG in Apple's CgBI form")
        for chunk_type, chunk in self._iter_chunks():  # The eXIf chunk may follow the pixels.
            if chunk_type == b"eXIf":
                self.orientation = read_orientation(_get_payload(chunk))

    @property
    def icc_profile(self) -> bytes | None:
        for chunk_type, chunk in self._iter_chunks():
            if chunk_type == b"iCCP":
                # The payload is a null-terminated name, a compression method byte, and zlib data.
                _, _, after_name = _get_payload(chunk).partition(b"\0")
                with contextlib.suppress(zlib.error):
                    return zlib.decompressobj().decompress(after_name[1:], _MAX_ICC_PROFILE_BYTES)
        return None

    def _open_image(self) -> pyvips.Image:
        # libvips gets a copy without the metadata, which may be damaged or decompress to any size.
        stripped = io.BytesIO()  # Unlike `bytes(bytearray)`, `getvalue` makes no second copy.
        stripped.write(SIGNATURE)
        stripped.writelines(
            chunk for chunk_type, chunk in self._iter_chunks() if chunk_type in _PIXEL_CHUNK_TYPES
        )
        stripped.write(_IEND_CHUNK)
        return pyvips.Image.pngload_buffer(stripped.getvalue(), **LOADER_OPTIONS)

    def _iter_chunks(self) -> Iterator[tuple[bytes, memoryview]]:
        """Yield the type and the complete bytes of each chunk before IEND."""
        view = memoryview(self.data)
        start = len(SIGNATURE)
        while start + _CHUNK_HEADER_BYTES <= len(view):
            raise_if_cancelled()
            payload_size, chunk_type = struct.unpack_from(">I4s", view, start)
            if chunk_type == b"IEND":
                return
            end = start + _CHUNK_HEADER_BYTES + payload_size + _CRC_BYTES
            yield chunk_type, view[start:end]
            start = end


def _get_payload(chunk: memoryview) -> bytes:
    return bytes(chunk[_CHUNK_HEADER_BYTES:-_CRC_BYTES])
