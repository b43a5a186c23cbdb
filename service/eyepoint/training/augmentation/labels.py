"""The labels of a batch of faces, as tensors in face coordinates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eyepoint.datasets.dataset import FaceSample
from eyepoint.datasets.eye_states import has_sunglasses, is_closed, is_occluded
from eyepoint.datasets.labels import LabeledFace
from eyepoint.imaging.geometry import Side

# A model-labelled face has half the weight when the model's runs disagree by this distance.
_HALF_WEIGHT_SPREAD_EYE_DISTANCES = 0.035
_ROUGH_LABEL_WEIGHT = 0.15
_UNKNOWN_POINT = complex(math.nan, math.nan)


class LabelTensors(NamedTuple):
    """The labels of n faces, with NaN for each unknown value.

    Unless it says otherwise, a field has the shape (n, 2): the right side and then the left.
    Points are complex face coordinates.
    """

    pupil: Tensor
    inner_corner: Tensor
    """The eye corner that is nearer to the nose."""
    outer_corner: Tensor
    mouth_corner: Tensor
    openness: Tensor
    """The gap between the eyelids, in eye widths."""
    iris_radius: Tensor
    """The radius in frontal eye distances."""
    occluded: Tensor
    """1 if the eye is hidden, by sunglasses or by anything else, and 0 if it is visible."""
    sunglasses: Tensor
    """1 if the eye is behind sunglasses, else 0."""
    closed: Tensor
    """1 if the eye is closed, and 0 if it is open."""
    label_weight: Tensor
    """The reliability of `pupil`, as a loss weight from 0 to 1."""
    nose: Tensor
    """The (n, 1) nose point."""
    yaw: Tensor
    """The (n, 1) yaw in degrees."""
    pitch: Tensor
    """The (n, 1) pitch in degrees."""

    @classmethod
    def from_faces(cls, faces: Sequence[FaceSample], device: torch.device) -> LabelTensors:
        values_by_field = zip(*map(_extract_label_values, faces), strict=True)
        return cls(*(torch.tensor(values, device=device) for values in values_by_field))

    def select_rows(self, rows: Tensor | slice) -> LabelTensors:
        return LabelTensors(*(field[rows] for field in self))


def _extract_label_values(face: FaceSample) -> tuple[Sequence[complex], ...]:
    """Return one face's row of each field of `LabelTensors`, in the order of those fields."""
    label = face.label
    roi = face.roi

    def to_face_coordinates(point: complex | None) -> complex:
        return _UNKNOWN_POINT if point is None else (point - roi.midpoint) / roi.eye_vector

    def get_point(name: str) -> complex:
        return to_face_coordinates(label.get_point(name))

    def get_number(column: str) -> float:
        return label.numeric_cells.get(column, math.nan)

    pupil = [to_face_coordinates(point) for point in face.eyes]
    inner_corner = [get_point(f"mp_{side}_inner") for side in Side]
    outer_corner = [get_point(f"mp_{side}_outer") for side in Side]
    mouth_corner = [get_point(f"mouth_{side}") for side in Side]
    openness = [get_number(f"mp_{side}_lid_gap") for side in Side]
    iris_radius = [get_number(f"mp_{side}_iris_r") / abs(roi.eye_vector) for side in Side]
    occluded = [_encode_flag(is_occluded(label, side)) for side in Side]
    sunglasses = [_encode_flag(has_sunglasses(label))] * len(Side)
    closed = [_encode_flag(is_closed(label, side)) for side in Side]
    label_weight = [_compute_label_weight(label)] * len(Side)
    nose = [get_point("nose")]
    yaw = [get_number("yaw")]
    pitch = [get_number("pitch")]
    return (
        pupil,
        inner_corner,
        outer_corner,
        mouth_corner,
        openness,
        iris_radius,
        occluded,
        sunglasses,
        closed,
        label_weight,
        nose,
        yaw,
        pitch,
    )


def _encode_flag(flag: bool | None) -> float:
    return math.nan if flag is None else float(flag)


def _compute_label_weight(label: LabeledFace) -> float:
    if label.is_rough:
        return _ROUGH_LABEL_WEIGHT
    spread = 0 if label.is_human_labeled else label.numeric_cells.get("mp_spread", 0)
    return 1 / (1 + (spread / _HALF_WEIGHT_SPREAD_EYE_DISTANCES) ** 2)
