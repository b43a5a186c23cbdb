"""The public `Locator` API, on images with known pupil positions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from PIL import ImageDraw, ImageFilter

import eyepoint
from benchmarks.inputs import create_face_grid, encode_image
from eyepoint import Locator
from eyepoint.datasets.metrics import compute_eye_errors, get_eye_pair
from eyepoint.errors import InvalidParameterError, NoImageError
from eyepoint.imaging.geometry import EyePair
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.locator import get_pipeline
from eyepoint.options import Options
from eyepoint.pipeline.result_builder import build_face
from tests.helpers.videos import paste_head, render_background
from tests.support import (
    EYES,
    IMAGE_DIRECTORY,
    JPEG,
    PUPILS,
    assert_eyes,
    open_test_image,
    transform_eyes,
)

METHODS = ("net", "ipd", "zep")


def test_result_types_are_exported():
    """Every pydantic model that is reachable from a result must be in `eyepoint.__all__`."""
    for result_type in (eyepoint.FrameResult, eyepoint.BatchEntry):
        assert set(result_type.model_json_schema()["$defs"]) <= set(eyepoint.__all__)
    assert all(getattr(eyepoint, name) for name in eyepoint.__all__)


def test_public_classes_expose_no_pipeline_internals(locator):
    def list_public_members(instance):
        return {name for name in dir(instance) if not name.startswith("_")}

    expected = {"close", "default_method", "locate", "manifest", "model_version"}
    assert list_public_members(locator) == expected
    assert list_public_members(eyepoint.Tracker(locator)) == {"update"}


@pytest.mark.parametrize("name", PUPILS)
@pytest.mark.parametrize("method", METHODS)
def test_each_method_locates_pupils(locator, method, name):
    result = locator.locate(IMAGE_DIRECTORY / f"{name}.jpg", method=method)
    assert_eyes(result, PUPILS[name], 0.03 if method == "net" else 0.05)
    eye = result.faces[0].right_eye
    assert eye.confidence > 0.5
    assert (eye.openness is not None) == (method == "net")


def test_face_geometry_is_consistent(locator):
    (face,) = locator.locate(JPEG).faces
    right, left, box = face.right_eye, face.left_eye, face.box
    assert face.roll == pytest.approx(3.6, abs=2)
    assert face.eye_distance == pytest.approx(43.2, abs=1.5)
    assert box.x < right.outer_corner.x < right.x < right.inner_corner.x < left.inner_corner.x
    assert left.inner_corner.x < left.x < left.outer_corner.x < box.x + box.width
    assert 0.22 < right.openness < 0.5
    assert 3 < right.iris_radius < 5


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("direction", [1, 1j, -1, -1j])
def test_localizer_recovers_from_shifted_roi(pipeline, method, direction):
    pyramid = Pyramid(np.asarray(open_test_image().convert("L")))
    (face,) = pipeline.detector.detect_faces(pyramid, 20)
    shift = 0.1 * EYES.eye_vector * direction
    shifted_face = replace(face, eyes=transform_eyes(EYES, lambda eye: eye + shift))
    localizer = pipeline.localizers[method]
    right, left = localizer(pyramid, localizer.build_rois(shifted_face))
    assert max(compute_eye_errors([EyePair(right.point, left.point)], EYES)) < 0.05


@pytest.mark.parametrize("method", METHODS)
def test_occluded_eye_has_low_confidence(locator, method):
    occluded_image = open_test_image()
    ImageDraw.Draw(occluded_image).ellipse((190, 89, 218, 112), fill=(20, 15, 15))
    (face,) = locator.locate(encode_image(occluded_image), method=method).faces
    assert face.right_eye.confidence < 0.5 < face.left_eye.confidence


def test_detection_and_localization_run_separately(locator, pipeline):
    gray = np.asarray(open_test_image().convert("L"))
    detections = pipeline.detect_faces(Pyramid(gray), Options())
    (expected,) = locator.locate(gray).faces
    (prediction,) = pipeline.localize_eyes(Pyramid(gray), detections, "net")
    assert build_face(prediction) == expected
    (shifted,) = pipeline.localize_eyes(Pyramid(np.roll(gray, 2, axis=1)), detections, "net")
    assert build_face(shifted).right_eye.x == pytest.approx(expected.right_eye.x + 2, abs=0.4)


def test_blur_lowers_confidence(locator):
    sharp, blurred = (
        locator.locate(
            encode_image(open_test_image().filter(ImageFilter.GaussianBlur(radius)))
        ).faces[0]
        for radius in (0, 3)
    )
    assert blurred.left_eye.confidence < sharp.left_eye.confidence


@pytest.mark.parametrize("name", ["cat", "coffee"])
def test_image_without_face_gives_no_faces(locator, name):
    assert locator.locate(IMAGE_DIRECTORY / f"{name}.jpg").faces == []


def test_face_grid_gives_each_face_once_largest_first(locator):
    image = encode_image(create_face_grid(9, 5))
    faces = locator.locate(image, min_eye_distance=9).faces
    grid_cells = {(face.right_eye.x // 160, face.right_eye.y // 160) for face in faces}
    assert len(grid_cells) == len(faces) == 45
    sizes = [face.eye_distance for face in faces]
    assert sizes == sorted(sizes, reverse=True)
    assert len(locator.locate(image, max_faces=7).faces) == 7


def test_small_face_is_detected_unless_below_min_eye_distance(locator):
    small_image = encode_image(open_test_image().resize((150, 150)))
    assert_eyes(
        locator.locate(small_image), transform_eyes(EYES, lambda eye: eye * 150 / 512), 0.08
    )
    assert locator.locate(small_image, min_eye_distance=16).faces == []


@pytest.mark.parametrize("small_size", [22, 26, 32])
@pytest.mark.parametrize("large_size", [60, 120])
def test_small_face_beside_large_face_is_detected(locator, small_size, large_size):
    scene = paste_head(render_background(), 200 + 220j, "grace_hopper", large_size)
    faces = locator.locate(paste_head(scene, 530 + 150j, eye_distance=small_size)).faces
    assert [face.eye_distance for face in faces] == pytest.approx([large_size, small_size], rel=0.1)


@pytest.mark.parametrize("sizes", [(40, 70), (70, 40)])
def test_max_faces_keeps_largest_face_regardless_of_confidence(locator, sizes):
    scene = paste_head(render_background(), 170 + 220j, "grace_hopper", sizes[0])
    (face,) = locator.locate(
        paste_head(scene, 470 + 200j, eye_distance=sizes[1]), max_faces=1
    ).faces
    assert face.eye_distance == pytest.approx(70, rel=0.1)


def test_face_far_below_min_eye_distance_is_dropped_before_localization(pipeline):
    pyramid = Pyramid(np.asarray(open_test_image().convert("L")))
    assert len(pipeline.detector.detect_faces(pyramid, 52)) == 1
    assert pipeline.detect_faces(pyramid, Options(min_eye_distance=52)) == []


def test_face_that_fills_image_is_located(locator):
    crop = open_test_image().crop((182, 84, 268, 165)).resize((688, 648))
    assert_eyes(
        locator.locate(encode_image(crop)), transform_eyes(EYES, lambda eye: (eye - 182 - 84j) * 8)
    )


def test_concurrent_calls_on_saturated_pool_match_serial_results():
    jobs = [(IMAGE_DIRECTORY / f"{name}.jpg", method) for name in PUPILS for method in METHODS] * 8
    with Locator(threads=1) as locator, ThreadPoolExecutor(12) as executor:

        def locate_faces(job):
            path, method = job
            return locator.locate(path, method=method).faces

        concurrent_results = list(executor.map(locate_faces, jobs, timeout=120))
        assert concurrent_results == list(map(locate_faces, jobs))


@pytest.mark.parametrize("method", ["ipd", "zep"])
def test_both_eyes_are_localized_in_parallel(method):
    barrier = threading.Barrier(2, timeout=30)
    with Locator() as locator:
        localizer = get_pipeline(locator).localizers[method]
        predict_batch = localizer._predict_batch  # noqa: SLF001

        def predict_after_barrier(*arguments):
            barrier.wait()
            return predict_batch(*arguments)

        localizer._predict_batch = predict_after_barrier  # noqa: SLF001
        assert_eyes(locator.locate(JPEG, method=method), tolerance=0.05)


RGB = np.asarray(open_test_image())
GRAY = np.asarray(open_test_image().convert("L"))


@pytest.mark.parametrize(
    ("array", "channels"),
    [
        (RGB, "rgb"),  # Pillow's arrays are read-only.
        (RGB[..., ::-1], "bgr"),
        (np.asfortranarray(GRAY), None),
        (GRAY[..., None], None),
        ((GRAY.astype(np.uint16) * 4).astype(">u2"), None),
        (np.asarray(open_test_image().convert("RGBA")), "rgb"),
    ],
)
def test_array_layouts_give_same_eyes_as_jpeg(locator, array, channels):
    expected = get_eye_pair(locator.locate(JPEG).faces[0])
    assert_eyes(locator.locate(array, channels=channels), expected, 0.01)


@pytest.mark.parametrize(
    ("image", "options", "expected_message"),
    [
        (RGB, {}, "channel order"),
        (GRAY / 255, {}, "float64"),
        (RGB.transpose(2, 0, 1), {"channels": "rgb"}, "shape"),
        (GRAY[:0], {}, "shape"),
        (GRAY[0], {}, "shape"),
        (None, {}, "NoneType"),
        (JPEG, {"method": "best"}, "method"),
        (JPEG, {"min_eye_distance": 7}, "min_eye_distance"),
    ],
    ids=range(8),
)
def test_invalid_argument_is_rejected(locator, image, options, expected_message):
    with pytest.raises(InvalidParameterError, match=expected_message):
        locator.locate(image, **options)


def test_missing_file_is_named_in_error(locator):
    with pytest.raises(NoImageError, match=r"absent\.jpg"):
        locator.locate("absent.jpg")
