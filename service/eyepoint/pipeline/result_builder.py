"""Converts the localizers' predictions to the public result types, and rounds their values."""

import cmath
import math

from eyepoint.imaging.geometry import EyePair
from eyepoint.localization.analyzer import EyePrediction, FacePrediction
from eyepoint.localization.eye_state import compute_gaze
from eyepoint.results import Box, Eye, Face, Gaze, Landmark, Point

# The face box encloses an ellipse. These lengths are in frontal eye distances.
_ELLIPSE_WIDTH = 2.2
_ELLIPSE_HEIGHT = 2.7
_ELLIPSE_CENTER_BELOW_EYES = 0.45
_ELLIPSE_CENTER_BEHIND_EYES = 0.6

_COORDINATE_DECIMALS = 2
# A tracked pupil's jitter is under 0.01 px, so rounding to two decimals would be most of it.
_TRACKED_PUPIL_DECIMALS = 3


def build_face(prediction: FacePrediction, track_id: int | None = None) -> Face:
    detection, head = prediction.detection, prediction.detection.head
    decimals = _COORDINATE_DECIMALS if track_id is None else _TRACKED_PUPIL_DECIMALS
    pupils = EyePair(
        _round_point(prediction.right.raw_prediction.point, decimals),
        _round_point(prediction.left.raw_prediction.point, decimals),
    )
    eye_vector = pupils.eye_vector
    roll = _round_value(math.degrees(cmath.phase(eye_vector)), 2)
    frontal_eyes = (
        pupils.with_eye_distance(detection.frontal_eye_distance)
        if detection.frontal_eye_distance and eye_vector
        else pupils
    )
    return Face(
        id=track_id,
        box=_build_box(frontal_eyes, head.yaw or 0),
        confidence=_round_value(prediction.confidence, 3),
        roll=180.0 if roll == -180 else roll,
        yaw=_round_optional(head.yaw, 1),
        pitch=_round_optional(head.pitch, 1),
        eye_distance=_round_value(abs(eye_vector), _COORDINATE_DECIMALS),
        right_eye=_build_eye(prediction.right, pupils.right, eye_vector),
        left_eye=_build_eye(prediction.left, pupils.left, eye_vector),
        nose=_build_point(head.nose),
        mouth_right=_build_point(head.mouth_right),
        mouth_left=_build_point(head.mouth_left),
        landmarks={name: _build_landmark(point) for name, point in prediction.landmarks.items()},
    )


def _build_box(frontal_eyes: EyePair, yaw_degrees: float) -> Box:
    """Return the axis-aligned box around an ellipse that follows the head's roll and yaw."""
    eye_vector = frontal_eyes.eye_vector
    x_offset = -_ELLIPSE_CENTER_BEHIND_EYES * math.sin(math.radians(yaw_degrees))
    center = frontal_eyes.get_point_at(complex(x_offset, _ELLIPSE_CENTER_BELOW_EYES))
    width = math.hypot(_ELLIPSE_WIDTH * eye_vector.real, _ELLIPSE_HEIGHT * eye_vector.imag)
    height = math.hypot(_ELLIPSE_WIDTH * eye_vector.imag, _ELLIPSE_HEIGHT * eye_vector.real)
    return Box(
        x=_round_value(center.real - width / 2, 1),
        y=_round_value(center.imag - height / 2, 1),
        width=_round_value(width, 1),
        height=_round_value(height, 1),
    )


def _build_eye(prediction: EyePrediction, pupil: complex, eye_vector: complex) -> Eye:
    state, shape = prediction.state, prediction.raw_prediction.shape
    is_visible = state not in ("sunglasses", "hidden")
    gaze = compute_gaze(prediction.raw_prediction, eye_vector) if state == "open" else None
    return Eye(
        x=pupil.real,
        y=pupil.imag,
        confidence=_round_value(prediction.confidence, 3),
        state=state,
        gaze=None if gaze is None else _build_gaze(gaze),
        openness=_round_optional(shape.openness, 3) if is_visible else None,
        iris_radius=_round_optional(shape.iris_radius, 2) if is_visible else None,
        inner_corner=_build_point(shape.inner_corner),
        outer_corner=_build_point(shape.outer_corner),
    )


def _build_gaze(offset: complex) -> Gaze:
    offset = _round_point(offset, 3)
    return Gaze(x=offset.real, y=offset.imag)


def _build_landmark(prediction: EyePrediction) -> Landmark:
    point = _round_point(prediction.raw_prediction.point, _COORDINATE_DECIMALS)
    return Landmark(x=point.real, y=point.imag, confidence=_round_value(prediction.confidence, 3))


def _build_point(point: complex | None) -> Point | None:
    if point is None:
        return None
    point = _round_point(point, _COORDINATE_DECIMALS)
    return Point(x=point.real, y=point.imag)


def _round_point(point: complex, decimals: int) -> complex:
    return complex(_round_value(point.real, decimals), _round_value(point.imag, decimals))


def _round_optional(value: float | None, decimals: int) -> float | None:
    return None if value is None else _round_value(value, decimals)


def _round_value(value: float, decimals: int) -> float:
    """Like `round(value, decimals)`, but never returns -0.0, which JSON would show."""
    scale: int = 10**decimals
    return round(value * scale) / scale
