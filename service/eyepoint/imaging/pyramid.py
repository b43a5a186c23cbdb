"""A grayscale image pyramid, for extracting patches at any rotation and scale without aliasing."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from eyepoint.imaging.geometry import AffineTransform, PatchSpec

GrayImage = NDArray[np.uint8]

# The sampling step is the number of source pixels per patch pixel. `warp_patch` chooses the level
# at which the step is in this range, where bilinear interpolation causes little blur or aliasing.
MIN_SAMPLING_STEP = 0.85
_MAX_SAMPLING_STEP = 1.7

_WARP_FLAGS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
_BORDER_MODE = cv2.BORDER_REPLICATE

# Samples per output pixel, along each axis.
_FAST_WARP_SUPERSAMPLING = 2
_THUMBNAIL_SUPERSAMPLING = 4


class Pyramid:
    """An image and its downscaled copies, each of which is computed on first use.

    Level 0 holds the stored pixels, and each further level has half the width and height.
    `width`, `height` and every `transform` argument refer to the upright, full-size image.
    """

    def __init__(
        self,
        gray: GrayImage,
        upright_size: tuple[int, int] | None = None,
        upright_to_stored: AffineTransform | None = None,
    ) -> None:
        """Wrap the (height, width) array `gray` without copying it.

        If `gray` is rotated, mirrored or downscaled, pass the (width, height) of the upright image
        and the transform from its coordinates to those of `gray`.
        """
        self.width: int = upright_size[0] if upright_size else gray.shape[1]
        self.height: int = upright_size[1] if upright_size else gray.shape[0]
        self._pixels = gray
        self._levels = {0: gray}
        self._max_level_index = min(gray.shape).bit_length() - 1
        self._upright_to_stored = upright_to_stored

    @property
    def stored_pixels(self) -> GrayImage:
        """The grayscale pixels as they were decoded, with no orientation applied."""
        return self._convert_to_gray(self._pixels)

    def warp_patch(
        self, transform: AffineTransform, width: int, height: int, out: GrayImage | None = None
    ) -> GrayImage:
        """Return the (height, width) patch at `transform`. Border pixels are replicated."""
        origin, x_basis, y_basis = self._map_to_stored(transform)
        # This is the first level at which the sampling step is less than the maximum.
        index = min(int(abs(x_basis) / _MAX_SAMPLING_STEP).bit_length(), self._max_level_index)
        level = self._levels[index] if index in self._levels else self._get_level(index)
        if index:
            scale = 0.5**index
            origin, x_basis, y_basis = origin * scale, x_basis * scale, y_basis * scale
        matrix = build_warp_matrix(origin, x_basis, y_basis)
        return cv2.warpAffine(level, matrix, (width, height), out, _WARP_FLAGS, _BORDER_MODE)  # type: ignore[return-value]

    def warp_patches(
        self, transforms: Sequence[AffineTransform], patch_spec: PatchSpec
    ) -> GrayImage:
        """Return one patch for each transform, with shape (len(transforms), 1, height, width)."""
        width, height = patch_spec.width, patch_spec.height
        batch = np.empty((len(transforms), 1, height, width), np.uint8)
        for index, transform in enumerate(transforms):
            self.warp_patch(transform, width, height, batch[index, 0])
        return batch

    def warp_patch_fast(self, transform: AffineTransform, width: int, height: int) -> GrayImage:
        """Approximate `warp_patch` by averaging a few samples of level 0 for each patch pixel.

        This computes no pyramid level and reads little memory, but a large step causes aliasing.
        """
        factor = _FAST_WARP_SUPERSAMPLING
        origin, x_basis, y_basis = self._map_to_stored(transform)
        matrix = build_warp_matrix(origin, x_basis / factor, y_basis / factor)
        sample_size = width * factor, height * factor
        samples = cv2.warpAffine(self._pixels, matrix, sample_size, None, _WARP_FLAGS, _BORDER_MODE)
        patch = cv2.resize(samples, (width, height), None, 0, 0, cv2.INTER_AREA)
        return self._convert_to_gray(patch)

    def create_thumbnail(self, width: int, height: int) -> GrayImage:
        """Resize the stored pixels to (height, width), averaging a few samples for each pixel."""
        sample_size = width * _THUMBNAIL_SUPERSAMPLING, height * _THUMBNAIL_SUPERSAMPLING
        samples = cv2.resize(self._pixels, sample_size, None, 0, 0, cv2.INTER_NEAREST)
        resized = cv2.resize(samples, (width, height), None, 0, 0, cv2.INTER_AREA)
        return self._convert_to_gray(resized)

    def get_upright_pixels(self) -> GrayImage:
        """Return the whole image upright and at full size, with shape (height, width)."""
        if self._upright_to_stored is None:
            return self.stored_pixels
        return self.warp_patch(AffineTransform.from_scale(1), self.width, self.height)

    def get_levels(self, level_count: int) -> list[GrayImage]:
        """Return the upright image at scales 1, 1/2, 1/4 and so on, each at least 2x2 pixels."""
        if self._upright_to_stored is not None:
            return Pyramid(self.get_upright_pixels()).get_levels(level_count)
        indices = (min(index, self._max_level_index) for index in range(level_count))
        return [
            level if min(level.shape) > 1 else np.pad(level, (0, 1), "edge")
            for level in map(self._get_level, indices)
        ]

    def _map_to_stored(self, transform: AffineTransform) -> AffineTransform:
        """Convert a patch-to-upright `transform` to a patch-to-stored transform."""
        if self._upright_to_stored is None:
            return transform
        return transform.compose_transform(self._upright_to_stored)

    def _convert_to_gray(self, pixels: NDArray[Any]) -> GrayImage:
        """Return `pixels` unchanged. `LazyPyramid` overrides this."""
        return pixels

    def _get_level(self, index: int) -> GrayImage:
        # Two threads may both compute a level. Their results are equal, so no lock is needed.
        if index not in self._levels:
            previous_level = self._get_level(index - 1)
            height = previous_level.shape[0] // 2
            width = previous_level.shape[1] // 2
            # Dropping an odd last row or column keeps the scale at exactly one half.
            cropped = previous_level[: 2 * height, : 2 * width]
            self._levels[index] = cv2.resize(cropped, (width, height), None, 0, 0, cv2.INTER_AREA)  # type: ignore[assignment]
        return self._levels[index]


def build_warp_matrix(origin: complex, x_basis: complex, y_basis: complex) -> NDArray[np.float64]:
    """Return the (2, 3) matrix of an `AffineTransform`, for `cv2.WARP_INVERSE_MAP`.

    OpenCV puts pixel centers on integers, so the matrix adds half a pixel to the patch
    coordinates and subtracts half a pixel from the image coordinates.
    """
    origin += (x_basis + y_basis - (1 + 1j)) * 0.5
    coefficients = x_basis.real, y_basis.real, origin.real, x_basis.imag, y_basis.imag, origin.imag
    return np.array(coefficients).reshape(2, 3)
