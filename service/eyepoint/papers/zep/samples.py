"""Section 4 of the ZEP paper: the eye and non-eye windows that train and test the perceptron."""

import math
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eyepoint.datasets.dataset import Dataset
from eyepoint.datasets.labels import ImageRecord
from eyepoint.imaging.geometry import AffineTransform
from eyepoint.papers.filters import compute_gaussian_target
from eyepoint.papers.squares import EYE_DISTANCE_FRACTION, FaceRoi, FaceSquares
from eyepoint.papers.zep import changes, steps
from eyepoint.papers.zep.steps import FACE_SIDE, WINDOW_SIZE

# For each eye. With 2,500 faces, 2 gives the paper's 10,000 positives and 10,000 negatives.
_WINDOWS_PER_CLASS = 2
_MODIFIED_WINDOWS_PER_CLASS = 8
_FILTER_BATCH_SIZE = 16  # The faces of a batch share the cost of building the Gaussian kernels.

# A simulated Viola-Jones square. Positions are x + iy, as fractions of the square's side.
_EYE_MIDPOINT_SIDES = 0.5025 + 0.385j
_SHIFT_SIGMA_SIDES = 0.015
_LOG_SCALE_SIGMA = 0.05


class SamplingRadii(NamedTuple):
    """The distances from the eye at which windows are centered, in pixels.

    The paper's text does not fully specify them.
    """

    max_positive: float
    min_negative: float
    max_negative: float


class WindowSamples(NamedTuple):
    features: Tensor
    """(m, 60) ZEP features."""
    targets: Tensor
    """(m,) values from 0 for a non-eye to 1 for an eye."""


def simulate_face_squares(records: Sequence[ImageRecord], face_count: int) -> FaceSquares:
    """Draw random faces, and crop each to a jittered square like a Viola-Jones detection."""
    rng = Random(0)
    rois = []
    for face in Dataset(records).sample_faces(face_count, np.random.default_rng(0)):
        side = (
            abs(face.eyes.eye_vector)
            / EYE_DISTANCE_FRACTION
            * math.exp(rng.gauss(0, _LOG_SCALE_SIGMA))
        )
        shift = complex(rng.gauss(0, _SHIFT_SIGMA_SIDES), rng.gauss(0, _SHIFT_SIGMA_SIDES))
        top_left = face.eyes.midpoint - (_EYE_MIDPOINT_SIDES + shift) * side
        rois.append(
            FaceRoi(face.pyramid, AffineTransform.from_scale(side / FACE_SIDE, top_left), face.eyes)
        )
    return FaceSquares.from_rois(rois, FACE_SIDE)


def sample_windows(squares: FaceSquares, radii: SamplingRadii) -> WindowSamples:
    """Sample the paper's windows: positives near each eye, and negatives in a ring around it."""
    features, targets = [], []
    for image, eyes in zip(squares.images[:, 0], squares.eyes, strict=True):
        corners = torch.cat([_draw_corners(eye, radii, _WINDOWS_PER_CLASS) for eye in eyes])
        features.append(_compute_window_features(_crop_windows(image, corners).float()))
        targets += [torch.ones(_WINDOWS_PER_CLASS), torch.zeros(_WINDOWS_PER_CLASS)] * len(eyes)
    return WindowSamples(torch.cat(features), torch.cat(targets))


def sample_modified_windows(squares: FaceSquares, radii: SamplingRadii) -> WindowSamples:
    """Sample windows with three changes to the paper's method.

    The face is filtered for dark spots, the left eye is mirrored to look like a right eye, and the
    target is a Gaussian of the distance from the eye.
    """
    features, targets = [], []
    batches = squares.images[:, 0].split(_FILTER_BATCH_SIZE)
    faces = (face for batch in batches for face in changes.filter_dark_spots(batch.float()))
    for face, (right_eye, left_eye) in zip(faces, squares.eyes, strict=True):
        windows = []
        for view, eye in ((face, right_eye), (face.flip(1), mirror_points(left_eye))):
            corners = _draw_corners(eye, radii, _MODIFIED_WINDOWS_PER_CLASS)
            windows.append(_crop_windows(view, corners))
            targets.append(
                compute_gaussian_target(
                    corners + WINDOW_SIZE / 2 - eye, changes.TARGET_SIGMA_PIXELS
                )
            )
        features.append(_compute_window_features(torch.cat(windows)))
    return WindowSamples(torch.cat(features), torch.cat(targets))


def mirror_points(points: Tensor) -> Tensor:
    """Reflect (..., 2) points in the vertical center line of the face."""
    return torch.stack((FACE_SIDE - points[..., 0], points[..., 1]), -1)


def _draw_corners(eye: Tensor, radii: SamplingRadii, count: int) -> Tensor:
    """Return the (2 * count, 2) top-left pixels of `count` positive, then negative, windows."""
    negative_distances = torch.empty(count).uniform_(radii.min_negative, radii.max_negative)
    positive_distances = torch.rand(count) * radii.max_positive
    distances = torch.cat((positive_distances, negative_distances))
    offsets = torch.view_as_real(torch.polar(distances, torch.rand(2 * count) * math.tau))
    return (eye + offsets - WINDOW_SIZE // 2).long().clamp(0, FACE_SIDE - WINDOW_SIZE)


def _crop_windows(image: Tensor, corners: Tensor) -> Tensor:
    """Crop (m, 71, 71) windows from a (height, width) image, at (m, 2) top-left pixels."""
    all_windows = image.unfold(0, WINDOW_SIZE, 1).unfold(1, WINDOW_SIZE, 1)
    return all_windows[corners[:, 1], corners[:, 0]]


def _compute_window_features(windows: Tensor) -> Tensor:
    """Map (m, 71, 71) windows to (m, 60) features."""
    return steps.compute_zep_features(windows)[:, 0, 0]
