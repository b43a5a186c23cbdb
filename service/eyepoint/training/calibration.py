"""Fits a localizer's thresholds and confidence model, which depend on its trained weights."""

import math

import numpy as np

from eyepoint.datasets import metrics
from eyepoint.datasets.calibration_samples import (
    CalibrationSample,
    compute_localizer_calibration_error,
    iter_calibration_samples,
)
from eyepoint.datasets.dataset import Dataset
from eyepoint.datasets.eye_states import is_closed
from eyepoint.detection.detector import FaceDetector
from eyepoint.errors import DatasetError
from eyepoint.imaging.geometry import Side
from eyepoint.localization import load_localizer
from eyepoint.localization.base import EyeLocalizer
from eyepoint.localization.confidence import compute_point_features
from eyepoint.models.manifest import LANDMARK_PREFIX
from eyepoint.models.store import ModelStore
from eyepoint.training.patch_specs import CNN_PATCH

_EYE_DISTANCE_THRESHOLDS_PIXELS = {
    # The localizer's full resolution, which limits how far a JPEG is downscaled in decoding.
    "sharp": CNN_PATCH.eye_distance,
    # Confidence does not increase with the eye distance beyond this.
    "large": 64.0,
}

# Confidence is the probability of being near a person's label. Most labels are model-labelled, and
# a localizer trained on them matches them too well, so calibration adds Gaussian noise to them.
# Annotator bias differs between datasets by about this much.
_LABEL_NOISE_EYE_DISTANCES = 0.012

# The fraction of calibration eyes, most of them corrupted, that get a second inference pass.
# Far fewer uncorrupted eyes get one.
_SECOND_PASS_FRACTION = 0.4

# The fraction of eyes labeled open that may be classified as each state. Many are label errors.
_STATE_FALSE_POSITIVE_RATES = {"covered": 0.008, "closed": 0.018}
_MIN_STATE_EYE_COUNT = 500
_MIN_STATE_EYE_DISTANCE_PIXELS = 20

_L2_PENALTY = 0.5  # Keeps the weights finite when all outcomes are equal.
_NEWTON_ITERATIONS = 30
_REPORTED_ERROR_LIMITS_EYE_DISTANCES = (0.05, 0.1)


def calibrate_localizer(
    store: ModelStore, model_name: str, calibration_set: Dataset, validation_set: Dataset, seed: int
) -> None:
    """Update `thresholds`, `confidence` and `accuracy` in the manifest entry of `model_name`.

    The first two are fitted on `calibration_set`, and the last is measured on `validation_set`.
    """
    entry = store.get_entry(model_name)
    detector = FaceDetector.load(store)
    # The localizer shares `entry`, so each update below applies to its later predictions.
    localizer = load_localizer(store, model_name)
    landmark = model_name.removeprefix(LANDMARK_PREFIX) if entry.offset else None

    def collect_samples() -> list[CalibrationSample]:
        samples = list(
            iter_calibration_samples(
                calibration_set, detector, localizer, seed, landmark, _LABEL_NOISE_EYE_DISTANCES
            )
        )
        if not samples:
            raise DatasetError(
                f"The face detector found none of the {len(calibration_set.faces)} calibration "
                f"faces, so the confidence of {model_name} cannot be fitted. Check the labels, or "
                "train the detector with more --steps."
            )
        return samples

    entry.thresholds |= _EYE_DISTANCE_THRESHOLDS_PIXELS
    if "unsure" in entry.thresholds:
        entry.thresholds["unsure"] = math.inf  # Disables the second pass, to measure the first.
        entry.thresholds["unsure"] = _fit_second_pass_log_error(collect_samples())
    if not landmark:
        entry.thresholds |= _fit_state_thresholds(localizer, detector, calibration_set)
    entry.confidence = _fit_confidence(localizer, collect_samples())
    entry.accuracy = {}
    if samples := list(
        iter_calibration_samples(validation_set, detector, localizer, seed, landmark)
    ):
        entry.accuracy["validation, degraded, by point"] = _measure_accuracy(localizer, samples)


def _fit_second_pass_log_error(first_pass_samples: list[CalibrationSample]) -> float:
    """Return the predicted log error above which the CNN runs a second pass."""
    log_errors = [
        sample.prediction.confidence_features["log_error"] for sample in first_pass_samples
    ]
    return round(float(np.quantile(log_errors, 1 - _SECOND_PASS_FRACTION)), 2)


def _fit_state_thresholds(
    localizer: EyeLocalizer, detector: FaceDetector, dataset: Dataset
) -> dict[str, float]:
    """Return the logit thresholds that give `_STATE_FALSE_POSITIVE_RATES` on open eyes.

    With too few open eyes the result is empty, and inference defaults to a logit of 0.
    """
    state_logits = []
    for face in dataset.faces:
        open_sides = [side for side in Side if is_closed(face.label, side) is False]
        if open_sides and abs(face.eyes.eye_vector) >= _MIN_STATE_EYE_DISTANCE_PIXELS:
            (detection,) = detector.refinement_network.predict_faces(face.pyramid, [face.roi])
            predictions = localizer(face.pyramid, localizer.build_rois(detection))
            predictions_by_side = dict(zip(Side, predictions, strict=True))
            state_logits += [predictions_by_side[side].state_logits for side in open_sides]
    if len(state_logits) < _MIN_STATE_EYE_COUNT:
        return {}
    logits_by_state = {
        "covered": [logits.occluded for logits in state_logits],
        "closed": [logits.closed or 0 for logits in state_logits],
    }
    return {
        state: round(float(np.quantile(logits_by_state[state], 1 - false_positive_rate)), 2)
        for state, false_positive_rate in _STATE_FALSE_POSITIVE_RATES.items()
    }


def _fit_confidence(localizer: EyeLocalizer, samples: list[CalibrationSample]) -> dict[str, float]:
    feature_rows = [
        compute_point_features(localizer, sample.roi, sample.prediction) for sample in samples
    ]
    is_hit = [sample.error <= metrics.MAX_HIT_ERROR_EYE_DISTANCES for sample in samples]
    return fit_logistic_regression(feature_rows, is_hit)


def _measure_accuracy(
    localizer: EyeLocalizer, samples: list[CalibrationSample]
) -> dict[str, float]:
    errors = np.array([sample.error for sample in samples])
    hit_rates = {
        f"e<={limit:g}": metrics.compute_percentage(errors <= limit)
        for limit in _REPORTED_ERROR_LIMITS_EYE_DISTANCES
    }
    return {
        "points": len(samples),
        **hit_rates,
        "calibration_error": round(compute_localizer_calibration_error(localizer, samples), 4),
    }


def fit_logistic_regression(
    feature_rows: list[dict[str, float]], outcomes: list[bool]
) -> dict[str, float]:
    """Return each feature's weight, by Newton's method with an L2 penalty.

    All rows must have the same keys in the same order. No intercept is added.
    """
    inputs = np.array([list(row.values()) for row in feature_rows])
    targets = np.array(outcomes)
    weights = np.zeros(inputs.shape[1])
    for _ in range(_NEWTON_ITERATIONS):
        probabilities = 0.5 + 0.5 * np.tanh(inputs @ weights / 2)  # A sigmoid without overflow.
        hessian = (inputs.T * probabilities * (1 - probabilities)) @ inputs
        hessian += _L2_PENALTY * np.eye(len(weights))
        gradient = inputs.T @ (targets - probabilities) - _L2_PENALTY * weights
        weights += np.linalg.solve(hessian, gradient)
    return dict(zip(feature_rows[0], weights.round(4).tolist(), strict=True))
