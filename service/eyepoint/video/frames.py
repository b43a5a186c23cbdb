"""A decoded video frame, and its conversion to the image that a player displays."""

import struct
from typing import NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange
from PIL import Image

from eyepoint.imaging.geometry import AffineTransform, is_transposed
from eyepoint.imaging.lazy_pyramid import LazyPyramid
from eyepoint.imaging.pixels import apply_orientation
from eyepoint.imaging.pyramid import GrayImage, Pyramid

# The pixel formats whose first plane is 8-bit luma.
_8_BIT_LUMA_FORMATS = {"yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p", "nv12"}
_LIMITED_RANGE_BLACK = 16
_LIMITED_RANGE_WHITE = 235
# The EXIF orientation for each normalized (a, b, c, d) of an FFmpeg display matrix.
_ORIENTATIONS_BY_MATRIX = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class VideoFrame(NamedTuple):
    av_frame: av.VideoFrame
    time: float
    """The presentation time, in seconds."""
    pixel_aspect_ratio: float = 1.0
    """The width of a stored pixel divided by its height."""

    def to_pyramid(self) -> Pyramid:
        """Return the frame in grayscale. An 8-bit luma plane is used without a copy."""
        av_frame = self.av_frame
        upright_size, transform = self._compute_display_geometry()
        upright_to_stored = None if transform == AffineTransform.from_scale(1) else transform
        if av_frame.format.name not in _8_BIT_LUMA_FORMATS:
            gray = np.asarray(av_frame.to_ndarray(format="gray"), np.uint8)
            return Pyramid(gray, upright_size, upright_to_stored)
        plane = av_frame.planes[0]
        padded_luma = np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)
        luma = padded_luma[:, : av_frame.width]
        if av_frame.color_range == ColorRange.JPEG:  # This is FFmpeg's name for the full range.
            return Pyramid(luma, upright_size, upright_to_stored)
        return LazyPyramid(luma, _expand_to_full_range, upright_size, upright_to_stored)

    def to_rgb_image(self) -> Image.Image:
        """Return the frame as an upright RGB image with square pixels."""
        rgb = self.av_frame.to_ndarray(format="rgb24")
        return apply_orientation(rgb, *self._compute_display_geometry())

    def _compute_display_geometry(self) -> tuple[tuple[int, int], AffineTransform]:
        """Return the displayed (width, height), and the transform from there to stored pixels."""
        width = round(self.av_frame.width * self.pixel_aspect_ratio)
        height = self.av_frame.height
        orientation = self._read_orientation()
        square_pixels_to_stored = AffineTransform(0j, complex(self.av_frame.width / width), 1j)
        upright_to_stored = AffineTransform.from_exif_orientation(
            orientation, width, height
        ).compose_transform(square_pixels_to_stored)
        upright_size = (height, width) if is_transposed(orientation) else (width, height)
        return upright_size, upright_to_stored

    def _read_orientation(self) -> int:
        """Return the EXIF orientation that matches the frame's display matrix, or else 1."""
        if (matrix := self.av_frame.side_data.get("DISPLAYMATRIX")) is None:
            return 1
        # The matrix is 3x3 int32 in row-major order, and its top-left 2x2 block is (a, b, c, d).
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        ab_scale = max(abs(a), abs(b)) or 1
        cd_scale = max(abs(c), abs(d)) or 1
        signs = round(a / ab_scale), round(b / ab_scale), round(c / cd_scale), round(d / cd_scale)
        return _ORIENTATIONS_BY_MATRIX.get(signs, 1)


def _expand_to_full_range(luma: GrayImage) -> GrayImage:
    """Map limited-range `luma` linearly to [0, 255]."""
    gain = 255 / (_LIMITED_RANGE_WHITE - _LIMITED_RANGE_BLACK)
    return np.asarray(cv2.addWeighted(luma, gain, luma, 0, -_LIMITED_RANGE_BLACK * gain), np.uint8)
