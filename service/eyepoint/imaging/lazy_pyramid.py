"""A pyramid that converts only the sampled regions to grayscale.

Tracking samples only a small part of most video frames, so converting all of one is wasted work.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eyepoint.imaging.geometry import AffineTransform, PatchSpec
from eyepoint.imaging.pyramid import GrayImage, Pyramid

# Regions start at multiples of this, so that their levels 0 to 4 match those of the whole image.
_ALIGNMENT_PIXELS = 16
_INTERPOLATION_MARGIN_PATCH_PIXELS = 2
_MAX_REGION_COUNT = 8
_INFINITE_CORNER = complex(math.inf, math.inf)


class _Region(NamedTuple):
    """A converted rectangle, in stored coordinates.

    A bound on the border of the image is infinite, because border pixels are replicated.
    """

    left: float
    top: float
    right: float
    bottom: float
    origin: complex
    pyramid: Pyramid

    def to_local(self, transform: AffineTransform) -> AffineTransform:
        """Convert a patch-to-stored `transform` to one into this region's `pyramid`."""
        return AffineTransform(transform.origin - self.origin, transform.x_basis, transform.y_basis)


class LazyPyramid(Pyramid):
    """A `Pyramid` that returns the same patches, but converts its pixels on demand."""

    def __init__(
        self,
        pixels: NDArray[np.uint8],
        converter: Callable[[NDArray[np.uint8]], GrayImage],
        upright_size: tuple[int, int] | None = None,
        upright_to_stored: AffineTransform | None = None,
    ) -> None:
        """`converter` must convert each pixel to gray independently of all other pixels."""
        self._stored_height, self._stored_width = pixels.shape[:2]
        self.width, self.height = upright_size or (self._stored_width, self._stored_height)
        self._pixels = pixels
        self._converter = converter
        self._upright_to_stored = upright_to_stored
        self._regions: list[_Region] = []

    def _convert_to_gray(self, pixels: NDArray[Any]) -> GrayImage:
        return self._converter(pixels)

    def warp_patches(
        self, transforms: Sequence[AffineTransform], patch_spec: PatchSpec
    ) -> GrayImage:
        # Two patches are usually the eyes of one face, and one region for both is faster than two.
        if len(transforms) != 2:
            return super().warp_patches(transforms, patch_spec)
        stored_transforms = [self._map_to_stored(transform) for transform in transforms]
        region = self._get_patch_region(stored_transforms, patch_spec.width, patch_spec.height)
        local_transforms = [region.to_local(transform) for transform in stored_transforms]
        return region.pyramid.warp_patches(local_transforms, patch_spec)

    def warp_patch(
        self, transform: AffineTransform, width: int, height: int, out: GrayImage | None = None
    ) -> GrayImage:
        transform = self._map_to_stored(transform)
        region = self._get_patch_region([transform], width, height)
        return region.pyramid.warp_patch(region.to_local(transform), width, height, out)

    def _get_patch_region(
        self, transforms: list[AffineTransform], width: int, height: int
    ) -> _Region:
        """Return a region that contains the patch at each of the patch-to-stored `transforms`."""
        x_bounds, y_bounds = [], []
        max_step = 0.0
        for origin, x_basis, y_basis in transforms:
            half_width = x_basis * (width / 2 + _INTERPOLATION_MARGIN_PATCH_PIXELS)
            half_height = y_basis * (height / 2 + _INTERPOLATION_MARGIN_PATCH_PIXELS)
            x_radius = abs(half_width.real) + abs(half_height.real)
            y_radius = abs(half_width.imag) + abs(half_height.imag)
            center = origin + (x_basis * width + y_basis * height) / 2
            x_bounds += [center.real - x_radius, center.real + x_radius]
            y_bounds += [center.imag - y_radius, center.imag + y_radius]
            max_step = max(max_step, abs(x_basis))
        top_left = complex(min(x_bounds), min(y_bounds))
        bottom_right = complex(max(x_bounds), max(y_bounds))
        size = bottom_right - top_left
        is_over_half = 2 * size.real * size.imag > self._stored_width * self._stored_height
        if is_over_half or max_step > _ALIGNMENT_PIXELS or len(self._regions) >= _MAX_REGION_COUNT:
            return self._get_region(-_INFINITE_CORNER, _INFINITE_CORNER)
        return self._get_region(top_left, bottom_right)

    def _get_region(self, top_left: complex, bottom_right: complex) -> _Region:
        """Return a cached or new region that contains the box with these corners."""
        for region in self._regions:
            contains_x = region.left <= top_left.real and bottom_right.real <= region.right
            if contains_x and region.top <= top_left.imag and bottom_right.imag <= region.bottom:
                return region
        left, right = _align_range(top_left.real, bottom_right.real, self._stored_width)
        top, bottom = _align_range(top_left.imag, bottom_right.imag, self._stored_height)
        region = _Region(
            left or -math.inf,
            top or -math.inf,
            right if right < self._stored_width else math.inf,
            bottom if bottom < self._stored_height else math.inf,
            complex(left, top),
            Pyramid(self._converter(self._pixels[top:bottom, left:right])),
        )
        self._regions.insert(0, region)
        return region


def _align_range(low: float, high: float, length: int) -> tuple[int, int]:
    """Expand [low, high] to whole grid cells, of which at least two are inside [0, length]."""
    cell_size = _ALIGNMENT_PIXELS
    start = int(max(min(low, length - 2 * cell_size), 0) // cell_size) * cell_size
    stop = (int(min(max(high, start + cell_size), length) // cell_size) + 1) * cell_size
    return start, stop
