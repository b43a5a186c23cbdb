"""Accuracy metrics: normalized eye errors, hit rates and calibration error.

An error is the distance from a predicted point to its label, in ground-truth eye distances.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from eyepoint.imaging.geometry import EyePair
from eyepoint.results import Face

ERROR_THRESHOLDS_EYE_DISTANCES = (0.025, 0.05, 0.10, 0.15, 0.20, 0.25)
"""The errors at which hit rates are reported."""
EYE_REDUCTIONS = ("worst", "mean", "best")
"""The names of the ways to reduce a face's two eye errors to one: maximum, mean and minimum."""
MAX_HIT_ERROR_EYE_DISTANCES = 0.05
"""An eye's confidence is the probability that its error is no larger than this."""

_MAX_MATCH_OFFSET_EYE_DISTANCES = 0.5
_Z_SCORE_95_PERCENT = 1.96
_SIGNIFICANCE_LEVEL = 0.025
_CALIBRATION_BIN_COUNT = 10


def get_eye_pair(face: Face) -> EyePair:
    """Return the pupils of a result's face as complex points, in image pixels."""
    return EyePair(*(complex(eye.x, eye.y) for eye in (face.right_eye, face.left_eye)))


def find_match_index(predictions: Sequence[EyePair], ground_truth: EyePair) -> int | None:
    """Return the index of the prediction whose midpoint is nearest to that of `ground_truth`.

    Return None if no prediction is within `_MAX_MATCH_OFFSET_EYE_DISTANCES`.
    """
    if not predictions:
        return None
    distances = [abs(eyes.midpoint - ground_truth.midpoint) for eyes in predictions]
    index = min(range(len(distances)), key=distances.__getitem__)
    max_distance = _MAX_MATCH_OFFSET_EYE_DISTANCES * abs(ground_truth.eye_vector)
    return index if distances[index] <= max_distance else None


def find_matching_face(faces: Sequence[Face], ground_truth: EyePair) -> Face | None:
    """Return the face that `find_match_index` selects, or None if there is no match."""
    index = find_match_index(list(map(get_eye_pair, faces)), ground_truth)
    return None if index is None else faces[index]


def compute_eye_errors(
    predictions: Sequence[EyePair], ground_truth: EyePair
) -> tuple[float, float]:
    """Return the right and left errors of the matching prediction, or infinities if none."""
    if (index := find_match_index(predictions, ground_truth)) is None:
        return math.inf, math.inf
    eye_distance = abs(ground_truth.eye_vector)
    right_error = abs(predictions[index].right - ground_truth.right) / eye_distance
    left_error = abs(predictions[index].left - ground_truth.left) / eye_distance
    return right_error, left_error


def compute_percentage(flags: ArrayLike) -> float:
    """Return the percentage of `flags` that are true, to two decimals, or NaN if it is empty."""
    return round(100 * float(np.mean(np.asarray(flags))), 2) if np.size(flags) else math.nan


def compute_wilson_interval(flags: ArrayLike) -> tuple[float, float]:
    """Return the 95% Wilson score interval for the percentage of `flags` that are true."""
    count = np.size(flags)
    proportion = float(np.mean(np.asarray(flags)))
    z = _Z_SCORE_95_PERCENT
    center = proportion + z**2 / (2 * count)
    half_width = z * math.sqrt(proportion * (1 - proportion) / count + z**2 / (4 * count**2))
    scale = 100 / (1 + z**2 / count)
    return max((center - half_width) * scale, 0), min((center + half_width) * scale, 100)


def is_significantly_worse(group_successes: Sequence[bool], all_successes: Sequence[bool]) -> bool:
    """Return True if a group fails significantly more often than the whole population.

    This is a one-sided exact binomial test. When failures are rare, a normal approximation would
    report a single failure as significant.
    """
    failure_rate = all_successes.count(False) / len(all_successes)
    probability_by_failure_count = np.ones(1)
    for _ in group_successes:
        probability_by_failure_count = np.convolve(
            probability_by_failure_count, (1 - failure_rate, failure_rate)
        )
    p_value = probability_by_failure_count[group_successes.count(False) :].sum()
    return bool(p_value < _SIGNIFICANCE_LEVEL)


def compute_hit_rates(
    errors: ArrayLike, thresholds: Sequence[float] = ERROR_THRESHOLDS_EYE_DISTANCES
) -> dict[str, list[float]]:
    """Return the percentage of faces within each threshold, for each of `EYE_REDUCTIONS`.

    `errors` has the shape (faces, 2).
    """
    error_pairs = np.asarray(errors)
    reductions = (error_pairs.max(axis=1), error_pairs.mean(axis=1), error_pairs.min(axis=1))
    return {
        name: [compute_percentage(face_errors <= threshold) for threshold in thresholds]
        for name, face_errors in zip(EYE_REDUCTIONS, reductions, strict=True)
    }


def summarize_errors(errors: ArrayLike) -> dict[str, float]:
    """Return the accuracy figures that a model manifest stores, from (faces, 2) `errors`.

    They are the face count, the percentage of faces detected, and the worst eye's hit rates.
    """
    error_pairs = np.asarray(errors)
    worst_eye_rates = zip(
        ERROR_THRESHOLDS_EYE_DISTANCES, compute_hit_rates(error_pairs)["worst"], strict=True
    )
    return {
        "faces": len(error_pairs),
        "found": compute_percentage(np.isfinite(error_pairs[:, 0])),
        **{f"e<={threshold:g}": rate for threshold, rate in worst_eye_rates},
    }


def compute_calibration_error(confidences: ArrayLike, hits: ArrayLike) -> float:
    """Return the expected calibration error (ECE), over equal-width bins of confidence."""
    probabilities = np.asarray(confidences, float)
    bin_indices = (probabilities * _CALIBRATION_BIN_COUNT).astype(int)
    bin_indices = np.minimum(bin_indices, _CALIBRATION_BIN_COUNT - 1)
    residual_sums = np.bincount(bin_indices, weights=probabilities - np.asarray(hits))
    return float(abs(residual_sums).sum() / len(probabilities))
