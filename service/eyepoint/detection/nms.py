"""Non-maximum suppression. A face is a square whose side is twice its frontal eye distance."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Protocol

import cv2
import numpy as np

from eyepoint.imaging.geometry import FACE_CENTER_OFFSET, EyePair

_MAX_IOU = 0.35  # Above a third, each of two equal squares contains the other's center.

get_logit = attrgetter("logit")


class _Candidate(Protocol):
    """A proposal or a detection."""

    @property
    def logit(self) -> float: ...
    @property
    def midpoint(self) -> complex: ...
    @property
    def eye_vector(self) -> complex: ...


def apply_nms[Face: _Candidate](faces: Sequence[Face]) -> list[Face]:
    """Return the faces that no higher-scoring face overlaps, in descending order of logit."""
    if len(faces) < 2:
        return list(faces)
    # NMSBoxes drops scores that are not positive.
    score_offset = 1 - min(map(get_logit, faces))
    scores = [face.logit + score_offset for face in faces]
    indices = cv2.dnn.NMSBoxes([_compute_box(face) for face in faces], scores, 0, _MAX_IOU)
    return [faces[index] for index in indices]


def exclude_overlapping(faces: Sequence[_Candidate], rois: list[EyePair]) -> list[EyePair]:
    """Return the ROIs whose midpoint is over one eye distance from the center of every face."""
    if not (faces and rois):
        return rois
    centers = np.array([_compute_center(face) for face in faces])
    radii = np.array([abs(face.eye_vector) for face in faces])
    return [roi for roi in rois if (abs(centers - roi.midpoint) > radii).all()]


def _compute_center(face: _Candidate) -> complex:
    return face.midpoint + face.eye_vector * FACE_CENTER_OFFSET


def _compute_box(face: _Candidate) -> tuple[float, float, float, float]:
    """Return (x, y, width, height) in image pixels."""
    center, radius = _compute_center(face), abs(face.eye_vector)
    return center.real - radius, center.imag - radius, 2 * radius, 2 * radius
