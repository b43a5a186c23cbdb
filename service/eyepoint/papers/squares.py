"""The input of both papers' experiments: faces cropped to their Viola-Jones squares."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eyepoint.datasets.discovery import read_dataset
from eyepoint.datasets.metrics import compute_percentage
from eyepoint.errors import DatasetError
from eyepoint.imaging.geometry import AffineTransform, EyePair
from eyepoint.imaging.pyramid import Pyramid

EYE_DISTANCE_FRACTION = 0.375
"""The typical eye distance in a Viola-Jones square, as a fraction of the square's side."""
ERROR_THRESHOLDS = (0.05, 0.10, 0.25)
"""The errors at which the papers report hit rates, in eye distances."""
ResultTable = dict[str, list[float]]
"""A table of results: the name of each variant of a method, and its row of percentages."""


class FaceRoi(NamedTuple):
    """A labeled face and the square to crop around it."""

    pyramid: Pyramid
    transform: AffineTransform
    """Maps pixels of the square to pixels of the image."""
    eyes: EyePair
    """The ground truth, in pixels of the image."""


class FaceSquares(NamedTuple):
    """A batch of square face crops of one size, with their labels."""

    images: Tensor
    """(n, 1, side, side) uint8 gray levels."""
    eyes: Tensor
    """(n, 2 eyes, 2) ground-truth points, in pixels of the squares."""

    @classmethod
    def from_rois(cls, rois: list[FaceRoi], side: int) -> FaceSquares:
        """Resample each ROI to `side` x `side` pixels."""
        images = np.stack([roi.pyramid.warp_patch(roi.transform, side, side) for roi in rois])
        eyes = torch.tensor([[roi.transform.to_patch(eye) for eye in roi.eyes] for roi in rois])
        return cls(torch.from_numpy(images)[:, None], torch.view_as_real(eyes).float())

    def compute_hit_rates(self, predicted_eyes: Tensor) -> list[float]:
        """Return the percentage of faces whose worse eye is within each of `ERROR_THRESHOLDS`.

        `predicted_eyes` broadcasts against `eyes`. The error is equation 6 of the IPD paper and
        equation 8 of the ZEP paper.
        """
        eye_distances = self.eyes.diff(dim=1).norm(dim=2)[:, 0]
        errors = (predicted_eyes - self.eyes).norm(dim=2).amax(1) / eye_distances
        return [compute_percentage((errors <= threshold).numpy()) for threshold in ERROR_THRESHOLDS]


def read_face_squares(directory: Path, side: int) -> FaceSquares:
    """Crop the faces of a dataset to their labeled squares, at `side` x `side` pixels.

    As in the papers, a face for which Viola-Jones gave no square is skipped.
    """
    rois = [
        FaceRoi(
            record.load_pyramid(),
            AffineTransform.from_scale(face.numeric_cells["box_w"] / side, top_left),
            face.eyes,
        )
        for record in read_dataset(directory)
        for face in record.faces
        if (top_left := face.get_point("box")) is not None and "box_w" in face.numeric_cells
    ]
    if not rois:
        raise DatasetError(f"{directory} has no face squares in box_x, box_y and box_w.")
    return FaceSquares.from_rois(rois, side)
