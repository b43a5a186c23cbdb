"""JPEG decoding with libjpeg-turbo, through simplejpeg, and detection of lost data.

JPEG has no checksum, and a gap in the entropy-coded data shifts every block after it, which would
silently move the eyes. libjpeg only warns about such damage, so it runs in strict mode, where its
first warning is an error. Three cases need more than that:

- Harmless header defects and a missing EOI marker also cause warnings. `_rebuild_stream` repairs
  them.
- Webcams write padding before markers. `_decode_padded` accepts it if no data is missing.
- Data that was overwritten with zeros may cause no warning. `_has_zeroed_gap` detects it.

Marker names and table numbers are those of ITU-T T.81.
"""

import itertools
import math
import re
import struct
from collections.abc import Iterator

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from eyepoint.decoding.base import Decoder, Strips, create_unsupported_error
from eyepoint.decoding.tiff_tags import read_orientation
from eyepoint.runtime.cancellation import raise_if_cancelled

# Marker codes (Table B.1). In a file, each follows a 0xFF byte.
_DHT = 0xC4  # Huffman tables.
_DAC = 0xCC  # Arithmetic coding conditioning tables.
_RST0 = 0xD0  # The first of the restart markers, which repeat in the order RST0 to RST7.
_SOS = 0xDA  # Start of scan.
_APP0 = 0xE0  # JFIF.
_APP1 = 0xE1  # EXIF.
_APP2 = 0xE2  # ICC profile.
_APP14 = 0xEE  # Adobe color transform.
_RESTART_CYCLE_LENGTH = 8

# Start-of-frame (SOF) marker codes, which identify the coding process.
_SOF_MARKERS = set(range(0xC0, 0xD0)) - {_DHT, _DAC}
_SEQUENTIAL_HUFFMAN_SOFS = (0xC0, 0xC1)
_SEQUENTIAL_ARITHMETIC_SOFS = (0xC9,)
_PROGRESSIVE_SOFS = (0xC2, 0xCA)
_SUPPORTED_SOFS = _SEQUENTIAL_HUFFMAN_SOFS + _SEQUENTIAL_ARITHMETIC_SOFS + _PROGRESSIVE_SOFS

_SOI_BYTES = b"\xff\xd8"  # Start of image.
_EOI_BYTES = b"\xff\xd9"  # End of image.
_SOS_BYTES = b"\xff\xda"
# A marker other than RSTn and SOI, then a 16-bit length that includes its own two bytes.
_SEGMENT_HEADER_PATTERN = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]..", re.DOTALL)
_RESTART_PATTERN = re.compile(rb"\xff([\xd0-\xd7])")

_EXIF_IDENTIFIER = b"Exif\0"
_ICC_IDENTIFIER = b"ICC_PROFILE\0"
_JFIF_IDENTIFIER = b"JFIF\0"
# Version 1.01, no density unit, a 1:1 pixel aspect ratio and no thumbnail.
_MINIMAL_JFIF_PAYLOAD = _JFIF_IDENTIFIER + b"\1\1\0\0\1\0\1\0\0"
# The last three bytes of a sequential scan's header: Ss = 0, Se = 63, and Ah = Al = 0.
_SEQUENTIAL_SCAN_PARAMETERS = b"\0\x3f\0"
# A Huffman table starts with its class and ID, and the number of codes of each of the 16 lengths.
_HUFFMAN_TABLE_HEADER_BYTES = 17
_END_OF_BLOCK_SYMBOL = 0

# These match libjpeg's warnings. No header repair can fix one about the entropy-coded data.
_EXTRANEOUS_BYTES_WARNING = re.compile(r"(\d+) extraneous bytes before marker 0xd")
_SCAN_DATA_WARNING = re.compile(r"before marker 0xd[0-79]|premature end")

# More unused bytes than this are not padding, but image data that a gap has displaced.
_MAX_PADDING_BYTES_PER_MARKER = 16
# This bounds the work of verifying a padded file. A webcam's frame has far fewer restart markers.
_MAX_PADDED_RESTART_COUNT = 50_000
# Encoders write about ten scans. Each is a pass over the whole image that cannot be cancelled.
_MAX_SCAN_COUNT = 100
# The shortest run of zeros that counts as lost data.
_ZERO_RUN = bytes(64)
# The bits 00 1010, repeated. With the standard luminance tables (K.3 and K.5), that is a DC
# difference of 0 and an end-of-block code. With any other tables, it is still data and no marker.
_FILLER_BLOCKS = b"\x28\xa2\x8a" * 16
# Baseline JPEGs decode directly to gray, with no buffer of color pixels or coefficients.
_BASELINE_MEMORY_DIVISOR = 4


class JpegDecoder(Decoder):
    downscale_factors = (1, 2, 4, 8)
    has_native_gray = True

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._sof_marker: int | None = None
        exif = b""
        for marker, start, end in _iter_header_segments(data):
            if marker in _SOF_MARKERS:
                self._parse_frame_header(marker, data[start:end])
            elif marker == _APP1 and not exif and data.startswith(_EXIF_IDENTIFIER, start):
                exif = data[start:end]
        if self._sof_marker is None:
            raise ValueError("The header has no SOF segment.")
        self._scan_start: int = end
        """The offset of the entropy-coded data, which follows the first SOS segment."""
        self.orientation = read_orientation(exif) if exif else 1
        if self._sof_marker in _PROGRESSIVE_SOFS:
            scan_count = data.count(_SOS_BYTES, 0, self._find_scan_end())
            if scan_count > _MAX_SCAN_COUNT:
                raise create_unsupported_error(f"a JPEG of over {_MAX_SCAN_COUNT} scans")

    @property
    def memory_cost_pixels(self) -> int:
        is_baseline = self._sof_marker in _SEQUENTIAL_HUFFMAN_SOFS and self._component_count < 4
        return self.width * self.height // (_BASELINE_MEMORY_DIVISOR if is_baseline else 1)

    @property
    def icc_profile(self) -> bytes | None:
        # A profile is split across APP2 segments. Each holds the identifier, a one-byte sequence
        # number, a one-byte segment count and the data, so sorting puts them in order.
        payloads = sorted(
            payload for payload in self._iter_payloads(_APP2) if payload.startswith(_ICC_IDENTIFIER)
        )
        return b"".join(payload[len(_ICC_IDENTIFIER) + 2 :] for payload in payloads)

    def iter_strips(self, *, color: bool, downscale_factor: int) -> Strips:
        if self._has_zeroed_gap():
            raise ValueError("Part of the entropy-coded data was overwritten with zeros.")
        try:
            yield self._decode_unpadded(color, downscale_factor)
        except ValueError as error:
            if "subsampling" in str(error):
                raise create_unsupported_error("a JPEG with unusual chroma subsampling") from None
            if not _EXTRANEOUS_BYTES_WARNING.search(str(error)):
                raise
            yield self._decode_padded(color, downscale_factor)

    def _iter_payloads(self, target_marker: int) -> Iterator[bytes]:
        """Yield the payload of each header segment whose marker is `target_marker`."""
        for marker, start, end in _iter_header_segments(self.data):
            if marker == target_marker:
                yield self.data[start:end]

    def _parse_frame_header(self, marker: int, payload: bytes) -> None:
        if self._sof_marker is not None:
            raise ValueError("The header has more than one SOF segment.")
        self._sof_marker = marker
        fields = struct.unpack_from(">BHHB", payload)
        precision_bits, self.height, self.width, self._component_count = fields
        if marker not in _SUPPORTED_SOFS:
            raise create_unsupported_error("a lossless or hierarchical JPEG")
        if precision_bits == 12:
            raise create_unsupported_error("a 12-bit JPEG")

    def _find_scan_end(self) -> int:
        """Return the offset of the EOI marker, or the file size if there is none.

        A motion photo's video, or another image, may follow the marker.
        """
        offset = self.data.find(_EOI_BYTES, self._scan_start)
        return offset if offset >= 0 else len(self.data)

    def _has_zeroed_gap(self) -> bool:
        """Return True if a sequential Huffman scan has a run of zeros in place of its data.

        Zeros can decode to exactly as many blocks as they replaced, and then libjpeg does not warn.
        """
        if self._sof_marker not in _SEQUENTIAL_HUFFMAN_SOFS:
            return False
        run_start = _find_zero_run(self.data, self._scan_start)
        if run_start < 0:
            return False
        zero_code_symbols = {
            symbol
            for payload in self._iter_payloads(_DHT)
            for symbol in _iter_ac_zero_code_symbols(payload)
        }
        if zero_code_symbols == {_END_OF_BLOCK_SYMBOL}:
            return False  # With these optimized tables, zeros are the encoding of a flat region.
        # Zeros that continue to the end of the scan are padding.
        return bool(self.data[run_start : self._find_scan_end()].strip(b"\0"))

    def _decode_unpadded(self, color: bool, downscale_factor: int) -> NDArray[np.uint8]:
        """Decode strictly. The original bytes are tried first, since rebuilding copies the file."""
        if self.data.endswith(_EOI_BYTES):
            try:
                return self._decode_stream(self.data, color, downscale_factor, strict=True)
            except ValueError as error:
                if _SCAN_DATA_WARNING.search(str(error)):
                    raise
        stream = self._rebuild_stream(memoryview(self.data)[self._scan_start :])
        return self._decode_stream(stream, color, downscale_factor, strict=True)

    def _decode_padded(self, color: bool, downscale_factor: int) -> NDArray[np.uint8]:
        """Decode a file with unused bytes before a marker. Raise if any data is missing."""
        scan_data = self.data[self._scan_start : self._find_scan_end()]
        # Remove trailing zeros except for four, because the real data may also end in zeros.
        scan_data = scan_data[: len(scan_data.rstrip(b"\0")) + 4]
        matches = itertools.islice(_RESTART_PATTERN.finditer(scan_data), _MAX_PADDED_RESTART_COUNT)
        restart_markers = [match[1][0] for match in matches]
        stream = self._rebuild_stream(scan_data)
        try:
            return self._decode_stream(stream, color, downscale_factor, strict=True)
        except ValueError as error:
            if not _is_padding_warning(str(error), len(restart_markers)):
                raise
        pixels = self._decode_stream(stream, color, downscale_factor, strict=False)
        if restart_markers:
            # libjpeg reports only its first warning, so padding before a restart marker hides any
            # later gap, and these two checks must find it.
            if not _is_restart_sequence_valid(restart_markers):
                raise ValueError("The restart markers are out of sequence.")
            # A complete restart interval reads no byte after its own data, whereas a truncated one
            # does. Filler therefore changes the pixels only if data is missing.
            filled_stream = self._rebuild_stream(_insert_filler(scan_data))
            filled = self._decode_stream(filled_stream, color, downscale_factor, strict=False)
            if (pixels != filled).any():
                raise ValueError("Data is missing between two restart markers.")
        return pixels

    def _rebuild_stream(self, scan_data: bytes | memoryview) -> bytes:
        """Return a JPEG of `scan_data` for which libjpeg can warn only about that data.

        The result has no metadata and no bytes between header segments. It ends with EOI, because
        a file that lacks only that marker has all of its pixels.
        """
        header = bytearray(_SOI_BYTES)
        for marker, start, end in _iter_header_segments(self.data):
            payload = self.data[start:end]
            if marker == _SOS and self._sof_marker not in _PROGRESSIVE_SOFS:
                # Sequential decoding does not use these fields, and some phones write wrong values.
                payload = payload[:-3] + _SEQUENTIAL_SCAN_PARAMETERS
            elif marker == _APP0 and payload.startswith(_JFIF_IDENTIFIER):
                payload = _MINIMAL_JFIF_PAYLOAD
            elif marker >= _APP0 and marker != _APP14:
                continue  # libjpeg needs only JFIF and Adobe metadata, to infer the color space.
            header += struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload
        return b"".join((header, scan_data, _EOI_BYTES))

    def _decode_stream(
        self, stream: bytes, color: bool, downscale_factor: int, *, strict: bool
    ) -> NDArray[np.uint8]:
        """Run libjpeg. If `strict` is True, a warning raises `ValueError` with libjpeg's text."""
        pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(
            stream,
            "RGB" if color else "GRAY",
            min_width=math.ceil(self.width / downscale_factor),
            min_height=math.ceil(self.height / downscale_factor),
            min_factor=downscale_factor,
            strict=strict,
        )
        return pixels


def _iter_header_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield (marker, payload start, payload end) for each segment through the first SOS.

    Bytes between segments are skipped, as libjpeg skips them.
    """
    marker = None
    end = len(_SOI_BYTES)
    while marker != _SOS:
        raise_if_cancelled()
        if not (match := _SEGMENT_HEADER_PATTERN.search(data, end)):
            raise ValueError("The file has no SOS segment.")
        start = match.end()
        marker, length_high_byte, length_low_byte = data[start - 3 : start]
        end = start + max(256 * length_high_byte + length_low_byte - 2, 0)
        yield marker, start, end


def _find_zero_run(data: bytes, start: int) -> int:
    """Return `data.find(_ZERO_RUN, start)`, quickly in the usual case that it is -1.

    Any 64 consecutive bytes contain seven aligned 8-byte words, so if every seventh word is
    nonzero, there is no run.
    """
    word_size = 8
    stride = len(_ZERO_RUN) // word_size - 1
    words = np.frombuffer(data, np.uint64, len(data) // word_size)[start // word_size :: stride]
    return data.find(_ZERO_RUN, start) if np.count_nonzero(words) < len(words) else -1


def _iter_ac_zero_code_symbols(dht_payload: bytes) -> Iterator[int]:
    """Yield the symbol whose code is all zero bits, for each AC table in a DHT segment.

    Codes are assigned in ascending order (Annex C), so that is each table's first symbol.
    """
    table_start = 0
    while table_start < len(dht_payload):
        is_ac_table = dht_payload[table_start] >> 4  # The table class is 0 for DC and 1 for AC.
        symbols_start = table_start + _HUFFMAN_TABLE_HEADER_BYTES
        if is_ac_table:
            yield dht_payload[symbols_start]
        symbol_count = sum(dht_payload[table_start + 1 : symbols_start])
        table_start = symbols_start + symbol_count


def _is_padding_warning(message: str, restart_count: int) -> bool:
    """Return True if libjpeg's `message` reports few enough extraneous bytes to be padding."""
    match = _EXTRANEOUS_BYTES_WARNING.search(message)
    if not match or restart_count == _MAX_PADDED_RESTART_COUNT:
        return False
    # libjpeg may report the sum of the padding before many restart markers and EOI.
    return int(match[1]) <= _MAX_PADDING_BYTES_PER_MARKER * (restart_count + 1)


def _is_restart_sequence_valid(restart_markers: list[int]) -> bool:
    return all(
        marker == _RST0 + index % _RESTART_CYCLE_LENGTH
        for index, marker in enumerate(restart_markers)
    )


def _insert_filler(scan_data: bytes) -> bytes:
    """Return `scan_data` with `_FILLER_BLOCKS` at the end of every restart interval.

    One more cycle of restart markers is appended, so that the last interval, and any intervals
    that are missing after it, get filler too.
    """
    extra_markers = b"".join(bytes((0xFF, _RST0 + index)) for index in range(_RESTART_CYCLE_LENGTH))
    return _RESTART_PATTERN.sub(_FILLER_BLOCKS + rb"\g<0>", scan_data + extra_markers)
