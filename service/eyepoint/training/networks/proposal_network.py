"""Trains the fully convolutional proposal networks, which predict candidate faces densely.

`proposals` detects upright faces. `turned` has separate outputs for each quarter rotation.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, smooth_l1_loss

from eyepoint.datasets.dataset import FaceSample
from eyepoint.detection.proposal_network import LOG_INTENSITY_LUT
from eyepoint.imaging.geometry import FACE_CENTER_OFFSET
from eyepoint.training.augmentation import heads, photometric
from eyepoint.training.augmentation.atlas import FaceRois
from eyepoint.training.augmentation.canvas import BatchAffine, Canvas, expand_to_pixels
from eyepoint.training.augmentation.sampler import DeviceDataset
from eyepoint.training.export import quantization
from eyepoint.training.export.onnx_export import TrainedModel
from eyepoint.training.loop import RunConfig, Sampler, train_model
from eyepoint.training.networks.layers import (
    PACKED_OUTPUT,
    ConvSpec,
    Network,
    TensorDict,
    build_conv_stack,
    fold_batch_norm,
    run_with_autocast,
    split_outputs,
)
from eyepoint.training.patch_specs import PROPOSAL_TILE
from eyepoint.training.trainer import OutputScale, Trainer

# In this module, pixels are those of the network's input, and eye distances are frontal.
_STRIDE_PIXELS = 8  # The side of one output cell.
# The first layer sees 2x2 of these blocks. It is wide, because small faces need many filters.
_UNSHUFFLE_BLOCK_PIXELS = 4
_VALUES_PER_ROTATION = {"face": 1, "middle": 2, "log_size": 1, "roll": 1}
_MIN_EYE_DISTANCE_PIXELS = 4.6
_MAX_EYE_DISTANCE_PIXELS = 29.0
_REFERENCE_EYE_DISTANCE_PIXELS = 11.0

_SCALE_PYRAMID_THRESHOLDS = {
    # The maximum scale ratio of adjacent pyramid levels, at which their size ranges still overlap.
    "level_ratio": 4,
    # A level detects faces of up to this many times its minimum eye distance.
    "level_reach": 4.6,
    # The minimum scale ratio of adjacent levels.
    "least_level_ratio": 3,
}

_EARLY_LEARNING_RATE = 6e-3
_EARLY_WEIGHT_DECAY = 0.05
_LATE_LEARNING_RATE = 1.5e-3
_LATE_WEIGHT_DECAY = 0.01
_MIN_FOCAL_WEIGHT = 0.05
_REGRESSION_LOSS_WEIGHT = 0.8
_REGRESSION_SMOOTH_L1_BETA = 0.05

# Telling a small head from part of a larger face needs context, which tightly cropped images lack.
_MIN_CONTEXT_EYE_DISTANCES = 4
_CONTEXT_SAMPLING_WEIGHT = 1.6
_ROUGH_LABEL_SAMPLING_WEIGHT = 0.7

# A cell is positive near the face's center, ignored in a margin around that, and negative beyond.
# Roll is relative to the rotation of the output channel.
_MAX_POSITIVE_ROLL_RADIANS = math.radians(58)
_MIN_NEGATIVE_ROLL_RADIANS = 1.4 * _MAX_POSITIVE_ROLL_RADIANS
_POSITIVE_RADIUS_EYE_DISTANCES = 0.4
_MIN_POSITIVE_RADIUS_PIXELS = 5.7  # Half of a cell's diagonal, so every face has a positive cell.
_IGNORE_RADIUS_EYE_DISTANCES = 0.8
_IGNORE_MARGIN_PIXELS = 5
_HEAD_RADIUS_EYE_DISTANCES = 1.8

_MIN_CROP_COUNT = 2
_MAX_UPSCALE_FACTOR = 1.5
_MAX_EYE_DISTANCE_CROP_SIDES = 0.8
_BORDER_MARGIN_EYE_DISTANCES = 0.55  # Between the midpoint of the eyes and the crop's edge.
# Roll is Gaussian with this probability, and otherwise uniform over most of the positive range.
_GAUSSIAN_ROLL_PROBABILITY = 0.6
_ROLL_STD_RADIANS = 0.2
_UNIFORM_ROLL_RANGE_FRACTION = 0.95
_NEGATIVE_ROLL_PROBABILITY = 0.06
_SKEW_STD = 0.07
_CROP_PROBABILITY = 0.12
_NOISE_GRAY_LEVELS = 8

_BACKGROUND_PROBABILITY = 0.7
# The eye distance as a fraction of the background image's shorter side.
_BACKGROUND_SCALE_RANGE = (0.02, 0.15)
_BODY_PROBABILITY = 0.6
_BODY_EDGE_SOFTNESS_EYE_DISTANCES = 0.2
_MAX_TIGHT_IMAGE_WIDTH_EYE_DISTANCES = 3.5
_HEAD_CUTOUT_PROBABILITY = 0.25  # For an image that is not tightly cropped.


class NetworkConfig(NamedTuple):
    conv_specs: Sequence[ConvSpec]
    rotation_count: int
    """The number of quarter rotations, starting from upright, that have output channels."""
    late_step_ratio: float
    """The number of late-stage steps for each early-stage step."""
    logit_offset: float = 0
    """Added to the face logits at export. With several rotations, each one sees fewer positives
    and learns lower logits."""


NETWORK_CONFIGS = {
    "proposals": NetworkConfig(
        [
            ConvSpec(64, kernel_size=2),
            ConvSpec(16, kernel_size=1),
            ConvSpec(32, stride=2),
            ConvSpec(32),
            ConvSpec(32),
            ConvSpec(32),
        ],
        rotation_count=1,
        late_step_ratio=1 / 3,
    ),
    "turned": NetworkConfig(
        [
            ConvSpec(64, kernel_size=2),
            ConvSpec(24, kernel_size=1),
            ConvSpec(48, stride=2),
            ConvSpec(40),
            ConvSpec(40),
            ConvSpec(40),
        ],
        rotation_count=4,
        late_step_ratio=2 / 3,
        logit_offset=1,
    ),
}


class _CropSpec(NamedTuple):
    side_pixels: int
    batch_fraction: float
    """The number of crops of this size, as a fraction of the nominal batch size."""
    face_fraction: float
    """The fraction of these crops that show a face. The others show background."""


# Small crops resemble the coarse pyramid levels, where a face fills the input, and give the most
# positives per pixel. Only large crops show a face in its context, as the fine levels do.
_EARLY_CROP_SPECS = (
    _CropSpec(16, batch_fraction=0.1875, face_fraction=0.8),
    _CropSpec(32, batch_fraction=0.375, face_fraction=0.8),
    _CropSpec(64, batch_fraction=0.1875, face_fraction=0.5),
)
_LATE_CROP_SPECS = (
    _CropSpec(16, batch_fraction=0.0625, face_fraction=0.8),
    _CropSpec(32, batch_fraction=0.125, face_fraction=0.8),
    _CropSpec(64, batch_fraction=0.375, face_fraction=0.65),
)
_CROP_SIDES_PIXELS = [spec.side_pixels for spec in _LATE_CROP_SPECS]


class _FacePlacement(NamedTuple):
    """How each of n faces appears in its crop. Each field is (n,)."""

    is_face: Tensor
    """False where the crop shows background, which is placed and augmented like a face."""
    midpoint: Tensor
    """The midpoint of the eyes, as complex pixels."""
    eye_distance: Tensor
    roll: Tensor
    """In radians, before mirroring."""
    is_mirrored: Tensor


class DenseNetwork(Network):
    """Maps (n, 1, h, w) log intensities to named (n, values * rotations, h / 8, w / 8) maps.

    For each cell and rotation, in training units:

    - `face` is a logit.
    - `middle` is the (x, y) offset from the cell's center to the midpoint of the eyes, in cells.
    - `log_size` is the log of the eye distance divided by `_REFERENCE_EYE_DISTANCE_PIXELS`.
    - `roll` is relative to the rotation, in radians.

    Within an output, the rotation is the index that varies fastest.
    """

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.body = build_conv_stack(*config.conv_specs, in_channels=_UNSHUFFLE_BLOCK_PIXELS**2)
        self.output_sizes = {
            name: size * config.rotation_count for name, size in _VALUES_PER_ROTATION.items()
        }
        self.head = nn.Conv2d(config.conv_specs[-1].channels, sum(self.output_sizes.values()), 1)

    def forward(self, images: Tensor) -> TensorDict:
        features = run_with_autocast(self.body, self.preprocess_input(images))
        return split_outputs(self.head(features), self.output_sizes)

    def preprocess_input(self, images: Tensor) -> Tensor:
        """Move each block's pixels into channels, because int8 is slow on a single channel."""
        return nn.functional.pixel_unshuffle(images, _UNSHUFFLE_BLOCK_PIXELS)


class ExportWrapper(nn.Module):
    """Computes the network's outputs as the single packed map that inference reads."""

    def __init__(self, network: DenseNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> TensorDict:
        head = self.network.head
        assert head.bias is not None
        # ONNX Runtime's int8 layers are channels-last, so the head runs on that layout directly.
        features = self.network.body(self.network.preprocess_input(images)).movedim(1, 3)
        maps = nn.functional.linear(features, head.weight.flatten(1)).movedim(3, 1)
        # Adding the bias to whole channels is much faster than adding it to each cell.
        return {PACKED_OUTPUT: maps + head.bias[:, None, None]}


def train(
    config: NetworkConfig, dataset: DeviceDataset, run: RunConfig, bundled_onnx: bytes | None
) -> TrainedModel:
    """Fine-tune `bundled_onnx`, or train from scratch if it is None.

    From scratch, `run` is an early stage with batch norms, and a late stage without them follows.
    For fine-tuning, `run` is the late stage.
    """
    network = DenseNetwork(config)
    output_scales = {  # At inference, lengths are in pixels.
        "middle": OutputScale(_STRIDE_PIXELS),
        "log_size": OutputScale(1, math.log(_REFERENCE_EYE_DISTANCE_PIXELS)),
        "face": OutputScale(1, config.logit_offset),
    }
    input_keys = [_format_batch_key("image", side) for side in _CROP_SIDES_PIXELS]
    trainer = Trainer(network, output_scales, set(), bundled_onnx, input_keys)
    sampling_weights = dataset.compute_sampling_weights(_compute_sampling_weight)
    generate_samples = partial(_generate_samples, dataset, sampling_weights, config.rotation_count)

    def create_sampler(crop_specs: Sequence[_CropSpec]) -> Sampler:
        return lambda sample_count, _progress: partial(generate_samples, crop_specs, sample_count)

    compute_loss = partial(_compute_batch_loss, trainer)
    if not bundled_onnx:
        train_model(
            network,
            create_sampler(_EARLY_CROP_SPECS),
            compute_loss,
            run,
            dataset.device,
            learning_rate=_EARLY_LEARNING_RATE,
            weight_decay=_EARLY_WEIGHT_DECAY,
            muon_weights=network.get_conv_weights(),
        )
        # Batch statistics are computed for each crop size separately, which leaks the size to the
        # network. Inference has no such signal, so the late stage trains with the norms folded.
        network.body = fold_batch_norm(network.body)
        run = run.create_late_stage(config.late_step_ratio)
    trainer.fit(
        create_sampler(_LATE_CROP_SPECS),
        compute_loss,
        run,
        dataset.device,
        learning_rate=_LATE_LEARNING_RATE,
        weight_decay=_LATE_WEIGHT_DECAY,
    )
    calibration_batch = generate_samples(_EARLY_CROP_SPECS, quantization.CALIBRATION_SAMPLE_COUNT)
    largest_crops = calibration_batch[input_keys[-1]]
    graph = quantization.export_int8(ExportWrapper(network), largest_crops, dynamic_size=True)
    return TrainedModel(
        graph._replace(outputs=list(_VALUES_PER_ROTATION)),
        PROPOSAL_TILE,
        stride=_STRIDE_PIXELS,
        thresholds=dict(_SCALE_PYRAMID_THRESHOLDS),
        columns=network.get_output_columns(),
    )


def _compute_sampling_weight(face: FaceSample) -> float:
    if abs(face.roi.eye_vector) <= _MIN_EYE_DISTANCE_PIXELS:
        return 0
    weight = _ROUGH_LABEL_SAMPLING_WEIGHT if face.label.is_rough else 1
    shorter_side = min(face.pyramid.width, face.pyramid.height)
    if shorter_side > _MIN_CONTEXT_EYE_DISTANCES * face.label.frontal_eye_distance:
        weight *= _CONTEXT_SAMPLING_WEIGHT
    return weight


def _format_batch_key(name: str, side_pixels: int) -> str:
    """Crops of different sizes cannot share a tensor, so a batch has an entry for each size."""
    return f"{name}/{side_pixels}"


def _compute_batch_loss(trainer: Trainer, batch: TensorDict) -> Tensor:
    """Run the network on each crop size, and compute one loss over all of their cells."""
    sides = _CROP_SIDES_PIXELS
    results = [trainer.forward(batch, _format_batch_key("image", side)) for side in sides]
    distillation_loss = sum(result.distillation_loss for result in results)
    outputs, targets = {}, {}
    for name, size in _VALUES_PER_ROTATION.items():
        outputs[name] = _flatten_cells([result.outputs[name] for result in results], size)
        targets[name] = _flatten_cells(
            [batch[_format_batch_key(name, side)] for side in sides], size
        )
    return distillation_loss + _compute_supervised_loss(outputs, targets)


def _flatten_cells(maps: list[Tensor], value_count: int) -> Tensor:
    """Convert (n, values * rotations, h, w) maps to one (n * h * w * rotations, values) tensor."""
    by_rotation = [cell_map.unflatten(1, (value_count, -1)) for cell_map in maps]
    return torch.cat([cell_map.permute(0, 3, 4, 2, 1).flatten(0, 3) for cell_map in by_rotation])


def _compute_supervised_loss(outputs: TensorDict, targets: TensorDict) -> Tensor:
    """Return focal classification loss plus regression loss on positives, per positive cell.

    The tensors have one row for each cell and rotation. A `face` target is 1, 0, or NaN to ignore.
    """
    is_positive = targets["face"].nan_to_num()
    is_labeled = ~targets["face"].isnan()
    probability_error = (outputs["face"].detach().sigmoid() - is_positive).abs()
    focal_weight = (probability_error + _MIN_FOCAL_WEIGHT) * is_labeled
    classification_loss = binary_cross_entropy_with_logits(
        outputs["face"], is_positive, focal_weight, reduction="sum"
    )
    # The midpoint error is measured in eye distances, so that all face sizes count equally.
    eye_distance_cells = targets["log_size"].exp() * _REFERENCE_EYE_DISTANCE_PIXELS / _STRIDE_PIXELS
    errors = (
        (outputs["middle"] - targets["middle"]) / eye_distance_cells,
        outputs["log_size"] - targets["log_size"],
        outputs["roll"] - targets["roll"],
    )
    positive_errors = torch.cat(errors, 1) * is_positive
    regression_loss = smooth_l1_loss(
        positive_errors,
        torch.zeros_like(positive_errors),
        beta=_REGRESSION_SMOOTH_L1_BETA,
        reduction="sum",
    )
    positive_count = is_positive.sum().clamp(min=1)
    return (classification_loss + _REGRESSION_LOSS_WEIGHT * regression_loss) / positive_count


def _generate_samples(
    dataset: DeviceDataset,
    sampling_weights: Tensor,
    rotation_count: int,
    crop_specs: Sequence[_CropSpec],
    batch_size: int,
) -> TensorDict:
    """Return the crops and targets of every size, under the keys of `_format_batch_key`."""
    samples = {}
    for spec in crop_specs:
        crops = _generate_crops(dataset, sampling_weights, rotation_count, spec, batch_size)
        for name, values in crops.items():
            samples[_format_batch_key(name, spec.side_pixels)] = values
    return samples


def _generate_crops(
    dataset: DeviceDataset,
    sampling_weights: Tensor,
    rotation_count: int,
    spec: _CropSpec,
    batch_size: int,
) -> TensorDict:
    """Return augmented crops as `image`, with target maps shaped like the network's outputs."""
    device = dataset.device
    side = spec.side_pixels
    count = max(round(batch_size * spec.batch_fraction), _MIN_CROP_COUNT)
    uniforms = torch.rand(8, count, device=device)
    face_rois, labels = dataset.sample_faces(sampling_weights, count)
    is_face = uniforms[0] < spec.face_fraction
    rois = face_rois.select_where(is_face, dataset.sample_backgrounds(count))
    rotations = torch.arange(rotation_count, device=device) * math.tau / 4
    placement = _sample_placement(rois, is_face, rotations, spec, uniforms)
    transform = BatchAffine.from_pivot(
        torch.zeros_like(placement.midpoint),
        torch.polar(1 / placement.eye_distance, -placement.roll),
        placement.midpoint,
        placement.is_mirrored,
        skew_std=_SKEW_STD,
    )
    canvas = Canvas.from_rois(dataset, rois, labels, transform, side, side)

    cell_centers = torch.arange(_STRIDE_PIXELS / 2, side, _STRIDE_PIXELS, device=device)
    u, v = transform.to_face(cell_centers, cell_centers)
    center_distance = torch.complex(u, v - FACE_CENTER_OFFSET.imag).abs()
    is_on_own_head = expand_to_pixels(is_face) & (center_distance < _HEAD_RADIUS_EYE_DISTANCES)
    is_on_other_face = dataset.is_on_face(rois, u, v) & ~is_on_own_head
    is_on_other_face |= _composite_background(canvas, u, v)
    canvas.apply_with_probability(_CROP_PROBABILITY, heads.crop_near_face)
    heads.apply_augmentations(canvas)

    gray = photometric.simulate_camera(canvas, max_noise_std=_NOISE_GRAY_LEVELS).long()
    targets = _encode_targets(placement, rotations, cell_centers, center_distance, is_on_other_face)
    return {"image": torch.from_numpy(LOG_INTENSITY_LUT).to(device).take(gray), **targets}


def _sample_placement(
    rois: FaceRois, is_face: Tensor, rotations: Tensor, spec: _CropSpec, uniforms: Tensor
) -> _FacePlacement:
    """Choose each face's size, roll and position from (8, n) `uniforms` between 0 and 1."""
    u_class, u_scale, u_x, u_y, u_mirror, u_distribution, u_roll, u_negative_roll = uniforms
    side = spec.side_pixels

    # The eye distance is log-uniform, and limited by the crop and by the source's resolution.
    crop_limit = min(_MAX_EYE_DISTANCE_PIXELS, side * _MAX_EYE_DISTANCE_CROP_SIDES)
    source_limit = rois.eye_vector.abs() * _MAX_UPSCALE_FACTOR
    scale_range = (
        source_limit.clamp(_MIN_EYE_DISTANCE_PIXELS, crop_limit) / _MIN_EYE_DISTANCE_PIXELS
    )
    eye_distance = _MIN_EYE_DISTANCE_PIXELS * scale_range**u_scale

    gaussian_roll = torch.randn_like(u_roll) * _ROLL_STD_RADIANS
    uniform_roll = (2 * u_roll - 1) * _UNIFORM_ROLL_RANGE_FRACTION * _MAX_POSITIVE_ROLL_RADIANS
    negative_roll_range = math.tau - 2 * _MIN_NEGATIVE_ROLL_RADIANS
    negative_roll = _MIN_NEGATIVE_ROLL_RADIANS + u_roll * negative_roll_range
    roll = torch.where(u_distribution < _GAUSSIAN_ROLL_PROBABILITY, gaussian_roll, uniform_roll)
    roll = torch.where(u_negative_roll < _NEGATIVE_ROLL_PROBABILITY, negative_roll, roll)
    # `u_class` is uniform below `face_fraction` for faces, so each rotation is equally likely.
    roll += rotations[(u_class / spec.face_fraction * len(rotations)).long() % len(rotations)]

    margin = eye_distance * _BORDER_MARGIN_EYE_DISTANCES
    extent = side - 2 * margin
    midpoint = torch.complex(margin + u_x * extent, margin + u_y * extent)
    return _FacePlacement(is_face, midpoint, eye_distance, roll, is_mirrored=u_mirror < 0.5)


def _encode_targets(
    placement: _FacePlacement,
    rotations: Tensor,
    cell_centers: Tensor,
    center_distance: Tensor,
    is_on_other_face: Tensor,
) -> TensorDict:
    """Return (n, values * rotations, rows, columns) targets, as `DenseNetwork` defines them.

    `rotations` are in radians, and `cell_centers` are the pixel coordinates along either axis.
    `center_distance` is (n, rows, columns), in eye distances from the face's center. Cells on
    another face are ignored, because only one face in each crop has targets.
    """
    # Every tensor below broadcasts to (n, rotations, rows, columns).
    apparent_roll = torch.where(placement.is_mirrored, -placement.roll, placement.roll)
    roll = apparent_roll[:, None] - rotations
    roll = ((roll + math.pi) % math.tau - math.pi)[:, :, None, None]
    is_face = placement.is_face[:, None, None, None]
    eye_distance = placement.eye_distance[:, None, None, None]
    distance_pixels = center_distance[:, None] * eye_distance

    positive_radius = _POSITIVE_RADIUS_EYE_DISTANCES * eye_distance
    is_positive = is_face & (roll.abs() < _MAX_POSITIVE_ROLL_RADIANS)
    is_positive = is_positive & (
        distance_pixels < positive_radius.clamp(min=_MIN_POSITIVE_RADIUS_PIXELS)
    )
    ignore_radius = _IGNORE_RADIUS_EYE_DISTANCES * eye_distance + _IGNORE_MARGIN_PIXELS
    is_ambiguous = (roll.abs() < _MIN_NEGATIVE_ROLL_RADIANS) & (distance_pixels < ignore_radius)
    is_ignored = (is_face & is_ambiguous) | is_on_other_face[:, None]

    cell_grid = cell_centers + 1j * cell_centers[:, None]
    offsets = (placement.midpoint[:, None, None, None] - cell_grid) / _STRIDE_PIXELS
    shape = is_positive.shape
    return {
        "face": torch.where(is_positive, 1, torch.where(is_ignored, torch.nan, 0)),
        "middle": torch.cat((offsets.real.expand(shape), offsets.imag.expand(shape)), 1),
        "log_size": (eye_distance / _REFERENCE_EYE_DISTANCE_PIXELS).log().expand(shape),
        "roll": roll.expand(shape),
    }


def _composite_background(canvas: Canvas, u: Tensor, v: Tensor) -> Tensor:
    """Composite faces over another image, often with another person's hair and shoulders.

    This gives context to tightly cropped source images. `u` and `v` are the cells' (n, rows,
    columns) face coordinates. Return which cells lie on a face of the added images.
    """
    dataset = canvas.dataset
    background_rois = dataset.sample_backgrounds(len(canvas), *_BACKGROUND_SCALE_RANGE)
    body_rois = dataset.sample_heads(len(canvas))
    body_depth = dataset.atlas.compute_border_distance(body_rois, canvas.u, canvas.v)
    body_opacity = canvas.compute_opacity(body_depth, _BODY_EDGE_SOFTNESS_EYE_DISTANCES)
    body_opacity = body_opacity * canvas.sample_bernoulli(_BODY_PROBABILITY)
    background = canvas.sample_patches(background_rois).lerp(
        canvas.sample_patches(body_rois), body_opacity
    )

    # The foreground is either an oval around the head or the whole source image.
    source_depth = dataset.atlas.compute_border_distance(canvas.rois, canvas.u, canvas.v)
    source_width = dataset.atlas.image_sizes[canvas.rois.image_index].real
    is_tight = source_width < _MAX_TIGHT_IMAGE_WIDTH_EYE_DISTANCES * canvas.rois.eye_vector.abs()
    is_cutout = expand_to_pixels(is_tight) | canvas.sample_bernoulli(_HEAD_CUTOUT_PROBABILITY)
    opacity = torch.where(
        is_cutout, heads.compute_head_opacity(canvas), canvas.compute_opacity(source_depth)
    )
    is_composited = canvas.sample_bernoulli(_BACKGROUND_PROBABILITY)
    canvas.blend_layer(background, (1 - opacity) * is_composited)

    is_on_face = dataset.is_on_face(background_rois, u, v) | dataset.is_on_face(body_rois, u, v)
    is_outside_head = (
        u.square() + (v - FACE_CENTER_OFFSET.imag).square() > _HEAD_RADIUS_EYE_DISTANCES**2
    )
    return is_on_face & is_composited & is_outside_head
