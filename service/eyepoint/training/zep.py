"""Trains the `zep` localizer, and the perceptron for reproducing the paper's experiment.

A perceptron scores sliding windows from zero-crossing encoded projections (ZEP) of the iris
filter's response. Pixels are those of the `zep` patch.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from eyepoint.datasets.dataset import Dataset
from eyepoint.detection.refinement_network import RefinementNetwork
from eyepoint.localization.zep import MIN_FRACTION_OF_PEAK
from eyepoint.papers.filters import apply_gaussian_blur, compute_gaussian_target, erode_3x3
from eyepoint.papers.zep import changes
from eyepoint.papers.zep import steps as zep
from eyepoint.training.export.onnx_export import TrainedModel, export_onnx
from eyepoint.training.export.onnx_import import load_onnx_weights
from eyepoint.training.iris_filter import IrisFilter
from eyepoint.training.loop import RunConfig, create_index_sampler, train_model
from eyepoint.training.networks.layers import TensorDict, to_xy
from eyepoint.training.patch_specs import ZEP_DOWNSCALE_FACTOR, ZEP_PATCH
from eyepoint.training.patches import extract_patches, get_eye_targets
from eyepoint.training.trainer import FINE_TUNE_LR_FRACTION

_WINDOW_PIXELS = 17  # A window slightly larger than the iris localizes it best.
_STRIDE_PIXELS = changes.STRIDE_PIXELS // ZEP_DOWNSCALE_FACTOR
_SCAN_RADIUS_PIXELS = 8
_SCAN_RANGE = slice(
    ZEP_PATCH.width // 2 - _SCAN_RADIUS_PIXELS,
    ZEP_PATCH.width // 2 + _SCAN_RADIUS_PIXELS + 1,
    _STRIDE_PIXELS,
)
_WINDOW_CENTERS = changes.compute_window_centers(ZEP_PATCH.height, ZEP_PATCH.width, _SCAN_RANGE)
"""(rows, columns, 2) x and y."""
_PRIOR_SIGMA_PIXELS = 7.5
_DARKNESS_SIGMA_PIXELS = changes.DARKNESS_SIGMA_PIXELS / ZEP_DOWNSCALE_FACTOR
_SMOOTHING_SIGMA_WINDOWS = 0.8
_SCORE_EPSILON = 1e-6
_MIN_SCORE = 0.05  # The paper uses 0.5, but the window weights reduce these scores.

# Without this jitter, the model learns to return the detector's estimate.
_CENTER_JITTER_STD_EYE_DISTANCES = 0.04
_FEATURE_CHUNK_PATCHES = 32
_WEIGHT_CHUNK_PATCHES = 256
_FEATURE_STD_EPSILON = 0.02

_FACES_PER_STEP = 1.5
_BATCH_PATCHES = 48
_LEARNING_RATE = 0.02
_WEIGHT_DECAY = 0.001
_TARGET_SIGMA_PIXELS = changes.TARGET_SIGMA_PIXELS / ZEP_DOWNSCALE_FACTOR
_DISTANCE_LOSS_WEIGHT = 2.0  # Per pixel of error, relative to the windows' cross-entropy.
_DISTANCE_EPSILON_SQUARED_PIXELS = 0.25
_SOFT_THRESHOLD_SHARPNESS = 20.0

_EXPERIMENT_STEP_COUNT = 4000
_EXPERIMENT_BATCH_WINDOWS = 1024


class ZepModel(nn.Module):
    """Maps (n, 1, h, w) patches to (n, rows, columns) window `scores`."""

    def __init__(self, moment_orders: int) -> None:
        super().__init__()
        self.iris_filter = IrisFilter(ZEP_PATCH.width, _WINDOW_PIXELS + 2 * _SCAN_RADIUS_PIXELS)
        self.moment_orders = moment_orders
        self.perceptron = zep.build_perceptron(moment_orders)
        center_offsets = _WINDOW_CENTERS - torch.tensor(to_xy(ZEP_PATCH.center))
        self.prior = compute_gaussian_target(center_offsets, _PRIOR_SIGMA_PIXELS)

    def extract_features(self, eroded: Tensor) -> Tensor:
        """Return (n, rows, columns, features) for the perceptron."""
        response = self.iris_filter(eroded)
        return zep.compute_zep_features(
            response, _STRIDE_PIXELS, self.moment_orders, _WINDOW_PIXELS
        )

    def compute_window_weights(self, eroded: Tensor) -> Tensor:
        """Return (n, rows, columns) weights that favor dark windows near the patch center."""
        return (
            changes.compute_darkness_weights(eroded, _DARKNESS_SIGMA_PIXELS, _SCAN_RANGE)
            * self.prior
        )

    def forward(self, patches: Tensor) -> TensorDict:
        eroded = erode_3x3(patches.float())  # Erosion removes glints from the pupil.
        logits = self.perceptron(self.extract_features(eroded))[..., 0]
        return {"scores": _compute_scores(logits, self.compute_window_weights(eroded))}


def _compute_scores(logits: Tensor, window_weights: Tensor) -> Tensor:
    # The square root widens the peak, so that its centroid can fall between window centers.
    scores = (logits.sigmoid() + _SCORE_EPSILON**2).sqrt() * window_weights + _SCORE_EPSILON
    # Zero crossings appear and vanish between adjacent windows, which would fragment the peak.
    return apply_gaussian_blur(scores, _SMOOTHING_SIGMA_WINDOWS)


def train(
    dataset: Dataset,
    run: RunConfig,
    refinement_network: RefinementNetwork,
    moment_orders: int | None,
    bundled_onnx: bytes | None,
) -> TrainedModel:
    """Fine-tune the perceptron of `bundled_onnx`, or fit the iris filter too if it is None.

    `run.step_count` is the number of faces to sample. `moment_orders` is 2 by default, as in the
    paper. 3 adds skewness projections, and 4 adds kurtosis.
    """
    model = ZepModel(moment_orders or zep.ORDER_COUNT)
    eroded, labels = _sample_eroded_patches(dataset, run, refinement_network)
    if bundled_onnx:
        load_onnx_weights(model, bundled_onnx)
    else:
        model.iris_filter.fit(eroded, labels)
    # Only the perceptron is trained by gradient descent, so its inputs are computed once.
    features = torch.cat(
        [model.extract_features(chunk.float()) for chunk in eroded.split(_FEATURE_CHUNK_PATCHES)]
    )
    window_weights = torch.cat(
        [
            model.compute_window_weights(chunk.float())
            for chunk in eroded.split(_WEIGHT_CHUNK_PATCHES)
        ]
    )

    def compute_loss(logits: Tensor, indices: Tensor) -> Tensor:
        return _compute_localization_loss(logits, window_weights[indices], labels[indices])

    step_count = round(run.step_count / _FACES_PER_STEP)
    perceptron_run = RunConfig(step_count, run.seed, batch_size=_BATCH_PATCHES)
    _fit_perceptron(
        model.perceptron, features, compute_loss, perceptron_run, is_fine_tuning=bool(bundled_onnx)
    )
    graph = export_onnx(model, ZEP_PATCH.height, ZEP_PATCH.width)
    return TrainedModel(graph, ZEP_PATCH, _STRIDE_PIXELS, thresholds={"least_score": _MIN_SCORE})


def _sample_eroded_patches(
    dataset: Dataset, run: RunConfig, refinement_network: RefinementNetwork
) -> tuple[Tensor, Tensor]:
    """Return (n, 1, h, w) uint8 eye patches after 3x3 erosion, and their (n, 2) labels."""
    chunks = list(
        extract_patches(
            dataset.sample_faces(run.step_count, run.numpy_rng),
            get_eye_targets,
            ZEP_PATCH,
            refinement_network,
            run.python_rng,
            jitter_std=_CENTER_JITTER_STD_EYE_DISTANCES,
        )
    )
    eroded = torch.cat([erode_3x3(chunk.patches.float()).byte() for chunk in chunks])
    return eroded, torch.cat([chunk.labels for chunk in chunks])


def _compute_localization_loss(logits: Tensor, window_weights: Tensor, labels: Tensor) -> Tensor:
    """Return the windows' cross-entropy to a Gaussian target, plus the centroid's distance."""
    targets = compute_gaussian_target(_WINDOW_CENTERS - labels[:, None, None], _TARGET_SIGMA_PIXELS)
    scores = _compute_scores(logits, window_weights)
    centroids = _compute_soft_centroid(scores.flatten(1), _WINDOW_CENTERS.flatten(0, 1))
    distances = ((centroids - labels).square().sum(1) + _DISTANCE_EPSILON_SQUARED_PIXELS).sqrt()
    cross_entropy = binary_cross_entropy_with_logits(logits, targets)
    return cross_entropy + _DISTANCE_LOSS_WEIGHT * distances.mean()


def _compute_soft_centroid(scores: Tensor, centers: Tensor) -> Tensor:
    """Return the (n, 2) centroid of the (n, windows) scores that are near their maximum.

    It approximates inference, with a sigmoid replacing the threshold so that it has a gradient.
    """
    relative_scores = scores / scores.amax(1, keepdim=True)
    weights = (
        scores * ((relative_scores - MIN_FRACTION_OF_PEAK) * _SOFT_THRESHOLD_SHARPNESS).sigmoid()
    )
    return weights @ centers / weights.sum(1, keepdim=True)


def fit_paper_perceptron(features: Tensor, targets: Tensor) -> nn.Module:
    """Return a perceptron that maps (m, features) to logits of the (m,) `targets`."""

    def compute_loss(logits: Tensor, indices: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(logits, targets[indices])

    # Creating the run seeds the generator, so it must precede the weight initialization.
    run = RunConfig(_EXPERIMENT_STEP_COUNT, seed=0, batch_size=_EXPERIMENT_BATCH_WINDOWS)
    perceptron = zep.build_perceptron()
    _fit_perceptron(perceptron, features, compute_loss, run, is_fine_tuning=False)
    return perceptron


def _fit_perceptron(
    perceptron: nn.Sequential,
    features: Tensor,
    compute_loss: Callable[[Tensor, Tensor], Tensor],
    run: RunConfig,
    *,
    is_fine_tuning: bool,
) -> None:
    """Train on standardized features, then fold the standardization into the first layer.

    `features` is (n, ..., features) and is standardized in place. `compute_loss` takes a batch's
    logits and its indices along the first axis of `features`.
    """
    first_layer = perceptron[0]
    assert isinstance(first_layer, nn.Linear)
    feature_rows = features.flatten(0, -2)
    mean = feature_rows.mean(0)
    std = feature_rows.std(0) + _FEATURE_STD_EPSILON
    features.sub_(mean).div_(std)
    if is_fine_tuning:  # The existing weights take raw features, so adapt them first.
        first_layer.bias.data += first_layer.weight.data @ mean
        first_layer.weight.data *= std

    def compute_batch_loss(batch: TensorDict) -> Tensor:
        indices = batch["indices"]
        return compute_loss(perceptron(features[indices])[..., 0], indices)

    train_model(
        perceptron,
        create_index_sampler(len(features)),
        compute_batch_loss,
        run,
        features.device,
        learning_rate=_LEARNING_RATE * (FINE_TUNE_LR_FRACTION if is_fine_tuning else 1),
        weight_decay=_WEIGHT_DECAY,
    )
    first_layer.weight.data /= std
    first_layer.bias.data -= first_layer.weight.data @ mean
    perceptron.requires_grad_(False)
