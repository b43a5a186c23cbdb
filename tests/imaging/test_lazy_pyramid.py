import cmath

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from eyepoint.imaging.geometry import PatchSpec
from eyepoint.imaging.lazy_pyramid import LazyPyramid
from eyepoint.imaging.pixels import convert_to_gray
from eyepoint.imaging.pyramid import Pyramid

NOISE = np.random.default_rng(0).integers(0, 256, (500, 700, 3), np.uint8)
PATCH_SPEC = PatchSpec(20, 12, 10)
# Each pose is (x, y, eye distance, roll in radians).
POSES = st.tuples(st.floats(-200, 900), st.floats(-200, 700), st.floats(2, 300), st.floats(-4, 4))


@settings(max_examples=300)
@given(st.integers(1, 700), st.integers(1, 500), st.lists(POSES, min_size=1, max_size=12))
def test_patches_match_those_of_the_fully_converted_image(width, height, poses):
    bgr = NOISE[:height, :width]
    lazy_pyramid = LazyPyramid(bgr, lambda pixels: convert_to_gray(pixels, "bgr"))
    eager_pyramid = Pyramid(convert_to_gray(bgr, "bgr"))
    for x, y, eye_distance, roll in poses:
        transform = PATCH_SPEC.build_transform_at(complex(x, y), cmath.rect(eye_distance, roll))
        expected = eager_pyramid.warp_patch(transform, 20, 12).astype(int)
        assert abs(lazy_pyramid.warp_patch(transform, 20, 12) - expected).max() <= 1
    transforms = [
        PATCH_SPEC.build_transform_at(complex(x, y), eye_distance * 1j)
        for x, y, eye_distance, _ in poses[:2]
    ]
    expected = eager_pyramid.warp_patches(transforms, PATCH_SPEC).astype(int)
    assert abs(lazy_pyramid.warp_patches(transforms, PATCH_SPEC) - expected).max() <= 1
