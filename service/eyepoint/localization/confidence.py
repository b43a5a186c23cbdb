"""Calibrated confidences: logistic regressions whose weights are in the manifest.

The feature names are the keys of a manifest entry's `confidence`, so they must not change.
"""

import math

from eyepoint.detection.types import FaceDetection
from eyepoint.localization.base import EyeLocalizer, EyeRoi, RawEyePrediction
from eyepoint.localization.eye_state import is_occluded
from eyepoint.results import EyeState

_MAX_HIDDEN_EYE_CONFIDENCE = 0.4  # The API documents this bound for an eye that is not visible.
_TENTHS_PER_EYE_DISTANCE = 10


def compute_point_features(
    localizer: EyeLocalizer, roi: EyeRoi, prediction: RawEyePrediction
) -> dict[str, float]:
    """Return the inputs of the confidence model for one eye or custom landmark."""
    eye_distance = abs(roi.detection.eyes.eye_vector)
    # The eye distance, in pixels, above which more resolution no longer raises the confidence.
    saturation_eye_distance = localizer.entry.thresholds["large"]
    return {
        "bias": 1.0,
        "moved": abs(prediction.point - roi.center) / eye_distance * _TENTHS_PER_EYE_DISTANCE,
        "smallness": min(math.log(eye_distance / saturation_eye_distance), 0),
        "finder_log_error": roi.coarse_estimate.log_error,
        "covered": compute_sigmoid(prediction.state_logits.occluded),
        "foreshortening": math.log(eye_distance / abs(roi.eye_vector)),
        **prediction.confidence_features,
    }


def compute_point_confidence(
    localizer: EyeLocalizer, roi: EyeRoi, prediction: RawEyePrediction, state: EyeState | None
) -> float:
    """Return the probability that the point is within 0.05 eye distances of the ground truth."""
    feature_values = compute_point_features(localizer, roi, prediction)
    probability = _predict_probability(localizer.entry.confidence, feature_values)
    if state == "hidden" or is_occluded(localizer, prediction):
        return min(probability, _MAX_HIDDEN_EYE_CONFIDENCE)
    return probability


def compute_face_features(detection: FaceDetection) -> dict[str, float]:
    """Return the inputs of the confidence model for a face."""
    log_error = (detection.right.log_error + detection.left.log_error) / 2
    return {"bias": 1.0, "logit": detection.logit, "log_error": log_error}


def compute_face_confidence(weights: dict[str, float], detection: FaceDetection) -> float:
    """Return the probability that `detection` is a face, uncalibrated if `weights` is empty."""
    if not weights:
        return compute_sigmoid(detection.logit)
    return _predict_probability(weights, compute_face_features(detection))


def _predict_probability(weights: dict[str, float], feature_values: dict[str, float]) -> float:
    logit = 0.0
    for name, weight in weights.items():
        logit += weight * feature_values[name]
    return compute_sigmoid(logit)


def compute_sigmoid(logit: float) -> float:
    """Return 1 / (1 + exp(-logit)), in a form that cannot overflow."""
    return 0.5 + 0.5 * math.tanh(logit / 2)
