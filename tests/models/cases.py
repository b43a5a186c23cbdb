"""The inputs whose results `format_1/expected_results.json` records."""

import numpy as np

from benchmarks.inputs import create_face_grid
from tests.support import open_test_image


def to_gray_array(image):
    return np.asarray(image.convert("L"))


def iter_cases():
    """Yield each case's name, its image, and its options for `Locator.locate`."""
    portrait = open_test_image("grace_hopper")
    for method in ("net", "ipd", "zep"):
        yield f"portrait, {method}", to_gray_array(portrait), {"method": method}
        yield f"astronaut, {method}", to_gray_array(open_test_image()), {"method": method}
    yield "sideways", to_gray_array(portrait.rotate(90, expand=True)), {}
    yield "small", to_gray_array(open_test_image().reduce(3)), {}
    yield (
        "group",
        to_gray_array(create_face_grid(2, 1).reduce(2).rotate(8)),
        {"min_eye_distance": 12},
    )
    yield "cat", to_gray_array(open_test_image("cat")), {}
