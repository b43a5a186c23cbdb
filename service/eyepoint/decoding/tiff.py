"""TIFF decoding with libvips."""

from enum import IntEnum
from typing import Any

import cv2
import numpy as np
import pyvips
from numpy.typing import NDArray

from eyepoint.decoding.base import Strips, create_unsupported_error
from eyepoint.decoding.tiff_tags import Tag, read_orientation, read_tags, replace_tag
from eyepoint.decoding.vips import LOADER_OPTIONS, VipsDecoder


class _Compression(IntEnum):
    """The supported values of the Compression tag."""

    NONE = 1
    CCITT_RLE = 2
    CCITT_GROUP_3 = 3
    CCITT_GROUP_4 = 4
    LZW = 5
    JPEG = 7
    ADOBE_DEFLATE = 8
    PACKBITS = 32773
    DEFLATE = 32946
    WEBP = 50001


class _Photometric(IntEnum):
    """The supported values of the PhotometricInterpretation tag."""

    WHITE_IS_ZERO = 0
    BLACK_IS_ZERO = 1
    RGB = 2
    PALETTE = 3
    CMYK = 5
    YCBCR = 6
    LAB = 8


_SUPPORTED_BIT_DEPTHS = (1, 2, 4, 8, 16, 32)
_UNSUPPORTED_COMPRESSION_NAMES = {
    6: "old-style JPEG",
    33003: "JPEG 2000",
    33005: "JPEG 2000",
    34712: "JPEG 2000",
    34887: "LERC",
    34925: "LZMA",
    50000: "Zstandard",
    50002: "JPEG XL",
}
# With these compressions, libtiff reports lost data as a warning and not as an error.
_WARNING_ONLY_COMPRESSIONS = (_Compression.JPEG, _Compression.PACKBITS)
_STRICT_LOADER_OPTIONS = LOADER_OPTIONS | {"fail_on": "warning"}

_SUBFILE_REDUCED_RESOLUTION_FLAG = 1
_EXTRA_SAMPLE_UNSPECIFIED = 0  # The other values, 1 and 2, are both kinds of alpha.
_PLANAR_CONFIGURATION_SEPARATE = 2
_COMPLEX_SAMPLE_FORMATS = (5, 6)


class TiffDecoder(VipsDecoder):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        tags = read_tags(data)
        if description := _describe_unsupported_variant(tags):
            raise create_unsupported_error(description)
        self._photometric = tags.get(Tag.PHOTOMETRIC_INTERPRETATION)
        self._may_have_alpha = tags.get(Tag.EXTRA_SAMPLES) != _EXTRA_SAMPLE_UNSPECIFIED
        self.orientation = read_orientation(data)
        if self._photometric == _Photometric.LAB:
            # libvips 8.18 fails on 8-bit Lab, so the file is relabeled as gray with extra samples.
            # The first sample is the lightness, which serves as the gray value.
            self.data = replace_tag(
                data, Tag.PHOTOMETRIC_INTERPRETATION, _Photometric.BLACK_IS_ZERO
            )
            self.has_native_gray = True
        self._needs_strict_loader = tags.get(Tag.COMPRESSION) in _WARNING_ONLY_COMPRESSIONS
        self._loader_options = LOADER_OPTIONS
        self._read_size()

    def iter_strips(self, *, color: bool, downscale_factor: int) -> Strips:
        if self._needs_strict_loader and self._can_load_strictly():
            self._loader_options = _STRICT_LOADER_OPTIONS
        strips = super().iter_strips(color=color, downscale_factor=downscale_factor)
        if color and self._photometric == _Photometric.LAB:
            return map(_convert_lab_to_rgb, strips)
        return map(self._normalize_channels, strips)

    def _open_image(self) -> pyvips.Image:
        return pyvips.Image.tiffload_buffer(self.data, **self._loader_options, unlimited=True)

    def _can_load_strictly(self) -> bool:
        """Return True if the first pixel decodes without a warning.

        libtiff also warns about harmless defects in the tags, and then every strict read fails.
        """
        try:
            image = pyvips.Image.tiffload_buffer(self.data, **_STRICT_LOADER_OPTIONS)
            pyvips.Region.new(image).fetch(0, 0, 1, 1)
        except pyvips.Error:
            return False
        return True

    def _normalize_channels(self, strip: NDArray[Any]) -> NDArray[Any]:
        """Reduce a (rows, width, samples) `strip` to gray or RGB, followed by any alpha."""
        if self._photometric == _Photometric.LAB:
            return strip[..., 0]
        if self._photometric == _Photometric.CMYK:
            strip = _convert_cmyk_to_rgb(strip)
        is_gray = self._photometric in (_Photometric.WHITE_IS_ZERO, _Photometric.BLACK_IS_ZERO)
        channel_count = 1 if is_gray or strip.shape[2] < 3 else 3
        if self._may_have_alpha:
            channel_count += 1
        return strip[..., :channel_count]


def _convert_cmyk_to_rgb(strip: NDArray[Any]) -> NDArray[Any]:
    """Compute RGB = (1 - CMY) * (1 - K), keeping the dtype and any extra samples."""
    max_value = 1 if strip.dtype.kind == "f" else np.iinfo(strip.dtype).max
    rgb = (max_value - strip[..., :3]) * (1 - strip[..., 3:4] / np.float32(max_value))
    return np.dstack((rgb.astype(strip.dtype), strip[..., 4:]))


def _convert_lab_to_rgb(strip: NDArray[Any]) -> NDArray[Any]:
    """Convert CIELAB samples to 8-bit RGB, or return L* if they cannot be converted.

    In TIFF, L* from 0 to 100 fills the unsigned range. a* and b* are signed, and may be absent.
    """
    if strip.shape[2] < 3 or strip.dtype.kind != "u":
        return strip[..., 0]
    max_value = np.iinfo(strip.dtype).max
    lightness = strip[..., 0] * np.float32(100 / max_value)
    chroma = strip.view(f"i{strip.itemsize}")[..., 1:3] * np.float32(256 / (max_value + 1))
    lab = np.dstack((lightness, chroma)).astype(np.float32)
    return cv2.convertScaleAbs(cv2.cvtColor(lab, cv2.COLOR_Lab2RGB), alpha=255)


def _describe_unsupported_variant(tags: dict[Tag, int]) -> str | None:
    """Return a description of the file for an error message, or None if it is supported."""
    is_thumbnail = tags.get(Tag.NEW_SUBFILE_TYPE, 0) & _SUBFILE_REDUCED_RESOLUTION_FLAG
    # Many RAW formats are TIFFs that start with a thumbnail and keep the sensor data in a SubIFD.
    if Tag.DNG_VERSION in tags or (is_thumbnail and Tag.SUB_IFDS in tags):
        return "a camera RAW file"
    if is_thumbnail:
        return "a TIFF or camera RAW file whose first image is a thumbnail"
    bit_depth = tags.get(Tag.BITS_PER_SAMPLE, 1)
    if bit_depth not in _SUPPORTED_BIT_DEPTHS:
        return f"a {bit_depth}-bit TIFF"
    compression = tags.get(Tag.COMPRESSION, _Compression.NONE)
    if compression not in _Compression:
        name = _UNSUPPORTED_COMPRESSION_NAMES.get(compression, f"type {compression}")
        return f"a TIFF with {name} compression"
    photometric = tags.get(Tag.PHOTOMETRIC_INTERPRETATION, _Photometric.BLACK_IS_ZERO)
    if photometric not in _Photometric:
        return f"a TIFF or camera RAW file with color space {photometric}"
    is_planar = tags.get(Tag.PLANAR_CONFIGURATION) == _PLANAR_CONFIGURATION_SEPARATE
    if is_planar and tags.get(Tag.SAMPLES_PER_PIXEL, 1) > 1 and Tag.TILE_WIDTH in tags:
        return "a TIFF with both tiles and separate color planes"
    if tags.get(Tag.SAMPLE_FORMAT) in _COMPLEX_SAMPLE_FORMATS:
        return "a TIFF of complex numbers"
    return None
