"""Section 3 of the IPD paper: 10-fold cross-validation on BioID, as written and with changes."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from eyepoint.papers.ipd import steps
from eyepoint.papers.ipd.roi_moments import crop_to_rois, sum_training_moments
from eyepoint.papers.ipd.steps import BLOCK_SIZE, FACE_SIDE, CosineScorer, Moments
from eyepoint.papers.squares import ResultTable, read_face_squares

_PUBLISHED_HIT_RATES = [88.3, 92.7, 98.9]  # Table 1.
_FOLD_COUNT = 10

# The remaining parameters are for the changes that are not in the paper.
# A label with a larger Mahalanobis distance belongs to a square that missed the face.
_MAX_INLIER_SIGMAS = 4.0
# These two apply to scores that are scaled so that the mean peak score is 1.
_POSITION_PRIOR_WEIGHT = 0.05
_CENTROID_SHARPNESS = 8.0
_CENTROID_RADIUS_PIXELS = 2.9

_PADDING_PIXELS = BLOCK_SIZE // 2  # Makes every pixel of the face the center of a block.
_PIXEL_CENTERS = steps.compute_block_centers(FACE_SIDE, FACE_SIDE) - _PADDING_PIXELS
"""(100, 100, 2). An ROI is a (100, 100) mask over these points."""


class _FoldPrediction(NamedTuple):
    variant: str
    face_indices: Tensor
    """(m,): the faces of the test fold."""
    points: Tensor
    """(m, 2): the predicted center of one eye in each of those faces."""


def run_experiment(bioid_directory: Path) -> ResultTable:
    """Return the published hit rates, and those of each variant under cross-validation."""
    squares = read_face_squares(bioid_directory, FACE_SIDE)
    faces = torch.nn.functional.pad(
        steps.normalize_illumination(squares.images), (_PADDING_PIXELS,) * 4
    )
    permutation = torch.randperm(len(faces), generator=torch.Generator().manual_seed(0))
    folds = [permutation[fold_index::_FOLD_COUNT] for fold_index in range(_FOLD_COUNT)]
    predictions: dict[str, Tensor] = defaultdict(lambda: torch.zeros_like(squares.eyes))
    for eye_index, labels in enumerate(squares.eyes.unbind(1)):
        for variant, face_indices, points in _cross_validate(faces, labels, folds):
            predictions[variant][face_indices, eye_index] = points
    hit_rates = {variant: squares.compute_hit_rates(eyes) for variant, eyes in predictions.items()}
    return {"published": _PUBLISHED_HIT_RATES} | hit_rates


def _cross_validate(
    faces: Tensor, labels: Tensor, folds: list[Tensor]
) -> Iterator[_FoldPrediction]:
    """Test every variant on every fold, for one eye.

    `faces` is (n, 1, 126, 126), normalized and padded. `labels` is (n, 2). Each fold is a tensor
    of face indices.
    """
    training_labels = [
        labels[torch.cat(folds[:fold_index] + folds[fold_index + 1 :])]
        for fold_index in range(_FOLD_COUNT)
    ]
    inlier_labels = [_remove_outliers(fold_labels) for fold_labels in training_labels]
    # Each fold has two ROIs: the paper's, and one that is fitted without the outliers.
    rois = torch.stack((_compute_rois(training_labels), _compute_rois(inlier_labels)), 1)
    scorers_by_fold = _train_scorers(faces, labels, folds, rois)

    for fold_index, (scorer, inlier_scorer) in enumerate(scorers_by_fold):
        fold = folds[fold_index]
        roi, inlier_roi = rois[fold_index]
        scores = _score_roi(scorer, faces[fold], roi)
        yield _FoldPrediction("as written", fold, steps.find_peak(scores, _PIXEL_CENTERS[roi]))

        centers = _PIXEL_CENTERS[inlier_roi]
        scores = _score_roi(inlier_scorer, faces[fold], inlier_roi)
        peaks = steps.find_peak(scores, centers)
        yield _FoldPrediction("+ stray squares left out of the ellipse", fold, peaks)

        # The scale of the scores is estimated on one of the training folds.
        training_scores = _score_roi(inlier_scorer, faces[folds[fold_index - 1]], inlier_roi)
        mean_peak_score = training_scores.amax(1).mean()
        distances = steps.compute_mahalanobis_distance(inlier_labels[fold_index], centers)
        scores = scores / mean_peak_score - _POSITION_PRIOR_WEIGHT * distances.square() / 2
        peaks = steps.find_peak(scores, centers)
        yield _FoldPrediction("+ a Gaussian prior on the position", fold, peaks)

        centroids = steps.compute_centroid(
            scores, centers, peaks, _CENTROID_SHARPNESS, _CENTROID_RADIUS_PIXELS
        )
        yield _FoldPrediction("+ the centroid of the peak", fold, centroids)


def _remove_outliers(labels: Tensor) -> Tensor:
    return labels[steps.compute_mahalanobis_distance(labels, labels) < _MAX_INLIER_SIGMAS]


def _compute_rois(labels_by_fold: list[Tensor]) -> Tensor:
    return torch.stack(
        [steps.compute_roi_mask(labels, _PIXEL_CENTERS) for labels in labels_by_fold]
    )


def _train_scorers(
    faces: Tensor, labels: Tensor, folds: list[Tensor], rois: Tensor
) -> Iterator[list[CosineScorer]]:
    """For each test fold, train a detector for each of its ROIs on the other folds.

    `rois` is (fold_count, roi_count, 100, 100).
    """
    positives_by_fold = [_sum_positive_moments(faces[fold], labels[fold]) for fold in folds]
    all_positives = sum(positives_by_fold, Moments.create_empty())
    moments_by_fold = tqdm(sum_training_moments(faces, folds, rois), "folds", len(folds))
    for test_positives, moments_by_roi in zip(positives_by_fold, moments_by_fold, strict=True):
        positives = all_positives - test_positives
        yield [_train_scorer(positives, roi_moments) for roi_moments in moments_by_roi]


def _train_scorer(positives: Moments, roi_moments: Moments) -> CosineScorer:
    """Section 3: every block of the ROI that is not a positive is a negative."""
    prior = positives.count / roi_moments.count
    weights = steps.solve_detector(positives, roi_moments - positives, roi_moments.mean, prior)
    return CosineScorer(weights.float()[None, None], roi_moments.mean.float())


def _sum_positive_moments(faces: Tensor, labels: Tensor) -> Moments:
    is_positive = steps.is_positive(_PIXEL_CENTERS - labels[:, None, None])
    face_indices, rows, columns = is_positive.nonzero().unbind(1)
    return Moments.from_samples(steps.extract_blocks(faces, face_indices, rows, columns))


def _score_roi(scorer: CosineScorer, faces: Tensor, roi: Tensor) -> Tensor:
    """Return the (n, roi_pixel_count) cosines. Only the ROI's bounding box is scanned."""
    cropped_faces, cropped_roi = crop_to_rois(faces, roi)
    scores: Tensor = scorer(cropped_faces)
    return scores[:, 0, cropped_roi]
