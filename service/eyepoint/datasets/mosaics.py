"""Builds synthetic group images by tiling crops of single faces."""

import math
from collections.abc import Sequence
from random import Random

import numpy as np

from eyepoint.datasets.corruptions import warp_sample
from eyepoint.imaging.geometry import AffineTransform, EyePair
from eyepoint.imaging.pyramid import GrayImage, Pyramid

_CELL_SIZE_RANGE_EYE_DISTANCES = (2.8, 5.0)
# This is the position of the eyes' midpoint in a cell, in fractions of the cell's size.
_EYE_MIDPOINT_IN_CELL = 0.5 + 0.38j


def build_mosaic(
    faces: Sequence[tuple[Pyramid, EyePair]], column_count: int, cell_size: int, rng: Random
) -> tuple[GrayImage, list[EyePair]]:
    """Return a grid with one face in each square cell, and each face's eyes in the grid's pixels.

    A cell is `cell_size` pixels wide. Each face is scaled randomly and keeps its original roll.
    """
    row_count = math.ceil(len(faces) / column_count)
    mosaic = np.zeros((row_count * cell_size, column_count * cell_size), np.uint8)
    mosaic_eyes = []
    for index, (pyramid, eyes) in enumerate(faces):
        row, column = divmod(index, column_count)
        top, left = row * cell_size, column * cell_size
        downscale_factor = (
            abs(eyes.eye_vector) * rng.uniform(*_CELL_SIZE_RANGE_EYE_DISTANCES) / cell_size
        )
        origin = eyes.midpoint - _EYE_MIDPOINT_IN_CELL * cell_size * downscale_factor
        transform = AffineTransform.from_scale(downscale_factor, origin)
        cell = warp_sample(pyramid, eyes, transform, cell_size, cell_size)
        mosaic[top : top + cell_size, left : left + cell_size] = cell.gray
        mosaic_eyes.append(EyePair(*(eye + complex(left, top) for eye in cell.eyes)))
    return mosaic, mosaic_eyes
