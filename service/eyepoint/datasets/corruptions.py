"""Corruptions that make a difficult test image from a labeled face.

Each takes an image, the labeled eyes in that image's pixels and a random generator, and returns a
new image. Each `_RANGE` constant holds the bounds of a uniform distribution.
"""

import cmath
import math
from collections.abc import Callable
from random import Random
from typing import NamedTuple

import cv2
import numpy as np

from eyepoint.datasets import occlusion_drawing
from eyepoint.imaging.geometry import AffineTransform, EyePair, Side
from eyepoint.imaging.pyramid import GrayImage, Pyramid

_JITTER_LOG_SCALE_RANGE = (-0.1, 0.1)
_JITTER_ROLL_RANGE_RADIANS = (-0.1, 0.1)
_JITTER_SHIFT_RANGE_PIXELS = (-4, 4)
_BLUR_SIGMA_RANGE_EYE_DISTANCES = (0.02, 0.07)
_DARK_GAIN_RANGE = (0.08, 0.3)
_DARK_NOISE_STD_RANGE_GRAY_LEVELS = (1, 3)
_SMALL_EYE_DISTANCE_RANGE_PIXELS = (11, 24)
_TILT_RANGE_DEGREES = (20, 45)
_CROP_WIDTH_RANGE_PIXELS = (200, 800)
_EXIF_UPSIDE_DOWN = 3
_EXIF_SIDEWAYS = (6, 8)


class _MarginRanges(NamedTuple):
    """The ranges of a crop's margins, in eye distances from the midpoint of the eyes."""

    side: tuple[float, float]
    top: tuple[float, float]
    bottom: tuple[float, float]


_WHOLE_FACE_MARGINS = _MarginRanges(side=(1.0, 1.2), top=(0.8, 1.1), bottom=(1.7, 2))
_PARTIAL_FACE_MARGINS = _MarginRanges(side=(0.9, 1.2), top=(0.3, 0.5), bottom=(1.2, 1.6))


class CorruptedSample(NamedTuple):
    """A corrupted image and its ground truth."""

    gray: GrayImage
    """The (height, width) image."""
    transform: AffineTransform
    """The transform from the pixels of `gray` to those of the source image."""
    eyes: EyePair
    """The labeled eyes, in the pixels of `gray`."""
    occluded_side: Side | None = None
    """The eye that an occluder was drawn over, if any."""


type Corruption = Callable[[Pyramid, EyePair, Random], CorruptedSample]


def warp_sample(
    pyramid: Pyramid, eyes: EyePair, transform: AffineTransform, width: float, height: float
) -> CorruptedSample:
    """Warp an image and its eyes. `transform` maps the output's pixels to the source image's."""
    gray = pyramid.warp_patch(transform, max(round(width), 1), max(round(height), 1))
    return CorruptedSample(gray, transform, EyePair(*map(transform.to_patch, eyes)))


def copy_image(pyramid: Pyramid, eyes: EyePair, rng: Random) -> CorruptedSample:
    """Return an unmodified copy of the image."""
    return warp_sample(pyramid, eyes, AffineTransform.from_scale(1), pyramid.width, pyramid.height)


def jitter_image(pyramid: Pyramid, eyes: EyePair, rng: Random) -> CorruptedSample:
    """Scale, rotate and shift the image slightly, as between two consecutive video frames."""
    log_scale = rng.uniform(*_JITTER_LOG_SCALE_RANGE)
    roll = rng.uniform(*_JITTER_ROLL_RANGE_RADIANS)
    shift_x = rng.uniform(*_JITTER_SHIFT_RANGE_PIXELS)
    shift_y = rng.uniform(*_JITTER_SHIFT_RANGE_PIXELS)
    x_basis = cmath.exp(complex(log_scale, roll))
    origin = eyes.midpoint * (1 - x_basis) + complex(shift_x, shift_y)
    transform = AffineTransform(origin, x_basis, x_basis * 1j)
    return warp_sample(pyramid, eyes, transform, pyramid.width, pyramid.height)


def blur_image(pyramid: Pyramid, eyes: EyePair, rng: Random) -> CorruptedSample:
    """Apply a Gaussian blur whose sigma is proportional to the eye distance."""
    sample = copy_image(pyramid, eyes, rng)
    sigma_pixels = abs(eyes.eye_vector) * rng.uniform(*_BLUR_SIGMA_RANGE_EYE_DISTANCES)
    cv2.GaussianBlur(sample.gray, (0, 0), sigma_pixels, dst=sample.gray)
    return sample


def darken_image(pyramid: Pyramid, eyes: EyePair, rng: Random) -> CorruptedSample:
    """Underexpose the image and add Gaussian sensor noise."""
    sample = copy_image(pyramid, eyes, rng)
    noise_rng = np.random.default_rng(rng.getrandbits(32))
    noise_std = rng.uniform(*_DARK_NOISE_STD_RANGE_GRAY_LEVELS)
    noise = noise_rng.normal(0, noise_std, sample.gray.shape)
    gain = rng.uniform(*_DARK_GAIN_RANGE)
    sample.gray[:] = (sample.gray * gain + noise).round().clip(0, 255)
    return sample


def downscale_image(pyramid: Pyramid, eyes: EyePair, rng: Random) -> CorruptedSample:
    """Resize the image so that the eye distance is in `_SMALL_EYE_DISTANCE_RANGE_PIXELS`."""
    downscale_factor = abs(eyes.eye_vector) / rng.uniform(*_SMALL_EYE_DISTANCE_RANGE_PIXELS)
    width = pyramid.width / downscale_factor
    height = pyramid.height / downscale_factor
    return warp_sample(pyramid, eyes, AffineTransform.from_scale(downscale_factor), width, height)


def occlude_eye(pyramid: Pyramid, eyes: EyePair, rng: Random) -> CorruptedSample:
    """Draw a hand, hair or an eye patch over one of the eyes."""
    sample = copy_image(pyramid, eyes, rng)
    side = rng.choice(list(Side))
    pupil = sample.eyes.get_eye(side)
    eye_vector = sample.eyes.get_eye(side.opposite) - pupil
    occlusion_drawing.draw_random_occluder(sample.gray, pupil, eye_vector, rng)
    return CorruptedSample(sample.gray, sample.transform, sample.eyes, side)


def tilt_face(pyramid: Pyramid, eyes: EyePair, rng: Random) -> CorruptedSample:
    """Rotate the image about the eyes' midpoint, to a roll of either sign."""
    roll = math.radians(rng.uniform(*_TILT_RANGE_DEGREES)) * rng.choice((-1, 1))
    x_basis = cmath.rect(1, cmath.phase(eyes.eye_vector) - roll)
    origin = eyes.midpoint - eyes.midpoint * x_basis
    transform = AffineTransform(origin, x_basis, x_basis * 1j)
    return warp_sample(pyramid, eyes, transform, pyramid.width, pyramid.height)


def rotate_image(pyramid: Pyramid, eyes: EyePair, rng: Random) -> CorruptedSample:
    """Rotate the whole image by 90, 180 or 270 degrees."""
    orientation = rng.choice((_EXIF_UPSIDE_DOWN, *_EXIF_SIDEWAYS))
    transform = AffineTransform.from_exif_orientation(orientation, pyramid.width, pyramid.height)
    if orientation in _EXIF_SIDEWAYS:
        return warp_sample(pyramid, eyes, transform, pyramid.height, pyramid.width)
    return warp_sample(pyramid, eyes, transform, pyramid.width, pyramid.height)


def crop_whole_face(pyramid: Pyramid, eyes: EyePair, rng: Random) -> CorruptedSample:
    """Crop so that the whole face fills the image."""
    return _crop_with_margins(pyramid, eyes, _WHOLE_FACE_MARGINS, rng)


def crop_partial_face(pyramid: Pyramid, eyes: EyePair, rng: Random) -> CorruptedSample:
    """Crop at the eyebrows, and between the mouth and the chin."""
    return _crop_with_margins(pyramid, eyes, _PARTIAL_FACE_MARGINS, rng)


def _crop_with_margins(
    pyramid: Pyramid, eyes: EyePair, margins: _MarginRanges, rng: Random
) -> CorruptedSample:
    """Return a roll-aligned crop with random margins, resized to a random width."""
    side_margin = rng.uniform(*margins.side)
    top_margin = rng.uniform(*margins.top)
    bottom_margin = rng.uniform(*margins.bottom)
    width = rng.uniform(*_CROP_WIDTH_RANGE_PIXELS)
    height = width * (top_margin + bottom_margin) / (2 * side_margin)
    x_basis = eyes.eye_vector * 2 * side_margin / width
    transform = AffineTransform(
        eyes.get_point_at(complex(-side_margin, -top_margin)), x_basis, x_basis * 1j
    )
    return warp_sample(pyramid, eyes, transform, width, height)


CORRUPTIONS_BY_ROW_NAME: dict[str, Corruption] = {
    "plain": copy_image,
    "blurred": blur_image,
    "dark": darken_image,
    "small": downscale_image,
    "covered": occlude_eye,
    "tilted": tilt_face,
    "turned": rotate_image,
    "filling": crop_whole_face,
    "cropped": crop_partial_face,
}
"""The rows that `eyepoint stress` prints, in order. The model card uses the same row names."""

QUALITY_CORRUPTIONS: tuple[Corruption, ...] = (
    copy_image,
    blur_image,
    darken_image,
    downscale_image,
    occlude_eye,
)
"""The corruptions that confidence is calibrated on, in equal proportions."""
