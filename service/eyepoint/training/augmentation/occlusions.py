"""Draws occluders on faces and updates the eye labels. Textures are sampled from the dataset."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from eyepoint.training.augmentation.atlas import FaceRois
from eyepoint.training.augmentation.canvas import (
    Canvas,
    compute_oval_sdf,
    expand_to_pixels,
    rotate_axes,
)

type _SdfFunction = Callable[[Tensor, Tensor], Tensor]
"""A shape, as a function from u and v to its signed distance field."""

# An eye's occluded fraction is the fraction of these points, relative to its pupil, that an
# occluder contains. Between the two limits, the eye's occlusion label is unknown.
_PUPIL_PROBE_OFFSETS_EYE_DISTANCES = (0, 0.1, -0.1, 0.05j, -0.05j)
_MIN_OCCLUDED_FRACTION = 0.9
_MAX_VISIBLE_FRACTION = 0.1

_OFF_EYE_PROBABILITY = 0.3
_OFF_EYE_STD_EYE_DISTANCES = 0.5
_ON_EYE_STD_EYE_DISTANCES = 0.06
_DROP_SHADOW_MARGIN_EYE_DISTANCES = 0.04
# This is added before the logarithm, so that noise in dark regions does not dominate a texture.
_TEXTURE_OFFSET_GRAY_LEVELS = 20

# In a head with yaw, a mask's center moves sideways by this fraction of the nose's u.
_MASK_NOSE_SHIFT_RATIO = 0.4
_MASK_CENTER_V = 0.4
_MASK_NOSE_TIP_V = 0.7
_MASK_RIDGE_HALF_WIDTH_EYE_DISTANCES = 0.6
_MASK_STRAP_ANCHOR_U = 0.8
_MASK_STRAP_SLOPE = 0.6
_MASK_STRAP_INSET_EYE_DISTANCES = 0.1
_MASK_STRAP_HALF_LENGTH_EYE_DISTANCES = 0.25
_DARK_MASK_PROBABILITY = 0.4
_MASK_HEADWEAR_PROBABILITY = 0.3
_MASK_LABEL_WEIGHT_FACTOR = 0.7

_MIRRORED_LENS_PROBABILITY = 0.55
# A reflection is scaled by the skin intensity relative to this, to match the face's exposure.
_REFERENCE_SKIN_GRAY_LEVEL = 140
_TINTED_LENS_PROBABILITY = 0.2
_DARK_FRAME_PROBABILITY = 0.65
_FRAME_HALF_WIDTH_EYE_DISTANCES = 1.15

_CHEEK_FACE_POINT = 0.55 + 0.45j
_CHEEK_SOURCE_SCALE = 0.2
# A finger is shortened by this length times the square of its offset from the hand's axis.
_FINGER_SHORTENING_EYE_DISTANCES = 0.08
# Fingers are drawn this much wider than their spacing, so that there are no gaps between them.
_FINGER_OVERLAP_RATIO = 1.12
_CREASE_END_EYE_DISTANCES = 1.2

_HAIR_TIP_AMPLITUDE_EYE_DISTANCES = 0.05
_HAIR_TIP_FREQUENCY_RATIO = 0.37
# A hair texture is sampled with a small scale along the strands, which stretches it into streaks.
_HAIR_LONGITUDINAL_SOURCE_SCALE = 0.12
_HAIR_LATERAL_SOURCE_SCALE = 0.9
_BANGS_LATERAL_SOURCE_SCALE = 0.6

_BANGS_PROBABILITY = 0.5
_HEADWEAR_HALF_WIDTH_EYE_DISTANCES = 1.4
_HEADWEAR_TOP_V = -2
_HEADWEAR_SHADOW_MARGIN_EYE_DISTANCES = 0.15

_DARK_OBJECT_PROBABILITY = 0.5
_UNTEXTURED_OBJECT_PROBABILITY = 0.3


def draw_face_mask(canvas: Canvas) -> None:
    """Draw a mask over the nose and mouth, and add headwear to some of the patches."""
    nose_u = expand_to_pixels(canvas.labels.nose[:, 0].real.nan_to_num())
    u = canvas.u - nose_u * _MASK_NOSE_SHIFT_RATIO
    v = canvas.v

    # The top edge is highest on the ridge of the nose, and descends toward the cheeks.
    ridge_u = nose_u * (0.5 + 0.5 * v.clamp(0, _MASK_NOSE_TIP_V))
    ridge_distance = (canvas.u - ridge_u).abs() / _MASK_RIDGE_HALF_WIDTH_EYE_DISTANCES
    peak_v = canvas.sample_uniform(0.1, 0.42)
    cheek_drop = canvas.sample_uniform(0.03, 0.3)
    below_top_edge = v - (peak_v + cheek_drop * ridge_distance.tanh().square())
    half_width = canvas.sample_uniform(0.95, 1.35)
    half_height = canvas.sample_uniform(1.35, 2.1)
    squareness = canvas.sample_uniform(0, 0.6)
    softness = canvas.sample_uniform(0, 0.04)
    jaw_sdf = compute_oval_sdf(u, v - _MASK_CENTER_V, half_width, half_height, squareness)
    cloth_opacity = canvas.compute_opacity(torch.minimum(below_top_edge, jaw_sdf), softness)
    cloth = _generate_mask_cloth(canvas, u, nose_u)

    # Each strap crosses a side edge of the mask, and rises toward the ear.
    strap_half_thickness = canvas.sample_uniform(0.01, 0.035)
    below_strap = below_top_edge + (u.abs() - _MASK_STRAP_ANCHOR_U) * _MASK_STRAP_SLOPE
    u_from_strap_center = u.abs() - half_width + _MASK_STRAP_INSET_EYE_DISTANCES
    strap_sdf = torch.minimum(
        strap_half_thickness - below_strap.abs(),
        _MASK_STRAP_HALF_LENGTH_EYE_DISTANCES - u_from_strap_center.abs(),
    )
    canvas.blend_layer(cloth, torch.maximum(cloth_opacity, canvas.compute_opacity(strap_sdf)))
    canvas.labels.label_weight.mul_(_MASK_LABEL_WEIGHT_FACTOR)
    canvas.apply_with_probability(_MASK_HEADWEAR_PROBABILITY, draw_headwear)


def _generate_mask_cloth(canvas: Canvas, u: Tensor, nose_u: Tensor) -> Tensor:
    """Return the (n, h, w) intensities of a plain, pleated or patterned mask.

    `u` is measured from the center of the mask. The terms of the shading are log gains.
    """
    v = canvas.v
    gain = torch.where(
        canvas.sample_bernoulli(_DARK_MASK_PROBABILITY),
        canvas.sample_log_uniform(0.06, 0.6),
        canvas.sample_uniform(0.7, 2.0),
    )

    pleat_curvature = canvas.sample_normal(0, 0.2)
    pleat_warp = canvas.sample_smooth_noise(grid_size=4) * 0.04
    pleat_frequency = canvas.sample_uniform(2.5, 6)
    pleat_contrast = canvas.sample_uniform(-0.3, 0.35).clamp(min=0)
    pleat_v = v + pleat_curvature * u.square() + pleat_warp
    pleats = (pleat_v * pleat_frequency % 1 - 0.5) * pleat_contrast

    ridge_contrast = canvas.sample_normal(0, 0.15)
    ridge_sharpness = canvas.sample_log_uniform(1, 20)
    side_falloff = canvas.sample_uniform(0, 0.4)
    vertical_falloff = canvas.sample_uniform(-0.1, 0.35)
    shading = ridge_contrast * ((canvas.u - nose_u) * ridge_sharpness).tanh()
    shading = shading - side_falloff * u.square() - vertical_falloff * (v - _MASK_NOSE_TIP_V)

    texture = _sample_log_texture(canvas, canvas.dataset.sample_backgrounds(len(canvas)))
    pattern = texture * canvas.sample_log_uniform(0.02, 0.8)
    wrinkles = canvas.sample_smooth_noise(grid_size=6) * 0.05
    log_gain = pleats + shading + pattern + wrinkles
    return (canvas.estimate_skin_intensity() * gain * log_gain.exp()).clamp(max=255)


def draw_sunglasses(canvas: Canvas) -> None:
    """Draw dark or mirrored lenses that reflect a background image, and label the eyes occluded."""
    lens_sdf = _sample_lens_sdf(canvas, half_height=canvas.sample_uniform(0.24, 0.48))

    # A convex lens reflects its surroundings with barrel distortion about its center.
    lens_center_u = torch.where(canvas.u > 0, 0.5, -0.5) * canvas.sample_uniform(0.7, 1.1)
    lens_u = canvas.u - lens_center_u
    background_rois = canvas.dataset.sample_backgrounds(len(canvas), min_scale=0.08, max_scale=0.8)
    distortion = 1 + canvas.sample_uniform(0, 3) * (lens_u.square() + canvas.v.square())
    reflected = canvas.dataset.atlas.sample_pixels(
        background_rois, lens_u * distortion, canvas.v * distortion, canvas.pixel_size
    )
    gamma = canvas.sample_log_uniform(0.8, 2.5)
    reflected = 255 * (reflected / 255) ** gamma
    reflectance = torch.where(
        canvas.sample_bernoulli(_MIRRORED_LENS_PROBABILITY),
        canvas.sample_uniform(0.3, 1.5),
        canvas.sample_log_uniform(0.02, 0.3),
    )

    tint_gradient = (canvas.v * canvas.sample_uniform(0, 2.5)).clamp(-1, 1).exp()
    transmittance = canvas.sample_log_uniform(0.03, 0.6)
    skin_intensity = canvas.estimate_skin_intensity()
    exposure = skin_intensity / _REFERENCE_SKIN_GRAY_LEVEL
    intensity = skin_intensity * transmittance * tint_gradient + reflected * reflectance * exposure
    lens_opacity = canvas.sample_uniform(0.93, 1)
    canvas.blend_layer(intensity.clamp(max=255), canvas.compute_opacity(lens_sdf) * lens_opacity)
    _draw_glasses_frame(
        canvas,
        lens_sdf,
        half_thickness=canvas.sample_log_uniform(0.012, 0.08),
        opacity=canvas.sample_uniform(0.8, 1),
    )
    canvas.labels.occluded.fill_(1)
    canvas.labels.sunglasses.fill_(1)


def draw_eyeglasses(canvas: Canvas) -> None:
    """Draw clear or lightly tinted lenses, whose frame may cross the eye. Labels do not change."""
    lens_sdf = _sample_lens_sdf(canvas, half_height=canvas.sample_uniform(0.15, 0.34))
    transmittance = torch.where(
        canvas.sample_bernoulli(_TINTED_LENS_PROBABILITY),
        canvas.sample_uniform(0.55, 1),
        canvas.sample_uniform(0.88, 1),
    )
    haze = canvas.estimate_skin_intensity() * canvas.sample_uniform(-0.3, 0.3).clamp(min=0)
    haze_variation = 1 + canvas.sample_smooth_noise(grid_size=4) * 0.5
    canvas.blend_layer(
        canvas.gray * transmittance + haze * haze_variation, canvas.compute_opacity(lens_sdf)
    )
    _draw_glasses_frame(
        canvas,
        lens_sdf,
        half_thickness=canvas.sample_log_uniform(0.005, 0.04),
        opacity=canvas.sample_uniform(0.4, 1),
    )


def draw_hand(canvas: Canvas) -> None:
    """Draw four rounded fingers and a palm near an eye, textured with another face's cheek."""
    center = _sample_occluder_center(canvas)
    angle = canvas.sample_normal(math.pi / 2, 1.0)
    finger_width = canvas.sample_uniform(0.22, 0.36)
    fingertip_offset = canvas.sample_uniform(0.2, 0.9)

    def to_finger_coordinates(u: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return three coordinates of each point, relative to the hand and the nearest finger.

        They are the distance from `center` toward the wrist, the position across the finger from
        -1 to 1, and the distance from the fingertip toward the wrist.
        """
        longitudinal, lateral = rotate_axes(u - center.real, v - center.imag, angle)
        # The axes of the four fingers are at -1.5, -0.5, 0.5 and 1.5 finger widths.
        finger_axis = (lateral / finger_width).floor().clamp(-2, 1) + 0.5
        shortening = _FINGER_SHORTENING_EYE_DISTANCES * finger_axis.square()
        tip_distance = longitudinal + fingertip_offset - shortening
        return longitudinal, (lateral / finger_width - finger_axis) * 2, tip_distance

    def compute_sdf(u: Tensor, v: Tensor) -> Tensor:
        _, finger_position, tip_distance = to_finger_coordinates(u, v)
        tip_position = (1 - tip_distance * 2 / finger_width).clamp(min=0)
        radius = (finger_position.square() + tip_position.square()).sqrt()
        return (_FINGER_OVERLAP_RATIO - radius) * finger_width / 2

    longitudinal, finger_position, _ = to_finger_coordinates(canvas.u, canvas.v)
    head_rois = canvas.dataset.sample_heads(len(canvas))
    cheek_rois = head_rois.shift_origin(_CHEEK_FACE_POINT).scale_size(_CHEEK_SOURCE_SCALE)
    # The dark creases between the fingers fade out toward the palm.
    crease_contrast = canvas.sample_uniform(0.05, 0.8)
    crease_fade = (_CREASE_END_EYE_DISTANCES - longitudinal).clamp(0, 1)
    creases = finger_position.abs().clamp(max=1) ** 3 * crease_contrast * crease_fade
    side_lighting = finger_position * canvas.sample_normal(0, 0.08)
    log_gain = _sample_log_texture(canvas, cheek_rois) - creases + side_lighting
    base_intensity = canvas.estimate_skin_intensity() * canvas.sample_uniform(0.7, 1.4)
    _draw_occluder(canvas, compute_sdf, base_intensity * log_gain.exp())


def draw_hair(canvas: Canvas) -> None:
    """Draw a lock of hair near an eye, textured with the stretched hair of another head."""
    center = _sample_occluder_center(canvas)
    angle = canvas.sample_normal(math.pi / 2, 0.5)
    half_width = canvas.sample_log_uniform(0.22, 0.8)
    length = canvas.sample_uniform(0.1, 0.9)
    curvature = canvas.sample_normal(0, 0.25)
    tip_frequency = canvas.sample_uniform(20, 60)

    def to_strand_coordinates(u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Return the distances from `center` along the curved strands and across them."""
        longitudinal, lateral = rotate_axes(u - center.real, v - center.imag, angle)
        return longitudinal, lateral + curvature * longitudinal.square()

    def compute_sdf(u: Tensor, v: Tensor) -> Tensor:
        longitudinal, lateral = to_strand_coordinates(u, v)
        # The sum of two sine waves makes the strands end at irregular lengths.
        phase = lateral * tip_frequency
        tip_wave = phase.sin() + (phase * _HAIR_TIP_FREQUENCY_RATIO).sin()
        strand_length = length + _HAIR_TIP_AMPLITUDE_EYE_DISTANCES * tip_wave
        return torch.minimum(half_width - lateral.abs(), (strand_length - longitudinal) / 2)

    longitudinal, lateral = to_strand_coordinates(canvas.u, canvas.v)
    texture = canvas.dataset.atlas.sample_pixels(
        canvas.dataset.sample_hair(len(canvas)),
        lateral * _HAIR_LATERAL_SOURCE_SCALE,
        longitudinal * _HAIR_LONGITUDINAL_SOURCE_SCALE,
        canvas.pixel_size,
    )
    gain = canvas.sample_log_uniform(0.3, 1.3)
    _draw_occluder(canvas, compute_sdf, texture * gain)


def draw_headwear(canvas: Canvas) -> None:
    """Draw a cap, a hood or bangs down to about the eyebrows. Labels do not change."""
    edge_center_v = canvas.sample_uniform(-0.6, -0.14)
    edge_curvature = canvas.sample_normal(0.08, 0.1)
    edge_slope = canvas.sample_normal(0, 0.08)
    edge_v = edge_center_v + edge_curvature * canvas.u.square() + canvas.u * edge_slope

    hair_texture = canvas.dataset.atlas.sample_pixels(
        canvas.dataset.sample_hair(len(canvas)),
        canvas.u * _BANGS_LATERAL_SOURCE_SCALE,
        canvas.v * _HAIR_LONGITUDINAL_SOURCE_SCALE,
        canvas.pixel_size,
    )
    cloth_log_texture = _sample_log_texture(canvas, canvas.dataset.sample_backgrounds(len(canvas)))
    cloth_contrast = canvas.sample_log_uniform(0.05, 0.8)
    is_hair = canvas.sample_bernoulli(_BANGS_PROBABILITY)
    hair_gain = canvas.sample_log_uniform(0.2, 1)
    cloth_intensity = canvas.sample_log_uniform(12, 230)
    cloth_texture = cloth_intensity * (cloth_log_texture * cloth_contrast).exp()
    intensity = torch.where(is_hair, hair_texture * hair_gain, cloth_texture)

    edge_noise = is_hair * canvas.sample_smooth_noise(grid_size=16) * 0.05
    sdf = torch.minimum(
        edge_v - canvas.v + edge_noise, _HEADWEAR_HALF_WIDTH_EYE_DISTANCES - canvas.u.abs()
    )
    _draw_shadow(canvas, sdf + _HEADWEAR_SHADOW_MARGIN_EYE_DISTANCES, softness=0.3)
    sdf = torch.minimum(sdf, canvas.v - _HEADWEAR_TOP_V)
    canvas.blend_layer(intensity.clamp(max=255), canvas.compute_opacity(sdf, softness=0.03))


def draw_object(canvas: Canvas) -> None:
    """Draw an oval or a rectangle near an eye, to represent an eye patch, a phone, a cup or a brim.

    It is filled with a background texture or with a constant intensity.
    """
    center = _sample_occluder_center(canvas)
    angle = canvas.sample_uniform(0, math.pi)
    half_width = canvas.sample_log_uniform(0.25, 0.9)
    half_height = canvas.sample_log_uniform(0.2, 0.5)
    squareness = canvas.sample_uniform(0, 1)

    def compute_sdf(u: Tensor, v: Tensor) -> Tensor:
        object_u, object_v = rotate_axes(u - center.real, v - center.imag, angle)
        return compute_oval_sdf(object_u, object_v, half_width, half_height, squareness)

    texture = canvas.sample_patches(
        canvas.dataset.sample_backgrounds(len(canvas), min_scale=0.02, max_scale=0.2)
    )
    constant_intensity = torch.where(
        canvas.sample_bernoulli(_DARK_OBJECT_PROBABILITY),
        canvas.sample_uniform(0, 50),
        canvas.sample_uniform(0, 255),
    )
    is_untextured = canvas.sample_bernoulli(_UNTEXTURED_OBJECT_PROBABILITY)
    _draw_occluder(canvas, compute_sdf, torch.where(is_untextured, constant_intensity, texture))


def update_occlusion_labels(canvas: Canvas, occluded_fraction: Tensor) -> None:
    """Update the eye labels from the (n, 2) fraction of each eye that has become hidden.

    A fully hidden eye is labeled occluded, and a partly hidden eye unknown. An eye that is already
    labeled occluded, or as behind sunglasses, keeps that label.
    """
    labels = canvas.labels
    is_fully_hidden = occluded_fraction > _MIN_OCCLUDED_FRACTION
    is_partly_hidden = occluded_fraction > _MAX_VISIBLE_FRACTION
    labels.sunglasses.masked_fill_(is_fully_hidden & (labels.sunglasses != 1), 0)
    labels.occluded.masked_fill_(is_partly_hidden & (labels.occluded != 1), math.nan)
    labels.occluded.masked_fill_(is_fully_hidden, 1)


def _sample_occluder_center(canvas: Canvas) -> Tensor:
    """Return (n, 1, 1) complex points, usually close to a pupil and occasionally far from it.

    The pupil is the one on the patch's side of the face, or a random one for a centered patch.
    """
    patch_center_u = canvas.u.mean((1, 2), keepdim=True) + canvas.sample_normal(0, 0.1)
    right_pupil, left_pupil = map(expand_to_pixels, canvas.labels.pupil.unbind(1))
    pupil = torch.where(patch_center_u > 0, left_pupil, right_pupil)
    offset_std = torch.where(
        canvas.sample_bernoulli(_OFF_EYE_PROBABILITY),
        _OFF_EYE_STD_EYE_DISTANCES,
        _ON_EYE_STD_EYE_DISTANCES,
    )
    unit_offset = torch.complex(canvas.sample_normal(0, 1), canvas.sample_normal(0, 1))
    return pupil + unit_offset * offset_std


def _draw_occluder(canvas: Canvas, compute_sdf: _SdfFunction, intensity: Tensor) -> None:
    """Draw a shape with its drop shadow, and update the labels of the eyes that it hides."""
    sdf = compute_sdf(canvas.u, canvas.v)
    _draw_shadow(canvas, sdf + _DROP_SHADOW_MARGIN_EYE_DISTANCES, softness=0.15)
    softness = canvas.sample_log_uniform(0.005, 0.06)
    canvas.blend_layer(intensity.clamp(0, 255), canvas.compute_opacity(sdf, softness))
    probes = torch.stack(
        [canvas.labels.pupil + offset for offset in _PUPIL_PROBE_OFFSETS_EYE_DISTANCES], dim=2
    )
    is_probe_hidden = compute_sdf(probes.real, probes.imag) > 0
    update_occlusion_labels(canvas, is_probe_hidden.float().mean(dim=2))


def _draw_shadow(canvas: Canvas, sdf: Tensor, softness: float) -> None:
    attenuation = canvas.sample_uniform(0, 0.5)
    canvas.gray = canvas.gray * (1 - canvas.compute_opacity(sdf, softness) * attenuation)


def _sample_lens_sdf(canvas: Canvas, half_height: Tensor) -> Tensor:
    """Return the (n, h, w) signed distance field of a symmetric pair of random lenses."""
    half_eye_distance = expand_to_pixels(canvas.labels.pupil[:, 1].real)
    bridge_u = canvas.sample_normal(0, 0.03)
    lens_center_u = half_eye_distance * canvas.sample_uniform(1.0, 1.16)
    lens_center_v = half_height * canvas.sample_uniform(-0.25, 0.6)
    shear = canvas.sample_normal(0, 0.12)
    half_width = half_eye_distance * canvas.sample_uniform(0.74, 1.0)
    squareness = canvas.sample_uniform(0, 0.85)
    lens_u = (canvas.u - bridge_u).abs() - lens_center_u
    lens_v = canvas.v - lens_center_v + lens_u * shear
    return compute_oval_sdf(lens_u, lens_v, half_width, half_height, squareness)


def _draw_glasses_frame(
    canvas: Canvas, lens_sdf: Tensor, half_thickness: Tensor, opacity: Tensor
) -> None:
    """Draw the rims of the lenses, and a horizontal bar that forms the bridge and the temples."""
    bar_v = canvas.sample_normal(-0.08, 0.04)
    bar_sdf = torch.minimum(half_thickness - (canvas.v - bar_v).abs(), -lens_sdf)
    bar_sdf = torch.minimum(bar_sdf, _FRAME_HALF_WIDTH_EYE_DISTANCES - canvas.u.abs())
    frame_sdf = torch.maximum(half_thickness - lens_sdf.abs(), bar_sdf)
    gain = torch.where(
        canvas.sample_bernoulli(_DARK_FRAME_PROBABILITY),
        canvas.sample_uniform(0.03, 0.5),
        canvas.sample_uniform(0.4, 2),
    )
    highlights = (canvas.sample_smooth_noise(grid_size=6) * canvas.sample_uniform(0, 0.6)).exp()
    intensity = canvas.estimate_skin_intensity() * gain * highlights
    # A frame that is thinner than a pixel covers only part of each pixel that it crosses.
    pixel_coverage = (2 * half_thickness / canvas.pixel_size).clamp(max=1)
    canvas.blend_layer(
        intensity.clamp(max=255), canvas.compute_opacity(frame_sdf) * pixel_coverage * opacity
    )


def _sample_log_texture(canvas: Canvas, rois: FaceRois) -> Tensor:
    """Return the (n, h, w) log intensities of `rois`, with each patch's mean subtracted."""
    log_intensity = (canvas.sample_patches(rois) + _TEXTURE_OFFSET_GRAY_LEVELS).log()
    return log_intensity - log_intensity.mean((1, 2), keepdim=True)
