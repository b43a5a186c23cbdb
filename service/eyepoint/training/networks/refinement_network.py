"""Trains `verifier`, the refinement network.

From the patch of one proposal, it predicts a face logit, landmarks, head pose and eye states.
"""

import math
from functools import partial

import torch
from torch import Tensor

from eyepoint.datasets.dataset import FaceSample
from eyepoint.datasets.eye_states import has_sunglasses, is_closed
from eyepoint.imaging.geometry import FACE_CENTER_OFFSET, Side
from eyepoint.training import losses
from eyepoint.training.augmentation import heads, photometric
from eyepoint.training.augmentation.atlas import FaceRois
from eyepoint.training.augmentation.canvas import BatchAffine, Canvas
from eyepoint.training.augmentation.labels import LabelTensors
from eyepoint.training.augmentation.sampler import DeviceDataset, sample_indices
from eyepoint.training.export import quantization
from eyepoint.training.export.onnx_export import TrainedModel
from eyepoint.training.hard_negative_mining import HardNegative
from eyepoint.training.loop import RunConfig, SampleTask
from eyepoint.training.networks.layers import ConvSpec, PatchNetwork, TensorDict
from eyepoint.training.patch_specs import FACE_PATCH
from eyepoint.training.trainer import (
    OutputScale,
    Trainer,
    find_unlabeled_outputs,
    select_frozen_outputs,
)

_CONV_SPECS = [
    ConvSpec(16, stride=2, kernel_size=5),
    ConvSpec(32, stride=2),
    ConvSpec(32),
    ConvSpec(64, stride=2),
    ConvSpec(64),
]
_MEAN_LANDMARKS = {
    "right_eye": -0.5 + 0j,
    "left_eye": 0.5 + 0j,
    "nose": 0.55j,
    "mouth_right": -0.4 + 1.05j,
    "mouth_left": 0.4 + 1.05j,
}
"""Typical positions in face coordinates. During training, outputs are offsets from these."""
_OUTPUT_SIZES = {
    "face": 1,
    "log_span": 1,  # The log of the frontal eye distance.
    "yaw": 1,
    "pitch": 1,
    **dict.fromkeys(_MEAN_LANDMARKS, 2),
    # Each of these has a value for the right eye and then one for the left eye.
    **dict.fromkeys(("covered", "sunglasses", "closed", "log_error"), 2),
}
# The units of the outputs during training.
_LENGTH_UNIT_PIXELS = 0.1 * FACE_PATCH.eye_distance
_ANGLE_UNIT_DEGREES = 10
_UNITS_PER_LOG_SCALE = 10

_MANIFEST_THRESHOLDS = {
    # Inference normalizes the center of an underexposed face to this range and maximum of gray
    # levels, which are typical after the exposure augmentation.
    "metered_range": 130.0,
    "metered_lightest": 190.0,
    # A localizer's eye distance is at most this many times the refinement network's.
    "size_tolerance": 1.1,
}

_LEARNING_RATE = 4e-3
_WEIGHT_DECAY = 0.05
_FACE_LOSS_WEIGHT = 4
_EYE_LOSS_WEIGHT = 2
_DISTANCE_LOSS_WEIGHTS = {
    "nose": 0.15,
    "mouth_right": 0.15,
    "mouth_left": 0.15,
    "log_span": 0.15,
    "yaw": 0.9,
    "pitch": 0.9,
}
_STATE_LOSS_WEIGHTS = {"covered": 1.5, "sunglasses": 0.5, "closed": 1.0}

_MIN_EYE_DISTANCE_PIXELS = 8.5
_RARE_STATE_SAMPLING_WEIGHT = 2  # For sunglasses and closed eyes.
_ROUGH_LABEL_SAMPLING_WEIGHT = 0.7

# A batch consists of positives, then faces at a wrong rotation, then hard negatives.
_POSITIVE_FRACTION = 0.56
_MISROTATED_FRACTION = 0.04
_NO_NEGATIVE_INDEX = -1

# A hard negative is sampled in proportion to its priority, a moving average of the face
# probability that the network has predicted for it.
_NEGATIVE_POOL_SIZE = 2**17
_MAX_UNCERTAIN_PRIORITY = 0.03  # For a negative that may be an unlabeled face.
_INITIAL_PRIORITY_FRACTION = 0.1  # Of the negative's maximum priority.
_PRIORITY_INCREMENT = 0.002  # Keeps easy negatives from never being sampled again.

# Each standard deviation is its base plus its range times a misalignment from 0 to 1.
_BASE_ROLL_AND_LOG_SCALE_STD = 0.04
_ROLL_AND_LOG_SCALE_STD_RANGE = 0.15
_BASE_SHIFT_STD_EYE_DISTANCES = 0.03
_SHIFT_STD_RANGE_EYE_DISTANCES = 0.11
_NEGATIVE_MISALIGNMENT = 0.3
_SKEW_STD = 0.05
_MIN_MISROTATION_RADIANS = 1.3
# A misrotated patch is shifted along the face's vertical axis, within one eye distance from this.
_MIN_MISROTATED_SHIFT_EYE_DISTANCES = -0.7

_CROP_PROBABILITY = 0.13
_BACKGROUND_PROBABILITY = 0.2
_POSITIVES_PER_SYMMETRIC_POSITIVE = 16
_MAX_SYMMETRIC_YAW_DEGREES = 20
_NEGATIVES_PER_MUZZLE = 8
_SYMMETRIC_NEGATIVES_PER_MUZZLE = 3
_SYMMETRIC_NEGATIVES_PER_INVERSION = 3
_NOISE_GRAY_LEVELS = 8


def train(
    dataset: DeviceDataset,
    run: RunConfig,
    negatives: list[HardNegative],
    bundled_onnx: bytes | None,
) -> TrainedModel:
    """Fine-tune `bundled_onnx`, or train from scratch if it is None."""
    network = PatchNetwork(FACE_PATCH, _CONV_SPECS, _OUTPUT_SIZES)
    trainer = _create_trainer(network, dataset.labels, bundled_onnx)
    sampling_weights = dataset.compute_sampling_weights(_compute_sampling_weight)
    pool = _NegativePool(dataset, negatives)
    network.register_buffer("priority", pool.priorities)  # Includes them in checkpoints.

    def generate_samples(count: int, priorities: Tensor) -> TensorDict:
        face_count = round(count * _POSITIVE_FRACTION) + round(count * _MISROTATED_FRACTION)
        indices = sample_indices(priorities, count - face_count)
        return _generate_samples(
            dataset, sampling_weights, pool.rois.select_rows(indices), indices, count
        )

    def create_task(sample_count: int, progress: float) -> SampleTask:
        # Training steps update the priorities while the task runs, so it gets a copy.
        return partial(generate_samples, sample_count, pool.priorities.clone())

    def compute_loss(batch: TensorDict) -> Tensor:
        outputs, distillation_loss = trainer.forward(batch)
        pool.update_priorities(batch["negative_index"], outputs["face"][:, 0].detach())
        return _compute_supervised_loss(outputs, batch) + distillation_loss

    trainer.fit(
        create_task,
        compute_loss,
        run,
        dataset.device,
        learning_rate=_LEARNING_RATE,
        weight_decay=_WEIGHT_DECAY,
    )
    calibration_batch = generate_samples(quantization.CALIBRATION_SAMPLE_COUNT, pool.priorities)
    return TrainedModel(
        quantization.export_int8(trainer.get_export_module(), calibration_batch["image"]),
        FACE_PATCH,
        offset=FACE_CENTER_OFFSET,
        thresholds=dict(_MANIFEST_THRESHOLDS),
        columns=network.get_output_columns(),
    )


class _NegativePool:
    """The hard negatives, repeated or truncated to a fixed count, and their sampling priorities."""

    def __init__(self, dataset: DeviceDataset, negatives: list[HardNegative]) -> None:
        negatives = [negatives[index % len(negatives)] for index in range(_NEGATIVE_POOL_SIZE)]
        self.rois = dataset.build_rois([(negative.pyramid, negative.roi) for negative in negatives])
        self._max_priorities = torch.tensor(
            [1.0 if negative.is_certain else _MAX_UNCERTAIN_PRIORITY for negative in negatives],
            device=dataset.device,
        )
        self.priorities = _INITIAL_PRIORITY_FRACTION * self._max_priorities

    def update_priorities(self, negative_indices: Tensor, face_logits: Tensor) -> None:
        """Both arguments are (n,). Samples with `_NO_NEGATIVE_INDEX` are ignored."""
        # Clamping replaces boolean indexing, which would synchronize with the GPU.
        indices = negative_indices.clamp(min=0)
        previous = self.priorities[indices]
        updated = (previous + face_logits.sigmoid()) / 2 + _PRIORITY_INCREMENT
        updated = torch.minimum(updated, self._max_priorities[indices])
        is_ignored = negative_indices == _NO_NEGATIVE_INDEX
        self.priorities[indices] = torch.where(is_ignored, previous, updated)


def _create_trainer(
    network: PatchNetwork, labels: LabelTensors, bundled_onnx: bytes | None
) -> Trainer:
    """At inference, lengths are in patch pixels and angles are in degrees."""
    output_scales = {
        name: OutputScale(_LENGTH_UNIT_PIXELS, _get_mean_position(name)) for name in _MEAN_LANDMARKS
    }
    output_scales |= {
        "yaw": OutputScale(_ANGLE_UNIT_DEGREES),
        "pitch": OutputScale(_ANGLE_UNIT_DEGREES),
        "log_span": OutputScale(1 / _UNITS_PER_LOG_SCALE, math.log(FACE_PATCH.eye_distance)),
    }
    unlabeled_outputs = find_unlabeled_outputs(
        nose=labels.nose,
        mouth_right=labels.mouth_corner,
        mouth_left=labels.mouth_corner,
        yaw=labels.yaw,
        pitch=labels.pitch,
        closed=labels.closed,
    )
    if bundled_onnx:
        unlabeled_outputs |= select_frozen_outputs(labels)
        # Without yaw labels, the frontal eye distance cannot be derived from the observed one.
        unlabeled_outputs |= find_unlabeled_outputs(log_span=labels.yaw)
    return Trainer(network, output_scales, unlabeled_outputs, bundled_onnx)


def _compute_sampling_weight(face: FaceSample) -> float:
    if abs(face.roi.eye_vector) < _MIN_EYE_DISTANCE_PIXELS:
        return 0
    if has_sunglasses(face.label) or any(is_closed(face.label, side) for side in Side):
        return _RARE_STATE_SAMPLING_WEIGHT
    return _ROUGH_LABEL_SAMPLING_WEIGHT if face.label.is_rough else 1


def _get_mean_position(landmark: str) -> complex:
    """Return the landmark's typical position in patch pixels."""
    return (
        FACE_PATCH.center
        + (_MEAN_LANDMARKS[landmark] - FACE_CENTER_OFFSET) * FACE_PATCH.eye_distance
    )


def _compute_supervised_loss(outputs: TensorDict, targets: TensorDict) -> Tensor:
    """`closed` is supervised on visible eyes, and `sunglasses` on occluded eyes."""
    loss = _FACE_LOSS_WEIGHT * losses.compute_masked_bce(outputs["face"], targets["face"])
    for side, log_error in zip(Side, outputs["log_error"].split(1, dim=1), strict=True):
        name = f"{side}_eye"
        loss += _EYE_LOSS_WEIGHT * losses.compute_laplace_nll(
            outputs[name], log_error, targets[name], targets["label_weight"]
        )
    for name, weight in _DISTANCE_LOSS_WEIGHTS.items():
        loss += weight * losses.compute_distance_loss(outputs[name], targets[name])
    is_visible = targets["covered"] != 1  # An eye whose occlusion is unlabeled counts as visible.
    state_targets = {
        "covered": targets["covered"],
        "sunglasses": losses.mask_targets(targets["sunglasses"], where=is_visible),
        "closed": losses.mask_targets(targets["closed"], where=~is_visible),
    }
    for name, target in state_targets.items():
        loss += _STATE_LOSS_WEIGHTS[name] * losses.compute_masked_bce(outputs[name], target)
    return loss


def _generate_samples(
    dataset: DeviceDataset,
    sampling_weights: Tensor,
    negative_rois: FaceRois,
    negative_indices: Tensor,
    count: int,
) -> TensorDict:
    """Return `count` augmented patches as `image`, with (count, values) targets.

    The rows are positives, then misrotated faces, then `negative_rois`. A misrotated face is a
    negative, because the detector's rotation pass finds it at its true rotation.
    """
    positive_count = round(count * _POSITIVE_FRACTION)
    negative_start = count - len(negative_indices)
    rows = torch.arange(count, device=dataset.device)
    is_positive = rows < positive_count
    is_misrotated = ~is_positive & (rows < negative_start)

    # Negative rows keep the labels of a random face, which position their synthetic occluders.
    face_rois, labels = dataset.sample_faces(sampling_weights, count)
    field_pairs = zip(face_rois.select_rows(slice(negative_start)), negative_rois, strict=True)
    rois = FaceRois(*(torch.cat(pair) for pair in field_pairs))
    transform, is_mirrored = _sample_transform(is_positive, is_misrotated)
    canvas = Canvas.from_rois(dataset, rois, labels, transform, FACE_PATCH.width, FACE_PATCH.height)
    canvas.apply_with_probability(_CROP_PROBABILITY, heads.crop_near_face)
    canvas.apply_with_probability(_BACKGROUND_PROBABILITY, _replace_background)
    # A few positives are symmetrized too, so that symmetry does not identify a negative.
    symmetric_positive_count = positive_count // _POSITIVES_PER_SYMMETRIC_POSITIVE + 1
    canvas.apply_to_rows(rows[:symmetric_positive_count], _symmetrize_frontal_faces)
    synthetic_rows = _synthesize_negatives(canvas, rows, len(negative_indices))
    heads.apply_augmentations(canvas)

    # Symmetrization moves the landmarks, so those positives supervise only the face logit.
    is_unlabeled = (~is_positive | (rows < symmetric_positive_count))[:, None]
    samples = {
        name: losses.mask_targets(target, where=is_unlabeled)
        for name, target in _encode_targets(canvas, transform, is_mirrored).items()
    }
    # A synthetic negative no longer resembles its source, so it must not update that priority.
    pool_indices = torch.full_like(rows, _NO_NEGATIVE_INDEX)
    pool_indices[negative_start:] = negative_indices
    pool_indices.index_fill_(0, synthetic_rows, _NO_NEGATIVE_INDEX)
    return samples | {
        "image": photometric.simulate_camera(canvas, max_noise_std=_NOISE_GRAY_LEVELS),
        "face": is_positive.float()[:, None],
        "label_weight": labels.label_weight[:, :1],
        "negative_index": pool_indices,
    }


def _sample_transform(is_positive: Tensor, is_misrotated: Tensor) -> tuple[BatchAffine, Tensor]:
    """Return patch-to-face transforms that simulate proposal errors, and which ones mirror."""
    count = len(is_positive)
    device = is_positive.device
    # A complex normal has variance 1/2 in each part, which the factor restores to 1.
    noise = torch.randn(2, count, dtype=torch.complex64, device=device) * math.sqrt(2)
    shift, log_scale_and_roll = noise
    u_misalignment, u_mirror, u_rotation, u_shift = torch.rand(4, count, device=device)  # Uniform.
    misalignment = torch.where(is_positive, u_misalignment**2, _NEGATIVE_MISALIGNMENT)

    scale_std = _BASE_ROLL_AND_LOG_SCALE_STD + _ROLL_AND_LOG_SCALE_STD_RANGE * misalignment
    pixel_step = (log_scale_and_roll * scale_std).exp() / FACE_PATCH.eye_distance
    misrotation = _MIN_MISROTATION_RADIANS + u_rotation * (math.tau - 2 * _MIN_MISROTATION_RADIANS)
    pixel_step = pixel_step * (1j * is_misrotated * misrotation).exp()

    shift_std = _BASE_SHIFT_STD_EYE_DISTANCES + _SHIFT_STD_RANGE_EYE_DISTANCES * misalignment
    vertical_shift = is_misrotated * (u_shift + _MIN_MISROTATED_SHIFT_EYE_DISTANCES)
    center = FACE_CENTER_OFFSET + shift * shift_std + vertical_shift * 1j
    is_mirrored = u_mirror < 0.5
    transform = BatchAffine.from_pivot(
        center, pixel_step, FACE_PATCH.center, is_mirrored, skew_std=_SKEW_STD
    )
    return transform, is_mirrored


def _synthesize_negatives(canvas: Canvas, rows: Tensor, negative_count: int) -> Tensor:
    """Make the last negatives resemble faces, and return their row indices."""
    muzzle_count = max(negative_count // _NEGATIVES_PER_MUZZLE, 1)
    symmetric_rows = rows[-_SYMMETRIC_NEGATIVES_PER_MUZZLE * muzzle_count :]
    canvas.apply_to_rows(symmetric_rows, heads.symmetrize_patches)
    canvas.apply_to_rows(rows[-muzzle_count:], heads.draw_animal_face)
    canvas.apply_to_rows(symmetric_rows[::_SYMMETRIC_NEGATIVES_PER_INVERSION], _invert_intensity)
    return symmetric_rows


def _encode_targets(canvas: Canvas, transform: BatchAffine, is_mirrored: Tensor) -> TensorDict:
    """Return the targets of every output except `face` and `log_error`, in training units."""
    labels = canvas.labels

    def swap_mirrored_sides(values: Tensor) -> Tensor:
        return torch.where(is_mirrored[:, None], values.flip(1), values)

    # The columns are in the order of `_MEAN_LANDMARKS`.
    face_points = (
        swap_mirrored_sides(labels.pupil),
        labels.nose,
        swap_mirrored_sides(labels.mouth_corner),
    )
    patch_points = transform.to_patch(torch.cat(face_points, 1))
    targets = {
        name: torch.view_as_real((point - _get_mean_position(name)) / _LENGTH_UNIT_PIXELS)
        for name, point in zip(_MEAN_LANDMARKS, patch_points.unbind(1), strict=True)
    }
    # The face's eye distance in the patch, relative to the nominal one.
    log_scale = -(canvas.pixel_size[:, 0] * FACE_PATCH.eye_distance).log()
    return targets | {
        "covered": swap_mirrored_sides(labels.occluded),
        "sunglasses": swap_mirrored_sides(labels.sunglasses),
        "closed": swap_mirrored_sides(labels.closed),
        "log_span": log_scale * _UNITS_PER_LOG_SCALE,
        "yaw": torch.where(is_mirrored[:, None], -labels.yaw, labels.yaw) / _ANGLE_UNIT_DEGREES,
        "pitch": labels.pitch / _ANGLE_UNIT_DEGREES,
    }


def _invert_intensity(canvas: Canvas) -> None:
    canvas.gray = 255 - canvas.gray


def _replace_background(canvas: Canvas) -> None:
    background = canvas.sample_patches(canvas.dataset.sample_backgrounds(len(canvas)))
    canvas.blend_layer(background, 1 - heads.compute_head_opacity(canvas))


def _symmetrize_frontal_faces(canvas: Canvas) -> None:
    """Leave the other faces unchanged, because a mirrored half of a profile is not a face."""
    original = canvas.gray
    heads.symmetrize_patches(canvas)
    is_frontal = canvas.labels.yaw.abs()[:, :, None] < _MAX_SYMMETRIC_YAW_DEGREES
    canvas.gray = torch.where(is_frontal, canvas.gray, original)
