"""Tests of COCO keypoints: writing predictions, and reading the exports of labeling tools."""

import json
import shutil
from pathlib import Path

import pytest

from eyepoint.datasets.discovery import read_dataset
from eyepoint.datasets.metrics import compute_eye_errors, get_eye_pair
from eyepoint.errors import DatasetError
from tests.cli.test_locate import run_example_script
from tests.support import (
    IMAGE_DIRECTORY,
    PUPILS,
    encode_with_orientation,
    open_test_image,
    run_eyepoint,
)

EXPORT_DIRECTORY = Path(__file__).parent / "coco"
CVAT_EXPORT = EXPORT_DIRECTORY / "person_keypoints_default.json"
LABEL_STUDIO_EXPORT = EXPORT_DIRECTORY / "result.json"
MAX_ERROR_EYE_DISTANCES = 0.04


def assert_portrait_labels(records):
    assert {record.path.stem for record in records} == set(PUPILS)
    for record in records:
        (face,) = record.faces
        assert (
            max(compute_eye_errors([face.eyes], PUPILS[record.path.stem])) < MAX_ERROR_EYE_DISTANCES
        )
        assert face.get_point("nose").imag > face.eyes.midpoint.imag


def rename_eye_keypoints(right_name, left_name):
    def set_keypoint_names(document):
        document["categories"][0]["keypoints"][:2] = [right_name, left_name]

    return set_keypoint_names


def update_image(index=0, **fields):
    return lambda document: document["images"][index].update(fields)


def update_first_annotation(**fields):
    return lambda document: document["annotations"][0].update(fields)


@pytest.fixture
def read_label_studio_export(tmp_path):
    """Return a function that reads the export after `edit_document` has modified its JSON."""
    shutil.copytree(IMAGE_DIRECTORY, tmp_path / "images")

    def read_export(edit_document=None, encoding="utf-8"):
        document = json.loads(LABEL_STUDIO_EXPORT.read_text())
        if edit_document:
            edit_document(document)
        (tmp_path / LABEL_STUDIO_EXPORT.name).write_text(json.dumps(document), encoding)
        return read_dataset(tmp_path)

    return read_export


def test_coco_output_is_readable_as_a_dataset(tmp_path, locator):
    image_directory = tmp_path / "images"
    shutil.copytree(IMAGE_DIRECTORY, image_directory / "inner")
    (image_directory / "bad.jpg").write_text("no image")
    process = run_eyepoint("locate", image_directory, "--format", "coco")
    assert process.returncode == 1
    assert json.loads(process.stdout)["images"][0]["file_name"] == "inner/astronaut.jpg"
    for json_path in (image_directory / "labels.json", tmp_path / "sibling.json"):
        json_path.write_text(process.stdout)
        for record in read_dataset(json_path):
            assert record.faces[0].eyes == get_eye_pair(locator.locate(record.path).faces[0])
    assert_portrait_labels(read_dataset(image_directory))


def test_coco_output_is_clipped_to_the_image(tmp_path):
    open_test_image().crop((190, 60, 400, 132)).save(tmp_path / "a.png")
    process = run_eyepoint("locate", tmp_path, "--format", "coco")
    (annotation,) = json.loads(process.stdout)["annotations"]
    left, top, _, height = annotation["bbox"]
    assert (left, top + height) == (0, pytest.approx(72))
    mouth_keypoints = annotation["keypoints"][9:]
    assert mouth_keypoints == [0] * 6
    visibilities = annotation["keypoints"][2::3]
    assert annotation["num_keypoints"] == sum(visibility > 0 for visibility in visibilities)


def test_coco_output_converts_to_label_studio_tasks(tmp_path):
    json_path = tmp_path / "a.json"
    json_path.write_text(run_eyepoint("locate", IMAGE_DIRECTORY, "--format", "coco").stdout)
    tasks = json.loads(run_example_script("coco_to_label_studio", json_path, "/files/"))
    astronaut_task, cat_task, *_ = tasks
    assert astronaut_task["data"] == {"image": "/files/astronaut.jpg"}
    keypoint = astronaut_task["predictions"][0]["result"][1]["value"]
    assert keypoint["keypointlabels"] == ["left_eye"]
    # Label Studio's coordinates are percentages of the image size, which is 512x512.
    point_pixels = complex(keypoint["x"], keypoint["y"]) * 5.12
    assert abs(point_pixels - PUPILS["astronaut"].left) < 1.5
    assert cat_task["predictions"][0]["result"] == []


def test_cvat_export_resolves_images_in_its_own_subset(tmp_path):
    for subset in ("default", "other"):
        shutil.copytree(IMAGE_DIRECTORY, tmp_path / "images" / subset)
    (tmp_path / "annotations").mkdir()
    json_path = Path(shutil.copy(CVAT_EXPORT, tmp_path / "annotations"))
    for dataset_path in (tmp_path, json_path):
        records = read_dataset(dataset_path)
        assert_portrait_labels(records)
        assert {record.path.parent.name for record in records} == {"default"}


@pytest.mark.parametrize(
    "edit_document",
    [
        None,
        rename_eye_keypoints("Right Eye", "Left-Eye"),
        rename_eye_keypoints("right_pupil", "left_pupil"),
        update_image(file_name="C:\\Users\\x\\upload\\astronaut.jpg", width=None, height=None),
        update_image(file_name="/label-studio/data/media/upload/1/astronaut.jpg"),
    ],
    ids=["unmodified", "title_case_names", "pupil_names", "windows_path", "server_path"],
)
def test_label_studio_export_variants_are_read(read_label_studio_export, edit_document):
    assert_portrait_labels(read_label_studio_export(edit_document))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_are_read(read_label_studio_export, encoding):
    assert_portrait_labels(read_label_studio_export(encoding=encoding))


def test_truncated_json_is_rejected(tmp_path):
    (tmp_path / "a.json").write_bytes(CVAT_EXPORT.read_bytes()[:600])
    with pytest.raises(DatasetError, match="is not JSON"):
        read_dataset(tmp_path)


def test_stored_size_of_exif_rotated_image_is_accepted(read_label_studio_export, tmp_path):
    rotated_jpeg = encode_with_orientation(open_test_image("grace_hopper"), 6)
    (tmp_path / "images" / "grace_hopper.jpg").write_bytes(rotated_jpeg)
    assert_portrait_labels(read_label_studio_export(update_image(index=3, width=600, height=512)))


@pytest.mark.parametrize("visibility", [0, 1], ids=["unlabeled", "occluded"])
def test_face_with_an_invisible_eye_is_read_as_box_only(read_label_studio_export, visibility):
    def set_right_eye_visibility(document):
        document["annotations"][0]["keypoints"][2] = visibility

    record = read_label_studio_export(set_right_eye_visibility)[0]
    assert (record.faces, len(record.box_only_faces)) == ([], 1)


@pytest.mark.parametrize(
    ("edit_document", "expected_message"),
    [
        (rename_eye_keypoints("a", "b"), "no category has keypoints named right_eye and left_eye"),
        (update_image(file_name="other.jpg"), "annotation 0: there is no image file 'other.jpg'"),
        (update_image(width=1024, height=1024), "is 512x512, but was labeled at 1024x1024"),
        (update_first_annotation(keypoints=[1, 2, 2]), "3 numbers for its category's 5 points"),
        (update_first_annotation(image_id=9), "no image has the id 9"),
        (update_first_annotation(keypoints=["x"]), "not COCO keypoints: annotations.0.keypoints"),
    ],
)
def test_invalid_export_error_names_the_cause(
    read_label_studio_export, edit_document, expected_message
):
    with pytest.raises(DatasetError, match=expected_message):
        read_label_studio_export(edit_document)


def test_ambiguous_file_name_is_rejected(read_label_studio_export, tmp_path):
    shutil.copytree(IMAGE_DIRECTORY, tmp_path / "more")
    with pytest.raises(DatasetError, match=r"may be images/astronaut\.jpg or more/astronaut"):
        read_label_studio_export(update_image(file_name="astronaut.jpg"))
