"""Eye state, gaze and head pose, on real images."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from benchmarks.inputs import encode_image
from eyepoint.datasets.discovery import read_dataset
from tests.support import EYES, JPEG, assert_eyes, open_test_image, require_dataset

METHODS = ("net", "ipd", "zep")


def to_complex(point):
    return complex(point.x, point.y)


def locate_single_face(locator, image, **options):
    (face,) = locator.locate(encode_image(image), **options).faces
    return face


@pytest.mark.parametrize("method", METHODS)
def test_frontal_face_has_open_eyes_pose_and_landmarks(locator, method):
    (face,) = locator.locate(JPEG, method=method).faces
    assert (face.right_eye.state, face.left_eye.state) == ("open", "open")
    assert (face.right_eye.gaze is not None) == (method == "net")
    assert max(abs(face.yaw), abs(face.pitch)) < 15
    # Model-labelled from a magnified crop.
    expected_landmarks = {"nose": 224 + 126j, "mouth_right": 202 + 141j, "mouth_left": 245 + 143j}
    for name, expected_point in expected_landmarks.items():
        assert abs(to_complex(getattr(face, name)) - expected_point) < 5


@pytest.mark.parametrize("method", METHODS)
def test_sunglasses_give_low_confidence_and_no_eye_shape(locator, method):
    image = open_test_image()
    draw = ImageDraw.Draw(image)
    draw.line((180, 96, 270, 101), (15, 15, 15), 3)
    for eye in EYES:
        draw.ellipse((eye.real - 19, eye.imag - 11, eye.real + 19, eye.imag + 16), (25, 22, 20))
    face = locate_single_face(locator, image, method=method)
    for eye in (face.right_eye, face.left_eye):
        assert eye.state == "sunglasses"
        assert (eye.gaze, eye.openness, eye.iris_radius) == (None, None, None)
        assert eye.confidence < 0.5


def test_eye_outside_image_is_hidden(locator):
    face = locate_single_face(locator, open_test_image().crop((0, 0, 243, 300)))
    assert (face.right_eye.state, face.left_eye.state) == ("open", "hidden")
    assert face.left_eye.confidence < 0.5 < face.right_eye.confidence


@pytest.mark.slow
def test_closed_eye_has_no_gaze(locator):
    records = read_dataset(require_dataset("closed"))[:20]
    faces = [face for record in records for face in locator.locate(record.path).faces]
    closed_eyes = [face.right_eye for face in faces if face.right_eye.state == "closed"]
    assert len(closed_eyes) > 14
    assert {eye.gaze for eye in closed_eyes} == {None}
    assert np.median([eye.openness for eye in closed_eyes]) < 0.14


@pytest.mark.slow
def test_gaze_matches_labels_at_any_image_rotation(locator):
    actual, expected = [], []
    records = read_dataset(require_dataset("fairface"))
    validation_records = [
        record for record in records if record.split == "validation" and record.faces
    ]
    for index, record in enumerate(validation_records[:300]):
        label = record.faces[0]
        rotated_image = np.rot90(record.load_pyramid().stored_pixels, index)
        faces = locator.locate(rotated_image).faces
        if label.has_reliable_pupils and faces and (gaze := faces[0].left_eye.gaze):
            inner, outer = label.get_point("mp_left_inner"), label.get_point("mp_left_outer")
            # Its angle is the roll, and its length is the eye's width.
            gaze_unit = label.eyes.eye_vector / abs(label.eyes.eye_vector) * abs(inner - outer)
            expected.append((label.eyes.left - (inner + outer) / 2) / gaze_unit)
            actual.append(to_complex(gaze))
    assert len(actual) > 100
    assert np.median(abs(np.array(actual) - expected)) < 0.04
    assert np.corrcoef(np.real(actual), np.real(expected))[0, 1] > 0.9


@pytest.mark.slow
def test_yaw_is_negated_by_mirroring_and_unchanged_by_roll(locator):
    records = read_dataset(require_dataset("aflw"))
    record = next(
        record for record in records if 25 < record.box_only_faces[0].numeric_cells["yaw"] < 35
    )
    with Image.open(record.path) as image:
        views = image, ImageOps.mirror(image), image.rotate(30)
        original, mirrored, rolled = (
            locate_single_face(locator, view.convert("L")) for view in views
        )
    assert [original.yaw, -mirrored.yaw, rolled.yaw] == pytest.approx([30] * 3, abs=12)
    assert mirrored.pitch == pytest.approx(original.pitch, abs=6)


def test_backlit_face_is_located(locator):
    gray = np.asarray(open_test_image().convert("L"))
    y, x = np.indices((512, 512))
    head_mask = ((x - 225) / 46) ** 2 + ((y - 112) / 72) ** 2 < 1
    torso_mask = (y > 150) & (abs(x - 222) < 36)
    image = np.where(head_mask | torso_mask, gray * 0.025 + 15, 255)
    assert_eyes(locator.locate(image.round().astype(np.uint8)), tolerance=0.06)


@pytest.mark.parametrize("gray_level", [20, 235])
def test_masked_face_is_detected_upright(locator, gray_level):
    image = open_test_image()
    outline = [(180, 116), (225, 112), (268, 121), (262, 158), (222, 182), (184, 152)]
    ImageDraw.Draw(image).polygon(outline, (gray_level,) * 3)
    assert_eyes(locator.locate(encode_image(image)))
