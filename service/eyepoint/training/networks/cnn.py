"""Trains `net`, the CNN that predicts the pupil, eye corners and eye state from one eye patch."""

import math
from functools import partial

import torch
from torch import Tensor

from eyepoint.datasets.dataset import FaceSample
from eyepoint.datasets.eye_states import has_sunglasses, is_closed
from eyepoint.imaging.geometry import PatchSpec, Side
from eyepoint.training import losses
from eyepoint.training.augmentation import heads, occlusions, photometric
from eyepoint.training.augmentation.canvas import BatchAffine, Canvas
from eyepoint.training.augmentation.labels import LabelTensors
from eyepoint.training.augmentation.sampler import DeviceDataset
from eyepoint.training.config import FINE_TUNE_LR_MULTIPLIERS
from eyepoint.training.export import quantization
from eyepoint.training.export.onnx_export import TrainedModel
from eyepoint.training.loop import RunConfig, SampleTask
from eyepoint.training.networks.layers import ConvSpec, PatchNetwork, TensorDict
from eyepoint.training.patch_specs import CNN_PATCH
from eyepoint.training.trainer import (
    OutputScale,
    Trainer,
    find_unlabeled_outputs,
    select_frozen_outputs,
)

_CONV_SPECS = [
    ConvSpec(16, stride=2, kernel_size=5),
    ConvSpec(16),
    ConvSpec(32, stride=2),
    ConvSpec(32),
    ConvSpec(64, stride=2),
    ConvSpec(64),
]
_LENGTH_UNIT_EYE_DISTANCES = 0.1
"""The unit of points and radii during training. Points are relative to the patch center."""
_INITIAL_OUTPUTS: dict[str, tuple[float, ...]] = {
    "point": (0, 0),
    "inner_corner": (2.0, 0),
    "outer_corner": (-2.2, 0),
    "openness": (0.3,),  # The gap between the eyelids divided by the eye's width.
    "iris_radius": (0.9,),
    "covered": (-2.0,),  # This and the next two are logits.
    "sunglasses": (0.0,),
    "closed": (-2.0,),
    "log_error": (-1.0,),  # The log of the expected error of `point`.
}
"""Each output with a typical value in training units, which initializes the head's bias."""

# Pupils agree better with people's labels if inference magnifies the eye slightly more than
# training did. The network then underestimates the eye's size by this factor, which export undoes.
_INFERENCE_PATCH = CNN_PATCH._replace(eye_distance=63)
_SIZE_UNDERESTIMATE_FACTOR = 0.968

_LEARNING_RATE = 4e-3
_WEIGHT_DECAY = 0.05
_LOSS_WEIGHTS = {
    "point": 2.5,
    "inner_corner": 0.3,
    "outer_corner": 0.3,
    "openness": 1.0,
    "iris_radius": 0.5,
    "covered": 0.6,
    "sunglasses": 0.3,
    "closed": 1.0,
}
_OCCLUDED_PUPIL_WEIGHT = 0.4
_OPENNESS_LOSS_UNIT = 0.2

_MIN_EYE_DISTANCE_PIXELS = 28  # The label of a smaller face is too imprecise to learn from.
_RARE_STATE_SAMPLING_WEIGHT = 2  # For sunglasses and closed eyes.
_UNCLEAR_FACE_SAMPLING_WEIGHT = 0.5

# Strong augmentation teaches robustness, and weaker augmentation at the end improves precision.
_FINAL_PHASE_PROGRESS = 0.75
_FINAL_PHASE_AUGMENTATION_STRENGTH = 0.5
# Standard deviations of the patch's misalignment, which simulates the detector's error.
_SHIFT_STD_EYE_DISTANCES = 0.032
_LARGE_SHIFT_STD_EYE_DISTANCES = 0.075
_LARGE_SHIFT_PROBABILITY = 0.3
_ROLL_AND_LOG_SCALE_STD = 0.065
_SKEW_STD = 0.06
_NOISE_GRAY_LEVELS = 9
_MAX_BLUR_EYE_DISTANCES = 0.045


def train(dataset: DeviceDataset, run: RunConfig, bundled_onnx: bytes | None) -> TrainedModel:
    """Fine-tune `bundled_onnx`, or train from scratch if it is None."""
    network = _build_network()
    # The bundled network's outputs are already scaled for `_INFERENCE_PATCH`.
    patch_spec = _INFERENCE_PATCH if bundled_onnx else CNN_PATCH
    trainer = _create_trainer(network, dataset.labels, patch_spec, bundled_onnx)
    sampling_weights = dataset.compute_sampling_weights(_compute_sampling_weight)
    generate_samples = partial(_generate_samples, dataset, sampling_weights, patch_spec)

    def create_task(sample_count: int, progress: float) -> SampleTask:
        return partial(generate_samples, sample_count, progress)

    def compute_loss(batch: TensorDict) -> Tensor:
        outputs, distillation_loss = trainer.forward(batch)
        return _compute_supervised_loss(outputs, batch) + distillation_loss

    trainer.fit(
        create_task,
        compute_loss,
        run,
        dataset.device,
        learning_rate=_LEARNING_RATE * (FINE_TUNE_LR_MULTIPLIERS["net"] if bundled_onnx else 1),
        weight_decay=_WEIGHT_DECAY,
    )
    calibration_batch = generate_samples(quantization.CALIBRATION_SAMPLE_COUNT, progress=1)
    return TrainedModel(
        quantization.export_int8(trainer.get_export_module(), calibration_batch["image"]),
        _INFERENCE_PATCH,
        # The log error that triggers a second inference pass. Calibration replaces the value.
        thresholds={"unsure": math.inf},
        columns=network.get_output_columns(),
    )


def _build_network() -> PatchNetwork:
    output_sizes = {name: len(values) for name, values in _INITIAL_OUTPUTS.items()}
    network = PatchNetwork(CNN_PATCH, _CONV_SPECS, output_sizes)
    assert network.head.bias is not None
    network.head.bias.data = torch.tensor(
        [value for values in _INITIAL_OUTPUTS.values() for value in values]
    )
    return network


def _create_trainer(
    network: PatchNetwork, labels: LabelTensors, patch_spec: PatchSpec, bundled_onnx: bytes | None
) -> Trainer:
    """At inference, points and radii are in patch pixels."""
    unit_pixels = _LENGTH_UNIT_EYE_DISTANCES * patch_spec.eye_distance
    size_gain = unit_pixels if bundled_onnx else unit_pixels / _SIZE_UNDERESTIMATE_FACTOR
    output_scales = {
        "point": OutputScale(unit_pixels, patch_spec.center),
        "inner_corner": OutputScale(size_gain, patch_spec.center),
        "outer_corner": OutputScale(size_gain, patch_spec.center),
        "iris_radius": OutputScale(size_gain),
    }
    unlabeled_outputs = find_unlabeled_outputs(
        inner_corner=labels.inner_corner,
        outer_corner=labels.outer_corner,
        closed=labels.closed,
        openness=labels.openness,
        iris_radius=labels.iris_radius,
    )
    if bundled_onnx:
        unlabeled_outputs |= select_frozen_outputs(labels)
    return Trainer(network, output_scales, unlabeled_outputs, bundled_onnx)


def _compute_sampling_weight(face: FaceSample) -> float:
    if face.label.is_rough or abs(face.roi.eye_vector) < _MIN_EYE_DISTANCE_PIXELS:
        return 0
    if has_sunglasses(face.label) or any(is_closed(face.label, side) for side in Side):
        return _RARE_STATE_SAMPLING_WEIGHT
    return 1 if face.label.has_reliable_pupils else _UNCLEAR_FACE_SAMPLING_WEIGHT


def _compute_supervised_loss(outputs: TensorDict, targets: TensorDict) -> Tensor:
    """Shape and `closed` are supervised on visible eyes, and `sunglasses` on occluded eyes."""
    is_visible = targets["covered"] != 1  # An eye whose occlusion is unlabeled counts as visible.
    visibility_weight = _OCCLUDED_PUPIL_WEIGHT + (1 - _OCCLUDED_PUPIL_WEIGHT) * is_visible
    sample_weight = targets["label_weight"] * visibility_weight
    loss = _LOSS_WEIGHTS["point"] * losses.compute_laplace_nll(
        outputs["point"], outputs["log_error"], targets["point"], sample_weight
    )
    for name in ("inner_corner", "outer_corner", "openness", "iris_radius"):
        unit = _OPENNESS_LOSS_UNIT if name == "openness" else 1
        weight = _LOSS_WEIGHTS[name] * sample_weight * is_visible
        loss += losses.compute_distance_loss(outputs[name] / unit, targets[name] / unit, weight)
    state_targets = {
        "covered": targets["covered"],
        "sunglasses": losses.mask_targets(targets["sunglasses"], where=is_visible),
        "closed": losses.mask_targets(targets["closed"], where=~is_visible),
    }
    for name, target in state_targets.items():
        loss += _LOSS_WEIGHTS[name] * losses.compute_masked_bce(outputs[name], target)
    return loss


def _generate_samples(
    dataset: DeviceDataset,
    sampling_weights: Tensor,
    patch_spec: PatchSpec,
    count: int,
    progress: float,
) -> TensorDict:
    """Return `count` augmented eye patches as `image`, with (count, values) targets.

    Left eyes are mirrored, so the inner corner is always on the right of the patch.
    """
    strength = _FINAL_PHASE_AUGMENTATION_STRENGTH if progress > _FINAL_PHASE_PROGRESS else 1.0
    rois, labels = dataset.sample_faces(sampling_weights, count)
    eye_indices = torch.randint(2, (count, 1), device=dataset.device)  # 0 is right and 1 is left.
    unit_pixels = _LENGTH_UNIT_EYE_DISTANCES * patch_spec.eye_distance

    def select_eye(values: Tensor) -> Tensor:
        return values.gather(1, eye_indices)

    pupils = select_eye(labels.pupil)[:, 0]
    transform = _sample_transform(pupils, eye_indices[:, 0] == 1, patch_spec, strength)
    canvas = Canvas.from_rois(dataset, rois, labels, transform, patch_spec.width, patch_spec.height)
    _apply_augmentations(canvas, strength)  # Occluders also update `labels` in place.

    def encode_point(face_points: Tensor) -> Tensor:
        patch_points = transform.to_patch(select_eye(face_points))[:, 0]
        return torch.view_as_real((patch_points - patch_spec.center) / unit_pixels)

    vertical_stretch = (transform.x_basis / transform.y_basis).abs()[:, None]
    return {
        "image": photometric.simulate_camera(canvas, max_noise_std=_NOISE_GRAY_LEVELS * strength),
        "point": encode_point(labels.pupil),
        "inner_corner": encode_point(labels.inner_corner),
        "outer_corner": encode_point(labels.outer_corner),
        "openness": select_eye(labels.openness) * vertical_stretch,
        "iris_radius": select_eye(labels.iris_radius) / canvas.pixel_size[:, 0] / unit_pixels,
        "covered": select_eye(labels.occluded),
        "sunglasses": select_eye(labels.sunglasses),
        "closed": select_eye(labels.closed),
        "label_weight": select_eye(labels.label_weight),
    }


def _sample_transform(
    pupils: Tensor, is_mirrored: Tensor, patch_spec: PatchSpec, strength: float
) -> BatchAffine:
    """Return patch-to-face transforms centered near the (n,) complex `pupils`."""
    # A complex normal has variance 1/2 in each part, which the factor restores to 1.
    noise = torch.randn(2, len(pupils), dtype=torch.complex64, device=pupils.device) * math.sqrt(2)
    shift, log_scale_and_roll = noise
    is_large_shift = torch.rand_like(shift.real) < _LARGE_SHIFT_PROBABILITY * strength
    shift *= torch.where(is_large_shift, _LARGE_SHIFT_STD_EYE_DISTANCES, _SHIFT_STD_EYE_DISTANCES)
    pixel_step = (log_scale_and_roll * _ROLL_AND_LOG_SCALE_STD).exp() / patch_spec.eye_distance
    return BatchAffine.from_pivot(
        pupils + shift, pixel_step, patch_spec.center, is_mirrored, skew_std=_SKEW_STD
    )


def _apply_augmentations(canvas: Canvas, strength: float) -> None:
    """Apply each augmentation in order, to a random subset of the patches."""
    for probability, augmentation in (
        (0.02, heads.crop_near_face),
        (0.02, occlusions.draw_face_mask),
        (0.06 * strength, photometric.darken_eye_region),
        (0.2 * strength, occlusions.draw_eyeglasses),
        (0.1 * strength, photometric.add_scene_reflection),
        (0.04, occlusions.draw_sunglasses),
        (0.2 * strength, photometric.add_glare),
        (0.1 * strength, photometric.add_lamp_reflection),
        (0.02 * strength, occlusions.draw_hand),
        (0.02 * strength, occlusions.draw_hair),
        (0.02 * strength, occlusions.draw_object),
        (0.22 * strength, _blur_patches),
        (0.12, photometric.sharpen_patches),
        (0.1 * strength, photometric.simulate_jpeg),
    ):
        canvas.apply_with_probability(probability, augmentation)


def _blur_patches(canvas: Canvas) -> None:
    photometric.blur_patches(canvas, _MAX_BLUR_EYE_DISTANCES)
