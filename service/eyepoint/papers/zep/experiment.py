"""Section 4 of the ZEP paper: classifying crops of held-out people, and localizing on BioID.

A single point is a complex number x + iy, in pixels of the 300x300 face.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from tqdm import tqdm

from eyepoint.datasets.discovery import read_dataset, split_records
from eyepoint.datasets.metrics import compute_percentage
from eyepoint.imaging.geometry import Side
from eyepoint.localization.zep import compute_centroid, find_largest_region
from eyepoint.papers.filters import compute_gaussian_target
from eyepoint.papers.squares import FaceSquares, ResultTable, read_face_squares
from eyepoint.papers.zep import changes, steps
from eyepoint.papers.zep.samples import (
    SamplingRadii,
    WindowSamples,
    mirror_points,
    sample_modified_windows,
    sample_windows,
    simulate_face_squares,
)
from eyepoint.papers.zep.steps import FACE_SIDE, MAX_POSITIVE_OFFSET_PIXELS, WINDOW_SIZE

_PUBLISHED_HIT_RATES = [57.13, 88.97, 98.48]  # Table 1.
_PUBLISHED_DETECTION_PERCENT = 91.0
_PUBLISHED_FALSE_POSITIVE_PERCENT = 13.24
CLASSIFICATION_HEADER = [
    "detected",
    "false positives",
    f"detected at {_PUBLISHED_FALSE_POSITIVE_PERCENT}",
]

_AS_WRITTEN = "as written"
_RADII_BY_VARIANT = {
    _AS_WRITTEN: SamplingRadii(MAX_POSITIVE_OFFSET_PIXELS, MAX_POSITIVE_OFFSET_PIXELS, 45),
    "negatives 18 to 26 px away": SamplingRadii(MAX_POSITIVE_OFFSET_PIXELS, 18, 26),
    "negatives 27 to 45 px away": SamplingRadii(MAX_POSITIVE_OFFSET_PIXELS, 27, 45),
    "18 px as the positives' whole range; negatives 9 to 26": SamplingRadii(9, 9, 26),
    "18 px as the positives' whole range; negatives 18 to 45": SamplingRadii(9, 18, 45),
}
"""Interpretations of the paper's description of its training windows."""
_DISTANT_NEGATIVE_RADII = _RADII_BY_VARIANT[_AS_WRITTEN]._replace(max_negative=90)
"""The negatives reach as far as they can without including the other eye."""

_TRAINING_FACE_COUNT = 2500
_HELD_OUT_FACE_COUNT = 1000
_SEARCH_AREA_QUANTILES = (0.002, 0.998)  # Of the training labels, on each axis.
_POSITION_PRIOR_SIGMA = 2.0  # In standard deviations of the training labels.
_WINDOW_RADIUS = WINDOW_SIZE // 2
_WINDOW_CENTER = complex(WINDOW_SIZE, WINDOW_SIZE) / 2  # Relative to its top-left corner.

type FitPerceptron = Callable[[Tensor, Tensor], nn.Module]
"""Trains a perceptron on (m, 60) features and (m,) targets."""


class ExperimentResults(NamedTuple):
    classification: ResultTable
    """The columns are those of `CLASSIFICATION_HEADER`."""
    localization: ResultTable
    """The columns are the hit rates at `ERROR_THRESHOLDS`."""


class _SearchArea(NamedTuple):
    """The inclusive range of columns and rows in which windows are centered."""

    left: int
    right: int
    top: int
    bottom: int

    def mirror_horizontally(self) -> _SearchArea:
        last_column = FACE_SIDE - 1
        return self._replace(left=last_column - self.right, right=last_column - self.left)

    def crop_patch(self, face: Tensor) -> Tensor:
        """Return the part of a (..., 300, 300) face that the area's windows cover."""
        rows = slice(self.top - _WINDOW_RADIUS, self.bottom + _WINDOW_RADIUS + 1)
        columns = slice(self.left - _WINDOW_RADIUS, self.right + _WINDOW_RADIUS + 1)
        return face[..., rows, columns]

    @property
    def patch_origin(self) -> complex:
        """The top-left corner of the patch that `crop_patch` returns."""
        return complex(self.left - _WINDOW_RADIUS, self.top - _WINDOW_RADIUS)

    @property
    def first_center(self) -> complex:
        """The center of the top-left window."""
        return self.patch_origin + _WINDOW_CENTER


_PUBLISHED_AREA = _SearchArea(steps.SEARCH_COLUMNS[0], FACE_SIDE // 2 - 1, *steps.SEARCH_ROWS)
"""The half of the paper's search area that contains the right eye."""


def run_experiment(
    bioid_directory: Path, training_directories: Sequence[Path], fit_perceptron: FitPerceptron
) -> ExperimentResults:
    """Train a perceptron for each variant, and run both of the paper's tests."""
    torch.set_num_threads(1)  # The operations are too small to gain from more threads.
    torch.manual_seed(0)
    records = split_records(
        [record for path in training_directories for record in read_dataset(path)]
    )
    training = simulate_face_squares(records["train"], _TRAINING_FACE_COUNT)
    held_out = simulate_face_squares(records["validation"], _HELD_OUT_FACE_COUNT)
    perceptrons = {
        variant: fit_perceptron(*sample_windows(training, radii))
        for variant, radii in _RADII_BY_VARIANT.items()
    }
    classification = _evaluate_classification(perceptrons, held_out)
    modified_samples = sample_modified_windows(training, _RADII_BY_VARIANT[_AS_WRITTEN])
    modified_perceptron = fit_perceptron(*modified_samples)
    bioid = read_face_squares(bioid_directory, FACE_SIDE)
    localization = _evaluate_localization(perceptrons, modified_perceptron, bioid, training.eyes)
    return ExperimentResults(classification, localization)


def _evaluate_classification(
    perceptrons: dict[str, nn.Module], squares: FaceSquares
) -> ResultTable:
    """The paper's first test: classify eye and non-eye crops, sampled as in training."""
    table = {
        "published": [
            _PUBLISHED_DETECTION_PERCENT,
            _PUBLISHED_FALSE_POSITIVE_PERCENT,
            _PUBLISHED_DETECTION_PERCENT,
        ]
    }
    for variant, radii in _RADII_BY_VARIANT.items():
        samples = sample_windows(squares, radii)
        table[variant] = _compute_detection_rates(perceptrons[variant], samples)
    table["as written, tested on non-eyes up to 90 px away"] = _compute_detection_rates(
        perceptrons[_AS_WRITTEN], sample_windows(squares, _DISTANT_NEGATIVE_RADII)
    )
    return table


def _compute_detection_rates(perceptron: nn.Module, samples: WindowSamples) -> list[float]:
    """Return the percentages under `CLASSIFICATION_HEADER`.

    They are the detection and false positive rates at `SCORE_THRESHOLD`, and the detection rate
    at the threshold that gives the paper's false positive rate.
    """
    scores = perceptron(samples.features)[:, 0].sigmoid()
    positive_scores = scores[samples.targets == 1]
    negative_scores = scores[samples.targets == 0]
    matched_threshold = negative_scores.quantile(1 - _PUBLISHED_FALSE_POSITIVE_PERCENT / 100)
    return [
        compute_percentage((positive_scores > steps.SCORE_THRESHOLD).numpy()),
        compute_percentage((negative_scores > steps.SCORE_THRESHOLD).numpy()),
        compute_percentage((positive_scores > matched_threshold).numpy()),
    ]


def _evaluate_localization(
    perceptrons: dict[str, nn.Module],
    modified_perceptron: nn.Module,
    squares: FaceSquares,
    training_eyes: Tensor,
) -> ResultTable:
    """The paper's second test: scan each face for its eyes. `training_eyes` is (n, 2 eyes, 2)."""
    right_eye_labels = torch.cat((training_eyes[:, 0], mirror_points(training_eyes[:, 1])))
    learned_area = _fit_search_area(right_eye_labels)
    predictions: dict[str, list[complex]] = defaultdict(list)
    for image in tqdm(squares.images.split(1), "testing"):
        face = image.float()
        for side in Side:
            for variant, point in _localize_as_published(perceptrons, face, side, learned_area):
                predictions[variant].append(point)
            for variant, point in _localize_with_changes(
                modified_perceptron, face, side, learned_area, right_eye_labels
            ):
                predictions[variant].append(point)
    table = {
        "published": _PUBLISHED_HIT_RATES,
        "a constant guess": squares.compute_hit_rates(training_eyes.mean(0)),
    }
    for variant, points in predictions.items():
        predicted_eyes = torch.view_as_real(torch.tensor(points)).view(-1, 2, 2)
        table[variant] = squares.compute_hit_rates(predicted_eyes)
    return table


def _fit_search_area(labels: Tensor) -> _SearchArea:
    """Return the bounding box of nearly all (m, 2) labels, with its windows inside the face."""
    corners = labels.quantile(torch.tensor(_SEARCH_AREA_QUANTILES), 0)
    (left, top), (right, bottom) = corners.long().tolist()
    return _SearchArea(max(left, _WINDOW_RADIUS), right, max(top, _WINDOW_RADIUS), bottom)


def _localize_as_published(
    perceptrons: dict[str, nn.Module], face: Tensor, side: Side, learned_area: _SearchArea
) -> Iterator[tuple[str, complex]]:
    """Yield each variant that uses the paper's features, and its prediction for one eye.

    `face` is (1, 1, 300, 300), and `learned_area` is that of the right eye.
    """
    published_area = _PUBLISHED_AREA
    if side == Side.LEFT:
        published_area = published_area.mirror_horizontally()
        learned_area = learned_area.mirror_horizontally()

    features = steps.compute_zep_features(published_area.crop_patch(face)[:, 0])[0]
    scores_by_variant = {
        variant: _score_largest_region(perceptron, features)
        for variant, perceptron in perceptrons.items()
    }
    for variant, scores in scores_by_variant.items():
        yield variant, published_area.first_center + compute_centroid(scores > 0, 1)
    scores = scores_by_variant[_AS_WRITTEN]
    yield "the center weighted by score", published_area.first_center + compute_centroid(scores, 1)

    features = steps.compute_zep_features(
        learned_area.crop_patch(face)[:, 0], changes.STRIDE_PIXELS
    )[0]
    scores = _score_largest_region(perceptrons[_AS_WRITTEN], features)
    point = learned_area.first_center + compute_centroid(scores > 0, changes.STRIDE_PIXELS)
    yield "+ search area from the training labels, every fourth pixel", point


def _score_largest_region(perceptron: nn.Module, features: Tensor) -> NDArray[np.float32]:
    """Map (rows, columns, 60) features to scores that are zero outside the largest region."""
    scores: NDArray[np.float32] = perceptron(features)[..., 0].sigmoid().numpy()
    return scores * find_largest_region(scores, steps.SCORE_THRESHOLD)


def _localize_with_changes(
    perceptron: nn.Module, face: Tensor, side: Side, area: _SearchArea, labels: Tensor
) -> Iterator[tuple[str, complex]]:
    """Yield each variant that uses the dark-spot filter, and its prediction for one eye.

    `face` is (1, 1, 300, 300). `area` and the (m, 2) training `labels` are those of the right
    eye. For the left eye, the face is mirrored and the prediction is mirrored back.
    """
    is_mirrored = side == Side.LEFT
    patch = area.crop_patch(face.flip(3) if is_mirrored else face)
    features = steps.compute_zep_features(
        changes.filter_dark_spots(patch)[:, 0], changes.STRIDE_PIXELS
    )
    # The square root widens the region, so that its center can fall between scanned windows.
    scores = perceptron(features)[0, ..., 0].sigmoid().sqrt()

    center_slice = slice(_WINDOW_RADIUS, -_WINDOW_RADIUS, changes.STRIDE_PIXELS)
    darkness_weights = changes.compute_darkness_weights(
        patch, changes.DARKNESS_SIGMA_PIXELS, center_slice
    )[0]
    centers = changes.compute_window_centers(patch.shape[2], patch.shape[3], center_slice)
    centers += torch.tensor((area.patch_origin.real, area.patch_origin.imag))
    position_prior = compute_gaussian_target(
        (centers - labels.mean(0)) / labels.std(0), _POSITION_PRIOR_SIGMA
    )

    scores_by_variant = {
        "+ left eye mirrored, dark-spot filter, graded target, weighted center": scores,
        "+ darkness weighting": scores * darkness_weights,
        "+ a Gaussian prior on the position": scores * darkness_weights * position_prior,
    }
    for variant, weighted_scores in scores_by_variant.items():
        region_scores = weighted_scores.numpy() * find_largest_region(weighted_scores.numpy(), 0)
        point = area.first_center + compute_centroid(region_scores, changes.STRIDE_PIXELS)
        yield variant, FACE_SIDE - point.conjugate() if is_mirrored else point
