"""An image is decoded once, at a scale that depends only on the options."""

import io

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageOps

from benchmarks.inputs import encode_image
from eyepoint import Tracker
from eyepoint.datasets.metrics import get_eye_pair
from eyepoint.errors import DamagedImageError
from tests.support import PUPILS, assert_eyes, encode_with_orientation, open_test_image

HD_SIZE = (1280, 720)
FULL_HD_SIZE = (1920, 1080)
PHONE_SIZE = (4000, 3000)


@pytest.fixture
def decoded_sizes(monkeypatch):
    """The (width, height) of each image that libjpeg decodes."""
    sizes, decode_jpeg = [], simplejpeg.decode_jpeg

    def record_decode(*args, **kwargs):
        pixels = decode_jpeg(*args, **kwargs)
        sizes.append(pixels.shape[1::-1])
        return pixels

    monkeypatch.setattr(simplejpeg, "decode_jpeg", record_decode)
    return sizes


def create_scene(size, *eye_distances):
    """Return an image with one face for each eye distance, a third of the way down."""
    scene, eyes = Image.new("RGB", size, "gray"), PUPILS["grace_hopper"]
    for index, eye_distance in enumerate(eye_distances):
        face, scale = open_test_image("grace_hopper"), eye_distance / abs(eyes.eye_vector)
        face = face.resize([round(side * scale) for side in face.size], Image.Resampling.LANCZOS)
        corner = complex(size[0] * (index + 1) / 3, size[1] / 3) - eyes.midpoint * scale
        scene.paste(face, (round(corner.real), round(corner.imag)))
    return scene


@pytest.mark.parametrize(
    ("size", "eye_distances"),
    [(HD_SIZE, [21]), (HD_SIZE, [110]), (FULL_HD_SIZE, [120, 45]), (PHONE_SIZE, [400, 41])],
)
def test_jpeg_gives_the_same_faces_as_its_pixels(locator, decoded_sizes, size, eye_distances):
    jpeg = encode_image(create_scene(size, *eye_distances))
    faces = locator.locate(jpeg).faces
    assert decoded_sizes == [size]
    assert [face.eye_distance for face in faces] == pytest.approx(eye_distances, rel=0.1)
    assert faces == locator.locate(simplejpeg.decode_jpeg(jpeg, "GRAY")).faces


@pytest.mark.parametrize("method", ["net", "ipd", "zep"])
@pytest.mark.parametrize(("min_eye_distance", "downscale_factor"), [(90, 1), (100, 2), (200, 4)])
def test_large_min_eye_distance_downscales_the_decode(
    locator, decoded_sizes, method, min_eye_distance, downscale_factor
):
    jpeg = encode_image(create_scene(HD_SIZE, 1.1 * min_eye_distance))
    result = locator.locate(jpeg, method=method, min_eye_distance=min_eye_distance)
    assert decoded_sizes == [tuple(side // downscale_factor for side in HD_SIZE)]
    expected = get_eye_pair(locator.locate(jpeg, method=method).faces[0])
    assert_eyes(result, expected, 0.012 if method == "net" else 0.025)


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"progressive": True}])
def test_downscaled_decode_follows_the_exif_orientation(locator, orientation, options):
    jpeg = encode_with_orientation(create_scene((901, 703), 120), orientation, **options)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg))).convert("L"))
    expected = get_eye_pair(locator.locate(upright).faces[0])
    assert_eyes(locator.locate(jpeg, min_eye_distance=100), expected, 0.008)


def test_missing_end_marker_and_trailing_data_change_no_result(locator):
    jpeg = encode_image(create_scene(HD_SIZE, 50))
    for variant in (jpeg[:-2], jpeg + b"a motion photo's video"):
        assert locator.locate(variant).faces == locator.locate(jpeg).faces


def test_tracker_reports_damage_below_the_faces(locator):
    jpeg, tracker = encode_image(open_test_image()), Tracker(locator)
    damaged_jpeg = jpeg[:-3000] + jpeg[-1000:]
    for frame_index in range(30):
        assert tracker.update(jpeg, frame_index / 60).faces
        with pytest.raises(DamagedImageError):
            tracker.update(damaged_jpeg, (frame_index + 0.5) / 60)
