"""Derives an eye's state (open, closed, sunglasses or hidden) and gaze from its prediction."""

from eyepoint.imaging.pyramid import Pyramid
from eyepoint.localization.base import EyeLocalizer, RawEyePrediction
from eyepoint.results import EyeState


def is_occluded(localizer: EyeLocalizer, prediction: RawEyePrediction) -> bool:
    """Return True if the occlusion logit exceeds its calibrated threshold, or 0 without one."""
    min_occluded_logit = localizer.entry.thresholds.get("covered", 0)
    return prediction.state_logits.occluded > min_occluded_logit


def classify_eye_state(
    localizer: EyeLocalizer, prediction: RawEyePrediction, pyramid: Pyramid
) -> EyeState | None:
    """Return the eye's state, or None if the models lack an output that is needed to decide it."""
    logits, point = prediction.state_logits, prediction.point
    if logits.sunglasses is None:
        return None
    if not (0 < point.real < pyramid.width and 0 < point.imag < pyramid.height):
        return "hidden"
    if is_occluded(localizer, prediction):
        return "sunglasses" if logits.sunglasses > 0 else "hidden"
    if logits.closed is None:
        return None
    # Calibration sets this so that only a fixed fraction of open eyes exceed it.
    min_closed_logit = localizer.entry.thresholds.get("closed", 0)
    return "closed" if logits.closed > min_closed_logit else "open"


def compute_gaze(prediction: RawEyePrediction, eye_vector: complex) -> complex | None:
    """Return the pupil's offset from the midpoint of the eye corners, in eye widths.

    The offset is roll-aligned, so that its x axis lies along `eye_vector`. It is None if the model
    predicts no corners, or if the eye's width or `eye_vector` is zero.
    """
    inner_corner, outer_corner = prediction.shape.inner_corner, prediction.shape.outer_corner
    if inner_corner is None or outer_corner is None:
        return None
    if inner_corner == outer_corner or not eye_vector:
        return None
    offset = prediction.point - (inner_corner + outer_corner) / 2
    aligned_offset = offset / eye_vector * abs(eye_vector)
    return aligned_offset / abs(inner_corner - outer_corner)
