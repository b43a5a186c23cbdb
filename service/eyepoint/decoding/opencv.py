"""WebP and Netpbm (PBM, PGM and PPM) decoding with OpenCV.

OpenCV cannot read only a header, so libvips parses the WebP header, and a regex the Netpbm header.
"""

import re

import cv2
import numpy as np
import pyvips

from eyepoint.decoding.base import Decoder, Strips
from eyepoint.decoding.tiff_tags import read_orientation
from eyepoint.decoding.vips import get_icc_profile
from eyepoint.runtime.vips import clear_vips_cache_on_exit

# Whitespace and comments separate the header fields. Possessive quantifiers prevent backtracking.
_NETPBM_SEPARATOR = rb"(?:\s|#[^\r\n]*+)++"
# The groups are the magic number's digit, the width, the height and the maximum value.
_NETPBM_HEADER = re.compile(rb"P(\d)%s(\d+)%s(\d+)(?:%s(\d+))?" % ((_NETPBM_SEPARATOR,) * 3))
# P1 and P4 are one-bit images, whose header has no maximum value.
_PBM_MAGIC_DIGITS = (b"1", b"4")


class _OpenCvDecoder(Decoder):
    channel_order = "bgr"

    def iter_strips(self, *, color: bool, downscale_factor: int) -> Strips:
        pixels = cv2.imdecode(np.frombuffer(self.data, np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is None:
            raise ValueError("cv2.imdecode returned None.")
        yield pixels


class WebPDecoder(_OpenCvDecoder):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        with clear_vips_cache_on_exit():
            header = pyvips.Image.webpload_buffer(data)
        self.width, self.height = header.width, header.height
        if "exif-data" in header.get_fields():
            self.orientation = read_orientation(header.get("exif-data"))
        self._icc_profile = get_icc_profile(header)


class NetpbmDecoder(_OpenCvDecoder):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        if not (header := _NETPBM_HEADER.match(data)):
            raise ValueError("The Netpbm header is malformed.")
        magic_digit, width, height, max_value = header.groups()
        self.width, self.height = int(width), int(height)
        self._has_low_bit_depth = magic_digit not in _PBM_MAGIC_DIGITS and int(max_value) < 255

    def iter_strips(self, *, color: bool, downscale_factor: int) -> Strips:
        for strip in super().iter_strips(color=color, downscale_factor=downscale_factor):
            # OpenCV does not rescale values of fewer than 8 bits, so the image would be dark.
            # `convert_to_uint8` scales uint16 values by their actual range.
            yield strip.astype(np.uint16) if self._has_low_bit_depth else strip
