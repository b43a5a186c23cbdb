"""Simulates lighting, optics and sensors that the datasets lack. Labels do not change."""

import math

import torch
from torch import Tensor

from eyepoint.training.augmentation.canvas import Canvas, compute_oval_sdf, rotate_axes

_MAX_GLARE_SPOT_COUNT = 3
_GLARE_SPOT_PROBABILITY = 0.6

_LENS_BAND_HALF_WIDTH_EYE_DISTANCES = 1
_LENS_BAND_HALF_HEIGHT_EYE_DISTANCES = 0.3
# A reflection is scaled by the skin intensity relative to this, to match the face's exposure.
_REFERENCE_SKIN_GRAY_LEVEL = 130

_EYE_SOCKET_CENTER_U = 0.45
_EYE_SOCKET_CENTER_V = -0.03
_SOCKET_SHADOW_PROBABILITY = 0.5

_HEAD_CENTER_V = 0.2
_NECK_TOP_V = 1.2
_NECK_LENGTH_EYE_DISTANCES = 0.8
# Below the neck, the silhouette's half width grows by this much for each unit of v.
_SHOULDER_SLOPE = 1.1

_MIN_BLUR_SIGMA_PIXELS = 0.3
# An exponent above 1 makes a weak blur or weak noise more likely than a strong one.
_BLUR_STRENGTH_EXPONENT = 1.5
_NOISE_STRENGTH_EXPONENT = 4
# The kernel's exponent is clamped, so that its weights do not become slow subnormal floats.
_MIN_LOG_KERNEL_WEIGHT = -30

_JPEG_BLOCK_SIZE_PIXELS = 8

# The target is a mean intensity on a scale from 0 to 1.
_AUTO_EXPOSURE_TARGET = 0.42
_MAX_AUTO_EXPOSURE_GAIN = 6
_UNDEREXPOSURE_PROBABILITY = 0.1
_HAZE_GRAY_LEVEL = 200


def add_glare(canvas: Canvas) -> None:
    """Add small specular highlights near each pupil, as from a lamp or a screen."""
    u_from_pupil = canvas.u - canvas.get_nearest_pupil_u()
    highlights = torch.zeros_like(canvas.gray)
    for _ in range(_MAX_GLARE_SPOT_COUNT):
        spot_u = u_from_pupil - canvas.sample_normal(0, 0.1)
        spot_v = canvas.v - canvas.sample_normal(-0.01, 0.08)
        half_width = canvas.sample_log_uniform(0.012, 0.13)
        half_height = canvas.sample_log_uniform(0.012, 0.07)
        squareness = canvas.sample_uniform(0, 1)
        angle = canvas.sample_normal(0, 0.5)
        softness = canvas.sample_log_uniform(0.003, 0.05)
        intensity = canvas.sample_log_uniform(25, 300)
        is_present = canvas.sample_bernoulli(_GLARE_SPOT_PROBABILITY)
        spot_u, spot_v = rotate_axes(spot_u, spot_v, angle)
        sdf = compute_oval_sdf(spot_u, spot_v, half_width, half_height, squareness)
        highlights += canvas.compute_opacity(sdf, softness) * intensity * is_present
    canvas.gray = (canvas.gray + highlights).clamp(max=255)


def add_lamp_reflection(canvas: Canvas) -> None:
    """Add a large, saturated highlight with a halo to each lens. It may hide the whole iris."""
    spot_u = canvas.u - canvas.get_nearest_pupil_u() - canvas.sample_normal(0, 0.14)
    spot_v = canvas.v - canvas.sample_normal(0, 0.1)
    half_width = canvas.sample_uniform(0.04, 0.15)
    half_height = half_width * canvas.sample_uniform(0.55, 1.15)
    squareness = canvas.sample_uniform(0, 0.9)
    angle = canvas.sample_normal(0, 0.3)
    outline_noise = canvas.sample_smooth_noise(grid_size=8) * 0.008
    halo_decay_length = canvas.sample_log_uniform(0.008, 0.05)
    max_halo_opacity = canvas.sample_uniform(0.1, 0.6)
    intensity = canvas.sample_uniform(205, 255)
    spot_u, spot_v = rotate_axes(spot_u, spot_v, angle)
    sdf = compute_oval_sdf(spot_u, spot_v, half_width, half_height, squareness) + outline_noise
    halo_opacity = (sdf.clamp(max=0) / halo_decay_length).exp() * max_halo_opacity
    canvas.blend_layer(
        intensity, torch.maximum(canvas.compute_opacity(sdf, softness=0.02), halo_opacity)
    )


def add_scene_reflection(canvas: Canvas) -> None:
    """Add the bright parts of a background image across the eyes, as clear lenses reflect them."""
    background = canvas.sample_patches(
        canvas.dataset.sample_backgrounds(len(canvas), min_scale=0.1, max_scale=1.0)
    )
    threshold = canvas.sample_uniform(-20, 50)
    reflectance = canvas.sample_log_uniform(0.15, 0.8)
    highlights = (background - background.mean((1, 2), keepdim=True) - threshold).clamp(min=0)
    row_mask = canvas.compute_opacity(
        _LENS_BAND_HALF_HEIGHT_EYE_DISTANCES - canvas.v.abs(), softness=0.05
    )
    column_mask = canvas.compute_opacity(
        _LENS_BAND_HALF_WIDTH_EYE_DISTANCES - canvas.u.abs(), softness=0.05
    )
    reflected = highlights * (row_mask * column_mask) * reflectance
    reflected = reflected * canvas.estimate_skin_intensity() / _REFERENCE_SKIN_GRAY_LEVEL
    canvas.gray = (canvas.gray + reflected).clamp(max=255)


def darken_eye_region(canvas: Canvas) -> None:
    """Cast the shadow of the brows or of a hat's brim on the eyes.

    The eyes remain visible, so these patches are negatives for the sunglasses output.
    """
    sockets_sdf = compute_oval_sdf(
        canvas.u.abs() - _EYE_SOCKET_CENTER_U,
        canvas.v - _EYE_SOCKET_CENTER_V,
        half_width=canvas.sample_uniform(0.3, 0.6),
        half_height=canvas.sample_uniform(0.16, 0.3),
    )
    brim_edge_v = canvas.sample_uniform(0.1, 0.6)
    brim_slope = canvas.sample_normal(0, 0.25)
    brim_sdf = brim_edge_v - canvas.v + canvas.u * brim_slope
    sdf = torch.where(canvas.sample_bernoulli(_SOCKET_SHADOW_PROBABILITY), sockets_sdf, brim_sdf)
    softness = canvas.sample_uniform(0.08, 0.3)
    attenuation = canvas.sample_uniform(0.3, 0.75)
    canvas.gray = canvas.gray * (1 - canvas.compute_opacity(sdf, softness) * attenuation)


def simulate_backlight(canvas: Canvas) -> None:
    """Underexpose the head and shoulders and overexpose the background, as in front of a window."""
    head_sdf = compute_oval_sdf(
        canvas.u,
        canvas.v - _HEAD_CENTER_V,
        half_width=canvas.sample_uniform(1.05, 1.5),
        half_height=canvas.sample_uniform(1.6, 2.2),
    )
    below_neck_top = canvas.v - _NECK_TOP_V
    body_half_width = below_neck_top.clamp(min=_NECK_LENGTH_EYE_DISTANCES) * _SHOULDER_SLOPE
    body_sdf = torch.minimum(below_neck_top, body_half_width - canvas.u.abs())

    target_skin_intensity = canvas.sample_log_uniform(14, 70)
    foreground_gain = (target_skin_intensity / (canvas.estimate_skin_intensity() + 1)).clamp(max=1)
    foreground_offset = canvas.sample_uniform(0, 20)
    background_gain = canvas.sample_uniform(0, 1.5)
    background_offset = canvas.sample_uniform(120, 255)
    softness = canvas.sample_uniform(0.02, 0.25)
    foreground = canvas.gray * foreground_gain + foreground_offset
    canvas.gray = (canvas.gray * background_gain + background_offset).clamp(max=255)
    canvas.blend_layer(
        foreground, canvas.compute_opacity(torch.maximum(head_sdf, body_sdf), softness)
    )


def blur_patches(canvas: Canvas, max_sigma: float) -> None:
    """Apply an anisotropic Gaussian blur, to simulate defocus, camera shake or upscaling.

    `max_sigma` is in frontal eye distances.
    """
    strength = canvas.sample_uniform(0, 1) ** _BLUR_STRENGTH_EXPONENT
    sigma_pixels = strength * max_sigma / canvas.pixel_size + _MIN_BLUR_SIGMA_PIXELS
    anisotropy = canvas.sample_normal(0, 0.3).exp()
    canvas.gray = _apply_gaussian_blur(
        canvas.gray, sigma_pixels * anisotropy, sigma_pixels / anisotropy
    )


def sharpen_patches(canvas: Canvas) -> None:
    """Apply an unsharp mask, as webcams and phones do."""
    sigma_pixels = canvas.sample_uniform(0.6, 1.5)
    amount = canvas.sample_uniform(0.3, 1.5)
    detail = canvas.gray - _apply_gaussian_blur(canvas.gray, sigma_pixels, sigma_pixels)
    canvas.gray = (canvas.gray + detail * amount).clamp(0, 255)


def simulate_jpeg(canvas: Canvas) -> None:
    """Quantize the DCT coefficients of each 8x8 block. h and w must be multiples of 8."""
    block_size = _JPEG_BLOCK_SIZE_PIXELS
    indices = torch.arange(block_size, device=canvas.gray.device)
    dct_matrix = ((indices + 0.5) * indices[:, None] * math.pi / block_size).cos()
    dct_matrix /= dct_matrix.norm(dim=1, keepdim=True)
    # The blocks have the shape (n, h / 8, w / 8, 8, 8).
    blocks = (
        canvas.gray.unflatten(2, (-1, block_size)).unflatten(1, (-1, block_size)).transpose(2, 3)
    )
    # As in JPEG's own tables, the quantization step grows with the frequency.
    base_step = canvas.sample_log_uniform(2, 14)[..., None, None]
    steps = base_step * (1 + (indices + indices[:, None]) / 2)
    coefficients = dct_matrix @ blocks @ dct_matrix.T
    decoded = dct_matrix.T @ ((coefficients / steps).round() * steps) @ dct_matrix
    canvas.gray = decoded.transpose(2, 3).reshape(canvas.gray.shape).clamp(0, 255)


def simulate_camera(canvas: Canvas, max_noise_std: float) -> Tensor:
    """Return the final (n, 1, h, w) patches, as floats rounded to whole gray levels.

    This applies gamma, uneven illumination, exposure, haze and sensor noise, and leaves `canvas`
    unchanged. `max_noise_std` is in gray levels, at an exposure of 1.
    """
    gamma = canvas.sample_log_uniform(0.62, 1.6)
    log_illumination = canvas.sample_smooth_noise(grid_size=3) * canvas.sample_uniform(0, 0.35)
    patches = (canvas.gray.clamp(0, 255) + 0.5) / 256
    patches = patches.log_().mul_(gamma).add_(log_illumination).exp_()

    # Without this partial auto-exposure, a dark image would often be underexposed to black.
    auto_exposure_gain = _AUTO_EXPOSURE_TARGET / patches.mean((1, 2), keepdim=True)
    auto_exposure_strength = canvas.sample_uniform(0.2, 0.9)
    patches *= auto_exposure_gain.clamp(max=_MAX_AUTO_EXPOSURE_GAIN) ** auto_exposure_strength

    base_exposure = canvas.sample_log_uniform(0.6, 1.6)
    is_underexposed = canvas.sample_bernoulli(_UNDEREXPOSURE_PROBABILITY)
    exposure = base_exposure * torch.where(is_underexposed, canvas.sample_uniform(0.15, 0.7), 1)
    haze = canvas.sample_uniform(-1.0, 0.35).clamp(min=0)
    patches = patches.mul_((1 - haze) * exposure * 255).add_(haze * exposure * _HAZE_GRAY_LEVEL)

    unit_noise = torch.randn_like(patches)
    noise_strength = canvas.sample_uniform(0, 1) ** _NOISE_STRENGTH_EXPONENT
    patches += unit_noise.mul_(noise_strength * max_noise_std * exposure.sqrt())
    # A shape of zero size yields NaN pixels. That is rare, but one such patch would make the
    # network's weights NaN.
    return patches.nan_to_num_().clamp_(0, 255).round_()[:, None]


def _apply_gaussian_blur(gray: Tensor, sigma_x: Tensor, sigma_y: Tensor) -> Tensor:
    """Blur (n, h, w) patches, each with its own (n, 1, 1) sigmas in pixels."""

    def build_blur_matrix(size: int, sigma: Tensor) -> Tensor:
        indices = torch.arange(size, device=gray.device)
        log_weights = -((indices - indices[:, None]) / sigma).square() / 2
        return log_weights.clamp(min=_MIN_LOG_KERNEL_WEIGHT).softmax(dim=2)

    _, height, width = gray.shape
    return build_blur_matrix(height, sigma_y) @ gray @ build_blur_matrix(width, sigma_x).mT
