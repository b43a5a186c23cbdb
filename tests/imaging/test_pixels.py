import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from eyepoint.imaging.pixels import convert_to_gray, convert_to_uint8, ensure_contiguous

# This is large enough that its value range is estimated from a subsample.
GRAY_16_BIT = np.random.default_rng(0).normal(3000, 300, (1200, 900)).astype(np.uint16)
VIEW_FUNCTIONS = {
    "mirrored": lambda array: array[:, ::-1],
    "upside down": lambda array: array[::-1],
    "rotated": np.rot90,
    "strided": lambda array: array[::2, ::2],
    "cropped": lambda array: array[1:, 1:],
    "reversed channels": lambda array: array[..., ::-1],
    "no alpha": lambda array: array[..., :3],
    "planar": lambda array: np.moveaxis(np.moveaxis(array, 2, 0).copy(), 0, 2),
}


@settings(max_examples=20)
@given(strip_height=st.integers(1, 700))
def test_16_bit_conversion_is_independent_of_the_strip_height(strip_height):
    strips = np.split(GRAY_16_BIT, range(strip_height, len(GRAY_16_BIT), strip_height))
    assert np.array_equal(convert_to_uint8(strips, "rgb"), convert_to_uint8([GRAY_16_BIT], "rgb"))


@settings(max_examples=150)
@given(
    channel_count=st.sampled_from([1, 3, 4]),
    dtype=st.sampled_from([np.uint8, np.uint16]),
    channels=st.sampled_from(["rgb", "bgr"]),
    view_names=st.lists(st.sampled_from(list(VIEW_FUNCTIONS)), min_size=1, max_size=3),
)
def test_view_converts_like_its_contiguous_copy(channel_count, dtype, channels, view_names):
    shape = (350, 330, channel_count)
    view = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)
    for name in view_names:
        view = VIEW_FUNCTIONS[name](view)
    copy = view.copy()
    assert np.array_equal(
        convert_to_gray(*ensure_contiguous(view, channels)), convert_to_gray(copy, channels)
    )
    assert np.array_equal(
        convert_to_uint8([view], channels, color=True),
        convert_to_uint8([copy], channels, color=True),
    )


def test_only_transparent_pixels_become_white():
    opaque_strip = np.full((2, 2, 4), (10, 20, 30, 255), np.uint8)
    transparent_strip = np.zeros((2, 2, 4), np.uint8)
    transparent_strip[0, 0] = opaque_strip[0, 0]
    rgb = convert_to_uint8([opaque_strip, transparent_strip], "bgr", color=True)
    assert rgb.reshape(-1, 3).tolist() == [[30, 20, 10]] * 5 + [[255] * 3] * 3
