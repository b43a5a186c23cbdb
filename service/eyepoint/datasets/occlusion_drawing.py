"""Draws occluders over an eye with OpenCV, so that evaluation does not need PyTorch.

Training draws different occluders, in `eyepoint.training.augmentation.occlusions`.

Each function modifies the (height, width) image `gray` in place. Points are in its pixels.
`eye_vector` points from the occluded eye to the other eye, and its length is the eye distance.
Random lengths are drawn in eye distances, angles in radians and intensities in gray levels.
"""

import cmath
from random import Random

import cv2

from eyepoint.imaging.pyramid import GrayImage

# OpenCV draws with subpixel precision when it is given fixed-point coordinates.
_FRACTION_BITS = 4
# The center of the top-left pixel is (0.5, 0.5) in eyepoint, and (0, 0) in OpenCV.
_PIXEL_CENTER = 0.5 + 0.5j

_CENTER_OFFSET_X_RANGE_EYE_DISTANCES = (-0.1, 0.04)
_CENTER_OFFSET_Y_RANGE_EYE_DISTANCES = (-0.06, 0.06)

_FINGER_OFFSETS_FINGER_WIDTHS = (-1.5, -0.5, 0.5, 1.5)
_FINGER_SPACING_FINGER_WIDTHS = 0.9
_FINGER_HIGHLIGHT_FINGER_WIDTHS = 0.7
_FINGER_LENGTH_EYE_DISTANCES = 1.6
# The hand is reversed if its direction has a larger cosine with `eye_vector`, because it would
# also occlude the other eye.
_MAX_HAND_DIRECTION_COSINE = 0.3

_HAIR_ROOT_OFFSET_EYE_DISTANCES = 1.1
_HAIR_STRAND_COUNT = 14
_HAIR_STRAND_WIDTH_EYE_DISTANCES = 0.03

_STRAP_PROBABILITY = 0.5
_STRAP_LENGTH_EYE_DISTANCES = 1.1
_STRAP_OUTER_LENGTH_RATIO = 0.6
_STRAP_WIDTH_EYE_DISTANCES = 0.05


def draw_random_occluder(gray: GrayImage, pupil: complex, eye_vector: complex, rng: Random) -> None:
    """Draw a hand, hair or an eye patch over `pupil`."""
    occluder = rng.choice(("hand", "hair", "eye_patch"))
    offset_x = rng.uniform(*_CENTER_OFFSET_X_RANGE_EYE_DISTANCES)
    offset_y = rng.uniform(*_CENTER_OFFSET_Y_RANGE_EYE_DISTANCES)
    center = pupil + eye_vector * complex(offset_x, offset_y)
    if occluder == "hand":
        skin_intensity = _get_intensity(gray, pupil + eye_vector / 2)
        _draw_hand(gray, center, eye_vector, skin_intensity, rng)
    elif occluder == "hair":
        _draw_hair(gray, center, abs(eye_vector), rng)
    else:
        _draw_eye_patch(gray, center, eye_vector, rng)


def _draw_hand(
    gray: GrayImage, center: complex, eye_vector: complex, skin_intensity: float, rng: Random
) -> None:
    """Draw four parallel fingers, each as a dark line under a narrower and lighter one."""
    hand_intensity = skin_intensity * rng.uniform(0.65, 1.25)
    angle = rng.uniform(0.9, 3.1)
    wrist_vector = eye_vector * cmath.rect(1, angle) * _get_horizontal_sign(eye_vector)
    if (wrist_vector / eye_vector).real >= _MAX_HAND_DIRECTION_COSINE:
        wrist_vector = -wrist_vector
    finger_width = rng.uniform(0.17, 0.26)
    width_pixels = abs(eye_vector) * finger_width
    highlight_width_pixels = width_pixels * _FINGER_HIGHLIGHT_FINGER_WIDTHS
    for offset in _FINGER_OFFSETS_FINGER_WIDTHS:
        anchor = center + wrist_vector * 1j * offset * finger_width * _FINGER_SPACING_FINGER_WIDTHS
        tip = anchor - wrist_vector * rng.uniform(0.15, 0.4)
        base = anchor + wrist_vector * _FINGER_LENGTH_EYE_DISTANCES
        outline_intensity = hand_intensity * rng.uniform(0.5, 0.85)
        highlight_intensity = hand_intensity * rng.uniform(0.9, 1.1)
        _draw_line(gray, tip, base, width_pixels, outline_intensity)
        _draw_line(gray, tip, base, highlight_width_pixels, highlight_intensity)


def _draw_hair(gray: GrayImage, center: complex, eye_distance: float, rng: Random) -> None:
    """Draw a nearly vertical lock of hair, as one thick line and several thin strands."""
    dark_intensity = rng.uniform(8, 60)
    light_intensity = rng.uniform(30, 190)
    intensity = rng.choice((dark_intensity, light_intensity))
    angle = cmath.pi / 2 + rng.uniform(-0.5, 0.5)
    down_vector = eye_distance * cmath.rect(1, angle)
    root = center - down_vector * _HAIR_ROOT_OFFSET_EYE_DISTANCES
    tip = center + down_vector * rng.uniform(0.15, 0.9)
    lock_width_pixels = eye_distance * rng.uniform(0.4, 0.6)
    _draw_line(gray, root, tip, lock_width_pixels, intensity)
    strand_width_pixels = eye_distance * _HAIR_STRAND_WIDTH_EYE_DISTANCES
    for _ in range(_HAIR_STRAND_COUNT):
        lateral_offset = down_vector * 1j * rng.uniform(-0.36, 0.36)
        tip_offset = down_vector * complex(rng.uniform(0, 0.4), rng.uniform(-0.1, 0.1))
        strand_intensity = intensity * rng.uniform(0.5, 1.6)
        strand_tip = tip + lateral_offset + tip_offset
        _draw_line(gray, root + lateral_offset, strand_tip, strand_width_pixels, strand_intensity)


def _draw_eye_patch(gray: GrayImage, center: complex, eye_vector: complex, rng: Random) -> None:
    """Draw a filled ellipse, with or without a strap."""
    eye_distance = abs(eye_vector)
    dark_intensity = rng.uniform(0, 50)
    arbitrary_intensity = rng.uniform(0, 255)
    intensity = rng.choice((dark_intensity, arbitrary_intensity))
    semi_axes = complex(rng.uniform(0.27, 0.42), rng.uniform(0.2, 0.36)) * eye_distance
    angle = cmath.phase(eye_vector) + rng.uniform(-0.4, 0.4)
    _fill_ellipse(gray, center, semi_axes, angle, intensity)
    if rng.random() < _STRAP_PROBABILITY:
        strap_angle = rng.uniform(-0.7, -0.4) * _get_horizontal_sign(eye_vector)
        strap_vector = eye_vector * cmath.rect(_STRAP_LENGTH_EYE_DISTANCES, strap_angle)
        start = center - strap_vector * _STRAP_OUTER_LENGTH_RATIO
        width_pixels = eye_distance * _STRAP_WIDTH_EYE_DISTANCES
        _draw_line(gray, start, center + strap_vector, width_pixels, intensity)


def _get_horizontal_sign(vector: complex) -> int:
    return 1 if vector.real > 0 else -1


def _get_intensity(gray: GrayImage, point: complex) -> float:
    """Return the value of the pixel at `point`, which is clamped to the image."""
    row = min(max(int(point.imag), 0), gray.shape[0] - 1)
    column = min(max(int(point.real), 0), gray.shape[1] - 1)
    return float(gray[row, column])


def _to_fixed_point(point: complex) -> tuple[int, int]:
    return int(point.real * 2**_FRACTION_BITS), int(point.imag * 2**_FRACTION_BITS)


def _draw_line(
    gray: GrayImage, start: complex, end: complex, width_pixels: float, intensity: float
) -> None:
    cv2.line(
        gray,
        _to_fixed_point(start - _PIXEL_CENTER),
        _to_fixed_point(end - _PIXEL_CENTER),
        color=(intensity,),
        thickness=max(round(width_pixels), 1),
        lineType=cv2.LINE_AA,
        shift=_FRACTION_BITS,
    )


def _fill_ellipse(
    gray: GrayImage, center: complex, semi_axes: complex, angle_radians: float, intensity: float
) -> None:
    cv2.ellipse(
        gray,
        _to_fixed_point(center - _PIXEL_CENTER),
        _to_fixed_point(semi_axes),
        angle=angle_radians * 180 / cmath.pi,
        startAngle=0,
        endAngle=360,
        color=(intensity,),
        thickness=cv2.FILLED,
        lineType=cv2.LINE_AA,
        shift=_FRACTION_BITS,
    )
