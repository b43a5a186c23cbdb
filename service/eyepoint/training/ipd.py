"""Trains the `ipd` localizer, a bank of inner product detectors (Araujo et al., 2014).

1. k-means clusters the patches by their appearance around the label.
2. Least squares fits two detectors for each cluster: the paper's, against all negatives, and a
   second stage against the negatives near the label.
3. Gradient descent refines all detectors jointly. Fine-tuning performs only this step.

Pixels are those of the `ipd` patch.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from eyepoint.datasets.dataset import Dataset
from eyepoint.detection.refinement_network import RefinementNetwork
from eyepoint.papers.filters import apply_gaussian_blur, compute_gaussian_target, erode_3x3
from eyepoint.papers.ipd import steps as ipd
from eyepoint.papers.ipd.steps import BLOCK_SIZE, Moments
from eyepoint.training.export.onnx_export import TrainedModel, export_onnx
from eyepoint.training.export.onnx_import import read_layer_weights
from eyepoint.training.export.row_packed_conv import RowPackedConv
from eyepoint.training.loop import RunConfig, create_index_sampler, train_model
from eyepoint.training.networks.layers import TensorDict
from eyepoint.training.patch_specs import IPD_PATCH, LANDMARK_PATCH
from eyepoint.training.patches import extract_patches, get_eye_targets, get_landmark_targets


class _StageConfig(NamedTuple):
    positive_prior: float
    ridge_fraction: float
    """Added to the autocorrelation's diagonal, as a fraction of the diagonal's mean."""


_FIRST_STAGE = _StageConfig(positive_prior=0.03, ridge_fraction=0.01)
_SECOND_STAGE = _StageConfig(positive_prior=0.2, ridge_fraction=0.03)
_NEGATIVE_SAMPLE_FRACTION = 0.03
_NEAR_NEGATIVE_SAMPLE_FRACTION = 0.2
_NEAR_NEGATIVE_RADIUS_PIXELS = 4.5
_MOMENT_CHUNK_PATCHES = 500

# With the mean block this makes 8 filters, which `RowPackedConv` expands to its optimum of 32.
_MAX_CLUSTER_COUNT = 7
_MIN_PATCHES_PER_CLUSTER = 1000
_CLUSTER_WINDOW_SIGMA_PIXELS = 5
_KMEANS_ITERATIONS = 25

# Detectors are scaled to this mean peak score, so that the constants below suit any dataset.
_MEAN_PEAK_SCORE = 0.3
_PEAK_ESTIMATE_PATCHES = 500
_SOFTMAX_SHARPNESS = 35.0
_CENTROID_RADIUS_PIXELS = 7.0
_PEAK_RADIUS_PIXELS = 2.9
_EXCLUSION_PENALTY = 10.0  # Exceeds any difference between two scores.
_OUTPUT_SCORE_GAIN = 10

# The position penalty is a function of the squared distance from the median label, divided by its
# median over the labels. It first grows logarithmically, so that a clear pupil can win from far
# away. Beyond `_LINEAR_PENALTY_START` it also grows linearly, as eyebrows and glasses lie there.
_LOG_PENALTY_WEIGHT = 0.048
_LOG_PENALTY_SCALE = 5.0
_LINEAR_PENALTY_START = 18.0
_LINEAR_PENALTY_WEIGHT = 0.016
_OUT_OF_REGION_PENALTY = 5.0
_REGION_NOISE_STD_PIXELS = 1.5  # Added to the labels that define the search region.

# Glint suppression limits each pixel to gain * (blurred local minimum) + offset.
_GLINT_LIMIT_SIGMA_PIXELS = 1.5
_GLINT_LIMIT_GAIN = 1.6
_GLINT_LIMIT_OFFSET_GRAY_LEVELS = 8.0

_GLINT_PROBABILITY = 0.25
_GLINT_OFFSET_STD_PIXELS = 3.5
_MIN_GLINT_RADIUS_PIXELS = 0.75
_MAX_GLINT_RADIUS_PIXELS = 3.7
_MAX_GLINT_GRAY_LEVELS = 250
_MIN_GLINT_EXPONENT = -30  # Avoids denormal numbers, which are slow.
_GLINT_CHUNK_PATCHES = 256

_FACES_PER_STEP = 16
_BATCH_PATCHES = 32
_LEARNING_RATE = 2e-4
_FINE_TUNE_LEARNING_RATE = 4e-5
_TARGET_SIGMA_PIXELS = 0.8
_MIN_TARGET_SUM = 1e-3
_DISTANCE_LOSS_WEIGHT = 20.0  # Per pixel of error, relative to the cross-entropy.
_DISTANCE_EPSILON_SQUARED_PIXELS = 0.1


class IpdModel(nn.Module):
    """Maps (n, 1, h, w) patches to the best `point` in pixels, its `score`, and `lead`.

    `lead` is the peak margin: the best score minus the best score outside the peak.
    """

    def __init__(self, detectors: ipd.CosineScorer, block_centers: Tensor, penalty: Tensor) -> None:
        """`block_centers` is (positions, 2). Scores are reduced by the (positions,) `penalty`."""
        super().__init__()
        self.detectors = detectors
        self.block_centers = block_centers
        self.penalty = penalty

    def compute_scores(self, normalized: Tensor) -> Tensor:
        """Return (n, positions): the maximum over clusters of the sum of both stages' cosines."""
        scores: Tensor = self.detectors(normalized).flatten(2).amax(1)
        return scores

    def forward(self, patches: Tensor) -> TensorDict:
        scores = self.compute_scores(_normalize_patches(patches)) - self.penalty
        peak = ipd.find_peak(scores, self.block_centers)
        is_outside_peak = ipd.is_outside_radius(self.block_centers, peak, _PEAK_RADIUS_PIXELS)
        best_score = scores.amax(1, keepdim=True)
        runner_up_score = (scores - ~is_outside_peak * _EXCLUSION_PENALTY).amax(1, keepdim=True)
        point = ipd.compute_centroid(
            scores, self.block_centers, peak, _SOFTMAX_SHARPNESS, _CENTROID_RADIUS_PIXELS
        )
        return {
            "point": point,
            "score": best_score * _OUTPUT_SCORE_GAIN,
            "lead": (best_score - runner_up_score) * _OUTPUT_SCORE_GAIN,
        }


def _normalize_patches(patches: Tensor) -> Tensor:
    """Suppress glints, then apply the paper's Tan-Triggs illumination normalization."""
    gray = patches.float()
    local_minimum = apply_gaussian_blur(erode_3x3(gray), _GLINT_LIMIT_SIGMA_PIXELS)
    limit = local_minimum * _GLINT_LIMIT_GAIN + _GLINT_LIMIT_OFFSET_GRAY_LEVELS
    return ipd.normalize_illumination(torch.minimum(gray, limit))


def train(
    dataset: Dataset,
    run: RunConfig,
    refinement_network: RefinementNetwork,
    landmark: str | None,
    bundled_onnx: bytes | None,
) -> TrainedModel:
    """Train a localizer for `landmark`, or for the pupils if it is None.

    It starts from `bundled_onnx` unless that is None. `run.step_count` is the number of faces to
    sample.
    """
    patch_spec, get_targets, center_offset = IPD_PATCH, get_eye_targets, None
    if landmark:
        patch_spec = LANDMARK_PATCH
        center_offset = _compute_median_offset(dataset, landmark)
        get_targets = partial(get_landmark_targets, landmark, center_offset)
    faces = dataset.sample_faces(run.step_count, run.numpy_rng)
    chunks = list(
        extract_patches(faces, get_targets, patch_spec, refinement_network, run.python_rng)
    )
    labels = torch.cat([chunk.labels for chunk in chunks])
    normalized = _augment_and_normalize(torch.cat([chunk.patches for chunk in chunks]), labels)

    center_grid = ipd.compute_block_centers(
        patch_spec.height - BLOCK_SIZE + 1, patch_spec.width - BLOCK_SIZE + 1
    )
    if bundled_onnx:
        detectors = _load_detectors(bundled_onnx)
    else:
        detectors = _fit_detectors(normalized, labels, center_grid, run.seed)
    block_centers = center_grid.flatten(0, 1)
    model = IpdModel(detectors, block_centers, _compute_position_penalty(labels, block_centers))
    if not bundled_onnx:
        _rescale_detectors(model, normalized, _MEAN_PEAK_SCORE)

    step_count = math.ceil(run.step_count / _FACES_PER_STEP)
    joint_run = RunConfig(step_count, run.seed, batch_size=_BATCH_PATCHES)
    learning_rate = _FINE_TUNE_LEARNING_RATE if bundled_onnx else _LEARNING_RATE
    _refine_detectors(model, normalized, labels, joint_run, learning_rate)

    detectors.correlate = RowPackedConv(detectors.correlate)
    graph = export_onnx(model, patch_spec.height, patch_spec.width)
    return TrainedModel(graph, patch_spec, offset=center_offset)


def _compute_median_offset(dataset: Dataset, landmark: str) -> complex:
    """Return the landmark's median position, in eye distances from the midpoint of the eyes."""
    offsets = np.array(
        [
            ((face.label.get_point(landmark) or 0) - face.eyes.midpoint) / face.eyes.eye_vector
            for face in dataset.faces
        ]
    )
    return complex(round(np.median(offsets.real), 4), round(np.median(offsets.imag), 4))


def _augment_and_normalize(patches: Tensor, labels: Tensor) -> Tensor:
    """Add glints and normalize, in chunks that bound the size of the intermediate tensors."""
    chunks = zip(
        patches.split(_GLINT_CHUNK_PATCHES), labels.split(_GLINT_CHUNK_PATCHES), strict=True
    )
    return torch.cat([_normalize_patches(_add_glints(*chunk)) for chunk in chunks])


def _add_glints(patches: Tensor, labels: Tensor) -> Tensor:
    """Add a Gaussian highlight near some labels. The data has too few reflections from glasses."""
    centers = labels + torch.randn_like(labels) * _GLINT_OFFSET_STD_PIXELS
    log_radius_range = (math.log(_MIN_GLINT_RADIUS_PIXELS), math.log(_MAX_GLINT_RADIUS_PIXELS))
    radii = torch.empty_like(labels).uniform_(*log_radius_range).exp()
    pixel_centers = torch.arange(patches.shape[2]) + 0.5  # The patches are square.
    distances = (pixel_centers - centers[..., None]) / radii[..., None]
    x_profile, y_profile = (-distances.square()).clamp(min=_MIN_GLINT_EXPONENT).exp().unbind(1)
    amplitude = torch.rand(len(labels), 1) * _MAX_GLINT_GRAY_LEVELS
    amplitude *= torch.rand(len(labels), 1) < _GLINT_PROBABILITY
    glints = (y_profile * amplitude)[:, None, :, None] * x_profile[:, None, None]
    return (patches + glints).clamp(max=255)


def _load_detectors(onnx_bytes: bytes) -> ipd.CosineScorer:
    """The graph must have `_MAX_CLUSTER_COUNT` clusters, as the bundled one does."""
    block_size = BLOCK_SIZE**2
    detectors = ipd.CosineScorer(
        torch.zeros(_MAX_CLUSTER_COUNT, 1, block_size), torch.zeros(block_size)
    )
    (packed_weights,) = read_layer_weights(onnx_bytes)
    detectors.correlate.load_state_dict(RowPackedConv.unpack_weights(packed_weights)._asdict())
    return detectors


def _fit_detectors(
    normalized: Tensor, labels: Tensor, center_grid: Tensor, seed: int
) -> ipd.CosineScorer:
    """Fit both stages of each cluster. `center_grid` is the (rows, columns, 2) block centers."""

    def accumulate_moments(
        patch_indices: Tensor, is_in_class: Callable[[Tensor], Tensor], sample_fraction: float
    ) -> Moments:
        """Sum over a random fraction of the blocks whose offset from the label is in the class."""
        moments = Moments.create_empty()
        for chunk in patch_indices.split(_MOMENT_CHUNK_PATCHES):
            is_member = is_in_class(center_grid - labels[chunk, None, None])
            is_sampled = is_member & (torch.rand(is_member.shape) < sample_fraction)
            chunk_indices, rows, columns = is_sampled.nonzero().T
            moments += Moments.from_samples(
                ipd.extract_blocks(normalized, chunk[chunk_indices], rows, columns)
            )
        return moments

    all_indices = torch.arange(len(normalized))
    negatives = accumulate_moments(all_indices, _is_negative, _NEGATIVE_SAMPLE_FRACTION)
    detectors = []
    for indices in tqdm(_cluster_patches(normalized, labels, seed), desc="detectors"):
        positives = accumulate_moments(indices, ipd.is_positive, sample_fraction=1)
        near_negatives = accumulate_moments(
            indices, _is_near_negative, _NEAR_NEGATIVE_SAMPLE_FRACTION
        )
        first_stage = ipd.solve_detector(positives, negatives, negatives.mean, *_FIRST_STAGE)
        second_stage = ipd.solve_detector(positives, near_negatives, negatives.mean, *_SECOND_STAGE)
        detectors.append(torch.stack((first_stage, second_stage)))
    return ipd.CosineScorer(torch.stack(detectors).float(), negatives.mean.float())


def _is_negative(offsets: Tensor) -> Tensor:
    return ~ipd.is_positive(offsets)


def _is_near_negative(offsets: Tensor) -> Tensor:
    return _is_negative(offsets) & (offsets.square().sum(-1) < _NEAR_NEGATIVE_RADIUS_PIXELS**2)


def _cluster_patches(normalized: Tensor, labels: Tensor, seed: int) -> list[Tensor]:
    """Return the patch indices of each k-means cluster of the blocks centered on the labels."""
    corners = (labels - BLOCK_SIZE / 2).round().long().clamp(0, normalized.shape[2] - BLOCK_SIZE)
    blocks = ipd.extract_blocks(
        normalized, torch.arange(len(normalized)), corners[:, 1], corners[:, 0]
    )
    offsets = torch.arange(BLOCK_SIZE) - BLOCK_SIZE // 2
    gaussian = (-(offsets**2) / (2 * _CLUSTER_WINDOW_SIGMA_PIXELS**2)).exp()
    descriptors = nn.functional.normalize(blocks * gaussian.outer(gaussian).flatten()).numpy()
    cluster_count = min(max(len(normalized) // _MIN_PATCHES_PER_CLUSTER, 1), _MAX_CLUSTER_COUNT)
    cv2.setRNGSeed(seed)
    _, assignments, _ = cv2.kmeans(
        descriptors,
        cluster_count,
        bestLabels=np.empty(0),
        criteria=(cv2.TERM_CRITERIA_MAX_ITER, _KMEANS_ITERATIONS, 0.0),
        attempts=1,
        flags=cv2.KMEANS_PP_CENTERS,
    )
    return [
        torch.from_numpy(np.flatnonzero(assignments == cluster)) for cluster in range(cluster_count)
    ]


def _compute_position_penalty(labels: Tensor, block_centers: Tensor) -> Tensor:
    """Return a (positions,) prior that favors the median label and excludes the far positions.

    The excluded positions are those outside the paper's elliptical search region.
    """
    median_label = labels.median(0).values
    median_squared_distance = max(float((labels - median_label).square().sum(1).median()), 1.0)
    relative_distance = (block_centers - median_label).square().sum(1) / median_squared_distance
    noisy_labels = labels + torch.randn_like(labels) * _REGION_NOISE_STD_PIXELS
    is_in_region = ipd.compute_roi_mask(noisy_labels, block_centers)
    log_term = _LOG_PENALTY_WEIGHT * (relative_distance / _LOG_PENALTY_SCALE).log1p()
    linear_term = _LINEAR_PENALTY_WEIGHT * (relative_distance - _LINEAR_PENALTY_START).clamp(min=0)
    return log_term + linear_term + ~is_in_region * _OUT_OF_REGION_PENALTY


def _refine_detectors(
    model: IpdModel, normalized: Tensor, labels: Tensor, run: RunConfig, learning_rate: float
) -> None:
    """Train all detectors jointly on the cross-entropy and distance of the softmax position.

    The loss omits the position penalty inside the search region, and the mean peak score is
    restored afterward. Otherwise the detectors would shrink and the penalty would dominate, so
    that the model returned the face detector's estimate.
    """
    initial_peak_score = _measure_mean_peak(model, normalized)
    is_outside = model.penalty >= _OUT_OF_REGION_PENALTY

    def compute_loss(batch: TensorDict) -> Tensor:
        indices = batch["indices"]
        scores = model.compute_scores(normalized[indices]) - is_outside * _OUT_OF_REGION_PENALTY
        logits = scores * _SOFTMAX_SHARPNESS
        offsets = model.block_centers - labels[indices, None]
        targets = compute_gaussian_target(offsets, _TARGET_SIGMA_PIXELS) * ~is_outside
        targets /= targets.sum(1, keepdim=True).clamp(min=_MIN_TARGET_SUM)
        expected_offsets = (logits.softmax(1)[..., None] * offsets).sum(1)
        distances = (expected_offsets.square().sum(1) + _DISTANCE_EPSILON_SQUARED_PIXELS).sqrt()
        cross_entropy = nn.functional.cross_entropy(logits, targets)
        return cross_entropy + _DISTANCE_LOSS_WEIGHT * distances.mean()

    for parameter in model.requires_grad_().parameters():
        parameter.register_hook(_zero_mean_block_gradient)
    train_model(
        model,
        create_index_sampler(len(labels)),
        compute_loss,
        run,
        labels.device,
        learning_rate=learning_rate,
        weight_decay=0,
    )
    model.requires_grad_(False)
    _rescale_detectors(model, normalized, initial_peak_score)


def _zero_mean_block_gradient(gradient: Tensor) -> Tensor:
    """The last filter and bias hold the mean block, a statistic that must not be trained."""
    return torch.cat((gradient[:-1], torch.zeros_like(gradient[-1:])))


def _measure_mean_peak(model: IpdModel, normalized: Tensor) -> float:
    return float(model.compute_scores(normalized[:_PEAK_ESTIMATE_PATCHES]).amax(1).mean())


def _rescale_detectors(model: IpdModel, normalized: Tensor, mean_peak_score: float) -> None:
    """Scale every filter except the mean block, so that the mean peak is `mean_peak_score`."""
    gain = mean_peak_score / _measure_mean_peak(model, normalized)
    for parameter in model.parameters():
        parameter[:-1] *= gain
