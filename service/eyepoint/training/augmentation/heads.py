"""Augmentations of whole-head patches for the face detector, and synthetic hard negatives."""

from functools import partial

import torch
from torch import Tensor

from eyepoint.training.augmentation import occlusions, photometric
from eyepoint.training.augmentation.canvas import (
    Augmentation,
    Canvas,
    compute_oval_sdf,
    expand_to_pixels,
)

_MAX_BLUR_SIGMA_EYE_DISTANCES = 0.08

# Each entry is a probability and an augmentation. A patch receives at most one of these.
_EXCLUSIVE_AUGMENTATIONS: tuple[tuple[float, Augmentation], ...] = (
    (0.13, occlusions.draw_face_mask),
    (0.06, occlusions.draw_sunglasses),
    (0.03, occlusions.draw_headwear),
    (0.03, occlusions.draw_hand),
    (0.025, occlusions.draw_hair),
    (0.03, occlusions.draw_object),
)
# A patch then receives each of these independently, in this order.
_INDEPENDENT_AUGMENTATIONS: tuple[tuple[float, Augmentation], ...] = (
    (0.08, occlusions.draw_eyeglasses),
    (0.04, photometric.add_glare),
    (0.03, photometric.add_lamp_reflection),
    (0.05, photometric.darken_eye_region),
    (0.04, photometric.simulate_backlight),
    (0.16, partial(photometric.blur_patches, max_sigma=_MAX_BLUR_SIGMA_EYE_DISTANCES)),
    (0.08, photometric.sharpen_patches),
    (0.06, photometric.simulate_jpeg),
)

_HEAD_CENTER_V = 0.35
_IMAGE_BORDER_MARGIN_EYE_DISTANCES = 0.05

_CROP_NEAR_EYE_PROBABILITY = 0.12
# An eye's occluded fraction rises linearly from 0 to 1 as the image border crosses it.
_CROP_RAMP_EYE_DISTANCES = 0.2
_OCCLUDED_FRACTION_AT_BORDER = 0.6

_SYMMETRY_WARP_EYE_DISTANCES = 0.03

_FUR_SOURCE_SCALE = 0.3
_SNOUT_BELOW_NOSE_EYE_DISTANCES = 0.1
_MOUTH_HALF_WIDTH_EYE_DISTANCES = 0.4
_MOUTH_HALF_THICKNESS_EYE_DISTANCES = 0.02


def apply_augmentations(canvas: Canvas) -> None:
    """Apply random occlusions, lighting and image degradation.

    Positive and negative patches get the same augmentations, so that a network cannot learn that
    an occluder indicates a face.
    """
    shuffled_rows = torch.randperm(len(canvas), device=canvas.dataset.device)
    start = 0
    for probability, augmentation in _EXCLUSIVE_AUGMENTATIONS:
        end = start + canvas.sample_row_count(probability)
        if len(rows := shuffled_rows[start:end]):
            canvas.apply_to_rows(rows, augmentation)
        start = end
    for probability, augmentation in _INDEPENDENT_AUGMENTATIONS:
        canvas.apply_with_probability(probability, augmentation)


def compute_head_opacity(canvas: Canvas) -> Tensor:
    """Return an (n, h, w) mask for compositing a tightly cropped head onto another image.

    The mask is a soft oval around the head, clipped to the bounds of the source image.
    """
    half_width = canvas.sample_uniform(1.1, 1.45)
    half_height = canvas.sample_uniform(1.4, 1.8)
    squareness = canvas.sample_uniform(0, 0.5)
    softness = canvas.sample_uniform(0.03, 0.25)
    head_sdf = compute_oval_sdf(
        canvas.u, canvas.v - _HEAD_CENTER_V, half_width, half_height, squareness
    )
    border_distance = canvas.dataset.atlas.compute_border_distance(canvas.rois, canvas.u, canvas.v)
    image_sdf = border_distance - _IMAGE_BORDER_MARGIN_EYE_DISTANCES
    return canvas.compute_opacity(torch.minimum(head_sdf, image_sdf), softness)


def crop_near_face(canvas: Canvas) -> None:
    """Simulate an image that ends close to the face or across an eye, with a replicated border.

    This resamples the source image, so it discards the pixels of earlier augmentations.
    """
    near_margin = torch.where(
        canvas.sample_bernoulli(_CROP_NEAR_EYE_PROBABILITY),
        canvas.sample_uniform(0.2, 0.7),
        canvas.sample_uniform(0.75, 1.5),
    )
    far_margin = canvas.sample_uniform(0.75, 1.5)
    is_flipped = canvas.sample_bernoulli(0.5)
    min_u = -torch.where(is_flipped, far_margin, near_margin)
    max_u = torch.where(is_flipped, near_margin, far_margin)
    min_v = canvas.sample_uniform(-1.1, -0.2)
    max_v = canvas.sample_uniform(0.8, 1.9)
    canvas.u = canvas.u.clamp(min_u, max_u)
    canvas.v = canvas.v.clamp(min_v, max_v)
    canvas.gray = canvas.sample_patches(canvas.rois)

    pupil_u = canvas.labels.pupil.real
    distance_outside = torch.maximum(min_u[:, 0] - pupil_u, pupil_u - max_u[:, 0])
    occluded_fraction = distance_outside / _CROP_RAMP_EYE_DISTANCES + _OCCLUDED_FRACTION_AT_BORDER
    occlusions.update_occlusion_labels(canvas, occluded_fraction.clamp(0, 1))


def symmetrize_patches(canvas: Canvas) -> None:
    """Resample each patch as one half and its mirror image, with a slight random warp.

    A symmetric background often resembles a face, so this produces many hard negatives.
    """
    source_side = torch.where(canvas.sample_bernoulli(0.5), 1, -1)
    u_warp = canvas.sample_smooth_noise(grid_size=4) * _SYMMETRY_WARP_EYE_DISTANCES
    v_warp = canvas.sample_smooth_noise(grid_size=4) * _SYMMETRY_WARP_EYE_DISTANCES
    canvas.u = canvas.u.abs() * source_side + u_warp
    canvas.v = canvas.v + v_warp
    canvas.gray = canvas.sample_patches(canvas.rois)


def draw_animal_face(canvas: Canvas) -> None:
    """Draw fur, a snout, and dark eyes, nose and mouth, like those of an animal or a toy.

    The datasets have few such negatives.
    """
    u = canvas.u - canvas.sample_normal(0, 0.03)
    v = canvas.v

    hair_rois = canvas.dataset.sample_hair(len(canvas))
    fur_rois = hair_rois.scale_size(_FUR_SOURCE_SCALE)
    fur_opacity = canvas.sample_uniform(-0.5, 0.9).clamp(min=0)
    canvas.blend_layer(canvas.sample_patches(fur_rois), fur_opacity)

    below_nose = v - canvas.sample_uniform(0.4, 1.0)
    snout_sdf = compute_oval_sdf(
        u,
        below_nose - _SNOUT_BELOW_NOSE_EYE_DISTANCES,
        half_width=canvas.sample_uniform(0.3, 0.6),
        half_height=canvas.sample_uniform(0.3, 0.6),
    )
    snout_log_gain = canvas.sample_normal(0.2, 0.35)
    canvas.gray = (
        canvas.gray * (canvas.compute_opacity(snout_sdf, softness=0.3) * snout_log_gain).exp()
    )

    eye_radius = canvas.sample_uniform(0.08, 0.2)
    eye_aspect_ratio = canvas.sample_uniform(0.7, 1.1)
    u_from_pupil = u.abs() - expand_to_pixels(canvas.labels.pupil[:, 1].real)
    eyes_sdf = compute_oval_sdf(u_from_pupil, v, eye_radius, eye_radius * eye_aspect_ratio)
    nose_sdf = compute_oval_sdf(
        u,
        below_nose,
        half_width=canvas.sample_uniform(0.1, 0.3),
        half_height=canvas.sample_uniform(0.08, 0.22),
    )
    mouth_offset = canvas.sample_uniform(0.25, 0.45)
    mouth_curvature = canvas.sample_normal(0, 0.4)
    below_mouth = below_nose - mouth_offset + mouth_curvature * u**2
    mouth_sdf = torch.minimum(
        _MOUTH_HALF_THICKNESS_EYE_DISTANCES - below_mouth.abs(),
        _MOUTH_HALF_WIDTH_EYE_DISTANCES - u.abs(),
    )
    features_sdf = torch.maximum(torch.maximum(eyes_sdf, nose_sdf), mouth_sdf)

    gain = canvas.sample_uniform(0.05, 0.45)
    log_texture = canvas.sample_smooth_noise(grid_size=20) * 0.4
    outline_noise = canvas.sample_smooth_noise(grid_size=12) * 0.02
    softness = canvas.sample_uniform(0.02, 0.12)
    intensity = canvas.gray * gain * log_texture.exp()
    canvas.blend_layer(intensity, canvas.compute_opacity(features_sdf + outline_noise, softness))
    canvas.gray = canvas.gray.clamp(max=255)
