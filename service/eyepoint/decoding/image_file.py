"""An encoded image whose header is parsed first, so that size limits apply before decoding."""

import functools
import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eyepoint.decoding.formats import detect_format
from eyepoint.errors import DamagedImageError, NoImageError, ProblemError
from eyepoint.imaging.geometry import AffineTransform, is_transposed
from eyepoint.imaging.pixels import apply_orientation, convert_to_uint8
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.runtime.fork_guard import FORK_GUARD

# To bound memory use, a larger image is neither cached in color nor previewed in color.
_MAX_COLOR_PIXELS = 52_000_000
_MIN_DOWNSCALED_SIDE_PIXELS = 8


class ImageFile:
    """An encoded image. The constructor parses the header, and each `decode_*` call decodes it.

    `width` and `height` are those of the upright image. `orientation` is the EXIF orientation.
    """

    def __init__(self, data: bytes) -> None:
        if not data:
            raise NoImageError("The image is empty.")
        image_format = detect_format(data)
        self._decoder_context = _DecoderContext(image_format.name)
        with self._decoder_context:
            decoder = image_format.create_decoder(data)
            if min(decoder.width, decoder.height) < 1:
                raise ValueError("The width or height in the header is zero.")
        self._decoder = decoder
        self.orientation = decoder.orientation
        self.memory_cost_pixels = decoder.memory_cost_pixels
        """The memory that decoding needs, as an equivalent number of pixels."""
        self._stored_orientation = 1 if decoder.applies_orientation else decoder.orientation
        """The orientation that must still be applied to the decoder's output."""
        self.width, self.height = self._get_upright_size(decoder.width, decoder.height)
        self._cached_strips: list[NDArray[Any]] = []

    @property
    def upright_to_stored(self) -> AffineTransform:
        """The transform from upright coordinates to those of the `decode_color` pixels."""
        return AffineTransform.from_exif_orientation(
            self._stored_orientation, self._decoder.width, self._decoder.height
        )

    @functools.cached_property
    def icc_profile(self) -> bytes | None:
        """The ICC profile of the `decode_color` pixels."""
        with self._decoder_context:
            return self._decoder.icc_profile

    def cache_color_pixels(self) -> None:
        """Decode now and keep the pixels, so that `decode_gray` and `decode_color` share them.

        This does nothing if the decoder produces gray directly, or if the image is too large.
        """
        if not self._decoder.has_native_gray and self.width * self.height <= _MAX_COLOR_PIXELS:
            with self._decoder_context:
                strips = self._decoder.iter_strips(color=True, downscale_factor=1)
                self._cached_strips = list(strips)

    def decode_gray(self, max_downscale_factor: float = 1) -> Pyramid:
        """Decode to grayscale. A JPEG is downscaled by at most `max_downscale_factor`."""
        size_limit = min(self.width, self.height) / _MIN_DOWNSCALED_SIDE_PIXELS
        downscale_factor = self._choose_downscale_factor(min(max_downscale_factor, size_limit))
        gray = self._decode_pixels(color=False, downscale_factor=downscale_factor)
        upright_to_stored = _build_upright_to_stored(
            self._stored_orientation, self._decoder.width, self._decoder.height, downscale_factor
        )
        return Pyramid(gray, (self.width, self.height), upright_to_stored)

    def decode_color(self) -> NDArray[np.uint8]:
        """Decode to full-size RGB pixels with the shape (stored height, stored width, 3)."""
        return self._decode_pixels(color=True, downscale_factor=1)

    def decode_upright(self) -> Image.Image:
        """Decode to an upright, full-size RGB image."""
        return apply_orientation(
            self.decode_color(), (self.width, self.height), self.upright_to_stored
        )

    def decode_preview(self, max_side: int) -> Image.Image:
        """Decode to an upright image whose width and height are at most `max_side` pixels.

        The result is RGB, or gray if decoding in color would exceed `_MAX_COLOR_PIXELS`.
        """
        total_factor = max(self.width / max_side, self.height / max_side, 1)
        downscale_factor = self._choose_downscale_factor(total_factor)
        is_oversized = self.width * self.height / downscale_factor**2 > _MAX_COLOR_PIXELS
        pixels = self._decode_pixels(color=not is_oversized, downscale_factor=downscale_factor)
        width = max(round(self._decoder.width / total_factor), 1)
        height = max(round(self._decoder.height / total_factor), 1)
        resized = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
        return apply_orientation(
            np.asarray(resized, np.uint8),
            self._get_upright_size(width, height),
            AffineTransform.from_exif_orientation(self._stored_orientation, width, height),
        )

    def _get_upright_size(self, stored_width: int, stored_height: int) -> tuple[int, int]:
        if is_transposed(self._stored_orientation):
            return stored_height, stored_width
        return stored_width, stored_height

    def _choose_downscale_factor(self, max_factor: float) -> int:
        """Return the decoder's largest factor that is at most `max_factor`, or else 1."""
        max_factor = max(max_factor, 1)
        return max(factor for factor in self._decoder.downscale_factors if factor <= max_factor)

    def _decode_pixels(self, *, color: bool, downscale_factor: int) -> NDArray[np.uint8]:
        decoder = self._decoder
        with self._decoder_context:
            strips = self._cached_strips or decoder.iter_strips(
                color=color, downscale_factor=downscale_factor
            )
            pixels = convert_to_uint8(strips, decoder.channel_order, color=color)
            expected_height = math.ceil(decoder.height / downscale_factor)
            expected_width = math.ceil(decoder.width / downscale_factor)
            if pixels.shape[:2] != (expected_height, expected_width):
                raise ValueError("The decoded size differs from the size in the header.")
        return pixels


@functools.lru_cache(maxsize=64)
def _build_upright_to_stored(
    orientation: int, stored_width: int, stored_height: int, downscale_factor: int
) -> AffineTransform | None:
    """Return the transform from upright to downscaled stored pixels, or None for the identity."""
    if orientation == 1 and downscale_factor == 1:
        return None
    upright_to_full_size = AffineTransform.from_exif_orientation(
        orientation, stored_width, stored_height
    )
    return upright_to_full_size.compose_transform(AffineTransform.from_scale(1 / downscale_factor))


class _DecoderContext:
    """Holds `FORK_GUARD` around decoder calls, and translates errors to `DamagedImageError`."""

    def __init__(self, format_name: str) -> None:
        self._format_name = format_name

    def __enter__(self) -> None:
        FORK_GUARD.__enter__()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        FORK_GUARD.__exit__()
        # Decoders raise many exception types, and their messages may quote the file's contents.
        if isinstance(error, Exception) and not isinstance(error, MemoryError | ProblemError):
            message = f"The {self._format_name} image is damaged or cut off."
            raise DamagedImageError(message) from error
