"""Coordinate conventions: transforming an image transforms the result in the same way."""

import cmath
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from eyepoint.imaging.geometry import AffineTransform, EyePair
from eyepoint.imaging.pyramid import Pyramid
from tests.support import PUPILS, assert_eyes, open_test_image, transform_eyes


@given(st.floats(0.5, 9), st.floats(-math.pi, math.pi), st.sampled_from([1j, -1j]))
def test_patch_pixel_holds_the_image_value_at_its_center(step, angle, handedness):
    # The value of each pixel is twice the x coordinate of its center.
    ramp = np.tile(np.arange(1, 256, 2, dtype=np.uint8), (128, 1))
    x_basis = cmath.rect(step, angle)
    transform = AffineTransform(64 + 64j, x_basis, x_basis * handedness)
    pixel_centers = np.arange(4) + 0.5 + 1j * (np.arange(4)[:, None] + 0.5)
    expected = 2 * transform.to_image(pixel_centers).real
    assert Pyramid(ramp).warp_patch(transform, 4, 4) == pytest.approx(expected, abs=0.7)
    assert transform.to_patch(transform.to_image(3 + 1j)) == pytest.approx(3 + 1j)


@given(
    name=st.sampled_from(list(PUPILS)),
    # The model card lists smaller faces that are both sideways and tilted as a known failure.
    scale=st.floats(1, 3),
    tilt_degrees=st.floats(-40, 40),
    quarter_rotations=st.integers(0, 3),
    mirrored=st.booleans(),
)
def test_eyes_follow_mirroring_scaling_and_rotation(
    locator, name, scale, tilt_degrees, quarter_rotations, mirrored
):
    image, eyes = open_test_image(name).convert("L"), PUPILS[name]
    width = image.width
    if mirrored:
        image = ImageOps.mirror(image)
        eyes = EyePair(width - eyes.left.conjugate(), width - eyes.right.conjugate())
    image = ImageOps.scale(image, scale)
    actual_scale = image.width / width
    scaled_center = complex(*image.size) / 2
    angle_degrees = tilt_degrees + 90 * quarter_rotations
    image = image.rotate(angle_degrees, Image.Resampling.BICUBIC, expand=True)
    rotated_center = complex(*image.size) / 2
    rotation = cmath.rect(1, -math.radians(angle_degrees))  # Pillow rotates counterclockwise.
    eyes = transform_eyes(
        eyes, lambda eye: (eye * actual_scale - scaled_center) * rotation + rotated_center
    )
    result = locator.locate(np.asarray(image))
    assert_eyes(result, eyes, 0.05)
    roll_error_radians = cmath.phase(
        cmath.rect(1, math.radians(result.faces[0].roll)) / eyes.eye_vector
    )
    assert abs(roll_error_radians) < 0.06
