"""The scale pyramid that a proposal network scans: one level per range of face sizes, in tiles.

A level is the image resampled at one scale and rotation. The network has one output for each cell
of `stride` x `stride` level pixels.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from eyepoint.imaging.geometry import AffineTransform, PatchSpec
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.models.manifest import ModelEntry
from eyepoint.models.onnx_model import get_patch_spec

# The largest eye distance to scan for, as a fraction of the image's shorter side.
_MAX_EYE_DISTANCE_FRACTION = 0.75
# A remainder of the image that is narrower than this gets no row or column of cells.
_MAX_UNSCANNED_CELLS = 0.3
_MIN_LEVEL_SIDE_CELLS = 2
_FACE_SIDE_EYE_DISTANCES = 2

QUARTER_ROTATIONS = (1, 1j, -1, -1j)
"""Clockwise rotations by 0, 90, 180 and 270 degrees, as unit complex numbers."""


def find_nearest_rotation(eye_vector: complex) -> complex:
    """Return the element of `QUARTER_ROTATIONS` that is closest in angle to `eye_vector`."""
    return max(QUARTER_ROTATIONS, key=lambda rotation: (eye_vector / rotation).real)


class Tile(NamedTuple):
    """A rectangle of one level. Its sides, in level pixels, are multiples of the stride."""

    transform: AffineTransform
    """Maps tile pixels to image pixels."""
    width: int
    height: int

    @property
    def rotation(self) -> complex:
        """The rotation of the faces that appear upright in this tile."""
        return self.transform.x_basis / abs(self.transform.x_basis)


@dataclass(frozen=True, eq=False)
class ScalePyramidConfig:
    """The layout of the levels and tiles for one proposal network."""

    patch_spec: PatchSpec
    """Its size is that of the largest tile, which bounds the memory of the network's layers.
    Its `eye_distance` is that of the smallest face that the network detects, in level pixels."""
    stride: int
    """The side of an output cell, in level pixels."""
    max_level_ratio: float
    """The maximum ratio between the scales of consecutive levels."""
    min_level_ratio: float
    """The minimum ratio between the scales of consecutive levels."""
    size_range_ratio: float
    """A level covers faces up to this multiple of its smallest eye distance."""

    @classmethod
    def from_entry(cls, entry: ModelEntry) -> Self:
        max_level_ratio = entry.thresholds["level_ratio"]
        return cls(
            patch_spec=get_patch_spec(entry),
            stride=entry.window.stride,
            max_level_ratio=max_level_ratio,
            min_level_ratio=entry.thresholds.get("least_level_ratio", max_level_ratio),
            size_range_ratio=entry.thresholds.get("level_reach", max_level_ratio),
        )

    def get_tiles(
        self,
        pyramid: Pyramid,
        min_eye_distance: float,
        rotation: complex = 1,
        max_tile_side: int = 0,
        max_level_count: int | None = None,
    ) -> tuple[Tile, ...]:
        """Return the tiles that cover faces of `min_eye_distance` image pixels and more.

        Faces with `rotation`, one of `QUARTER_ROTATIONS`, appear upright in the tiles.
        A `max_tile_side` of 0 means the width of `patch_spec`. `max_level_count` keeps only that
        many of the finest levels.
        """
        return _build_tiles(
            self,
            pyramid.width,
            pyramid.height,
            min_eye_distance,
            rotation,
            max_tile_side,
            max_level_count,
        )

    def compute_level_scales(self, shorter_side: int, min_eye_distance: float) -> list[float]:
        """Return each level's scale in image pixels per level pixel, finest first.

        This uses the fewest levels that cover all face sizes. It then spaces them as closely as
        that count allows, because faces halfway between two levels are the hardest to detect.
        """
        max_eye_distance = _MAX_EYE_DISTANCE_FRACTION * shorter_side
        if min_eye_distance > max_eye_distance:
            return []
        finest_scale = min_eye_distance / self.patch_spec.eye_distance
        uncovered_ratio = max_eye_distance / min_eye_distance / self.size_range_ratio
        if uncovered_ratio < 1:
            return [finest_scale]
        extra_level_count = int(math.log(uncovered_ratio, self.max_level_ratio)) + 1
        level_ratio = max(uncovered_ratio ** (1 / extra_level_count), self.min_level_ratio)
        return [finest_scale * level_ratio**level for level in range(extra_level_count + 1)]

    def split_level(
        self, image_width: int, image_height: int, x_basis: complex, max_tile_side: int
    ) -> Iterator[Tile]:
        """Yield the tiles of one level, which is centered on the image.

        `x_basis` is the image vector of one level pixel to the right. The tiles overlap by the
        side of the level's largest face, so that every face lies whole in one of them.
        """
        width = self._compute_level_side(image_width, abs(x_basis))
        height = self._compute_level_side(image_height, abs(x_basis))
        if x_basis.imag:  # The level is rotated by 90 or 270 degrees.
            width, height = height, width
        origin = (complex(image_width, image_height) - complex(width, height) * x_basis) / 2

        min_face_side = _FACE_SIDE_EYE_DISTANCES * self.patch_spec.eye_distance
        overlap = math.ceil(min_face_side * self.max_level_ratio / self.stride) * self.stride
        tile_step = max_tile_side - overlap
        for top in range(0, max(height - overlap, 1), tile_step):
            for left in range(0, max(width - overlap, 1), tile_step):
                yield Tile(
                    AffineTransform(origin + complex(left, top) * x_basis, x_basis, x_basis * 1j),
                    width=min(max_tile_side, width - left),
                    height=min(max_tile_side, height - top),
                )

    def _compute_level_side(self, image_side: int, scale: float) -> int:
        """Convert `image_side` to level pixels, rounded to a whole number of cells."""
        cell_count = math.ceil(image_side / scale / self.stride - _MAX_UNSCANNED_CELLS)
        return max(cell_count, _MIN_LEVEL_SIDE_CELLS) * self.stride


@functools.lru_cache(maxsize=256)  # Most callers send images of only a few sizes.
def _build_tiles(
    config: ScalePyramidConfig,
    width: int,
    height: int,
    min_eye_distance: float,
    rotation: complex,
    max_tile_side: int,
    max_level_count: int | None,
) -> tuple[Tile, ...]:
    scales = config.compute_level_scales(min(width, height), min_eye_distance)
    max_tile_side = max_tile_side or config.patch_spec.width
    return tuple(
        tile
        for scale in scales[:max_level_count]
        for tile in config.split_level(width, height, scale * rotation, max_tile_side)
    )
