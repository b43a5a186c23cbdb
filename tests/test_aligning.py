"""Tests of aligned crops, through the library, `POST /align` and `eyepoint align`."""

import cmath
import csv
import io

import cv2
import httpx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from benchmarks import gaze
from benchmarks.inputs import encode_image
from eyepoint import align, errors
from eyepoint.aligning import Aligner
from eyepoint.alignment.crops import warp_crop
from eyepoint.datasets.metrics import get_eye_pair
from eyepoint.decoding import ImageFile
from eyepoint.imaging.geometry import AffineTransform, EyePair
from tests.cli.in_process import run_in_process
from tests.support import (
    IMAGE_DIRECTORY,
    JPEG,
    assert_eyes,
    encode_with_orientation,
    open_test_image,
    require_dataset,
)

ARCFACE_TEMPLATE = [
    (38.2946, 51.6963),
    (73.5318, 51.5014),
    (56.0252, 71.7366),
    (41.5493, 92.3655),
    (70.7299, 92.2041),
]
PORTRAIT = open_test_image().crop((0, 0, 400, 304))
"""A non-square, top-left part of the image in `JPEG`, so the face has the same coordinates."""


@pytest.fixture(scope="module")
def face(locator):
    return locator.locate(JPEG).faces[0]


def compute_mean_absolute_error(actual, expected):
    return np.abs(np.asarray(actual, int) - np.asarray(expected)).mean()


def open_image(content):
    return Image.open(io.BytesIO(content))


def read_csv_rows(path):
    return list(csv.DictReader(io.StringIO(path.read_text())))


def create_two_face_jpeg():
    """Return an image of two faces, of which the one on the right is larger."""
    halves = open_test_image(), open_test_image("grace_hopper").crop((0, 0, 512, 512))
    return encode_image(Image.fromarray(np.hstack(halves)))


def create_red_blue_swapped_profile():
    """Return the sRGB ICC profile with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")


@pytest.mark.parametrize(("rotation_degrees", "image_size"), [(0, 512), (-35, 512), (170, 2400)])
def test_default_preset_maps_the_eyes_to_the_template(locator, rotation_degrees, image_size):
    image = open_test_image().rotate(rotation_degrees, Image.Resampling.BICUBIC)
    content = encode_image(image.resize((image_size, image_size)))
    crop = align(content, locator.locate(content).faces[0])
    assert (crop.shape, crop.dtype) == ((256, 256, 3), np.uint8)
    assert_eyes(locator.locate(crop, channels="rgb"), EyePair(88 + 103j, 168 + 103j), 0.05)
    cheek_red, _, cheek_blue = crop[140:150, 80:100].mean((0, 1))
    assert cheek_red > cheek_blue + 20


def test_arcface_preset_matches_a_least_squares_reference(face):
    design_matrix = []
    for point in (face.right_eye, face.left_eye, face.nose, face.mouth_right, face.mouth_left):
        x, y = point.x - 0.5, point.y - 0.5  # OpenCV's pixel centers are at integers.
        design_matrix += [(x, -y, 1, 0), (y, x, 0, 1)]
    a, b, shift_x, shift_y = np.linalg.lstsq(design_matrix, np.ravel(ARCFACE_TEMPLATE))[0]
    matrix = np.array([[a, -b, shift_x], [b, a, shift_y]])
    expected = cv2.warpAffine(np.asarray(open_test_image()), matrix, (112, 112))
    actual = align(JPEG, face, "arcface")
    one_pixel_shift_error = compute_mean_absolute_error(actual, np.roll(expected, 1, 0))
    assert compute_mean_absolute_error(actual, expected) < 0.5 * one_pixel_shift_error


def test_ffhq_preset_has_the_published_scale_center_and_rotation(face):
    matrix = np.reshape(Aligner("ffhq").transform(face), (2, 3))
    corner_pairs = [
        (face.right_eye.inner_corner, face.right_eye.outer_corner),
        (face.left_eye.inner_corner, face.left_eye.outer_corner),
        (face.mouth_right, face.mouth_left),
    ]
    crop_points = [[matrix @ (point.x, point.y, 1) for point in pair] for pair in corner_pairs]
    right_eye, left_eye, mouth = np.mean(crop_points, axis=1)
    eye_vector = left_eye - right_eye
    eye_midpoint = (right_eye + left_eye) / 2
    eyes_to_mouth = mouth - eye_midpoint
    half_side = max(2 * np.hypot(*eye_vector), 1.8 * np.hypot(*eyes_to_mouth))
    assert half_side == pytest.approx(512, abs=1)
    assert eye_midpoint + 0.1 * eyes_to_mouth == pytest.approx((512, 512), abs=3)
    assert eye_vector[1] == pytest.approx(eyes_to_mouth[0], abs=3)
    assert align(JPEG, face, "ffhq").shape == (1024, 1024, 3)


def test_padding_is_black_by_default_and_blurred_for_ffhq(locator):
    image = np.asarray(open_test_image())[70:]
    face = locator.locate(image, channels="rgb").faces[0]
    assert align(image, face)[:20].max() == 0
    padding = align(image, face, "ffhq", 256)[:30].astype(int)
    assert padding.min() > 0
    assert abs(np.diff(padding, axis=1)).max() < 20


@pytest.mark.parametrize("name", ["astronaut", "grace_hopper"])
def test_default_preset_is_stable_when_only_the_gaze_changes(locator, name):
    gray = np.asarray(open_test_image(name).convert("L"))
    shifts = gaze.measure_crop_shifts(locator, gray, locator.locate(gray).faces[0])
    assert shifts["pupil-aligned baseline"] > 7
    assert shifts["eyes"] < 2.5


@given(st.floats(2, 9), st.floats(-3.2, 3.2))
def test_downscaling_does_not_alias(scale, angle):
    stripes = np.tile(np.array([0, 255], np.uint8)[:, None], (600, 300, 3))
    x_basis = cmath.rect(scale, angle)
    transform = AffineTransform(300 + 300j - 16 * x_basis * (1 + 1j), x_basis, x_basis * 1j)
    assert abs(warp_crop(stripes, transform, 32, "black") - 127.5).max() < 12


@given(st.floats(0.3, 6), st.floats(-3.2, 3.2), st.floats(14, 18))
def test_warp_maps_a_point_with_subpixel_accuracy(scale, angle, half_x):
    rows, columns = np.indices((400, 400)) + 0.5
    gaussian = np.exp(-((columns - 201.3) ** 2 + (rows - 188.6) ** 2) / (8 * max(scale, 1) ** 2))
    image = np.dstack([gaussian * 250] * 3).round().astype(np.uint8)
    x_basis = cmath.rect(scale, angle)
    expected_centroid = complex(half_x, 16) * 2
    transform = AffineTransform(201.3 + 188.6j - expected_centroid * x_basis, x_basis, x_basis * 1j)
    moments = cv2.moments(warp_crop(image, transform, 64, "black")[..., 0])
    centroid = complex(moments["m10"], moments["m01"]) / moments["m00"] + 0.5 + 0.5j
    assert abs(centroid - expected_centroid) < 0.15


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "HEIF"])
def test_exif_orientation_does_not_change_the_crop(face, image_format, orientation):
    crop = align(encode_with_orientation(PORTRAIT, orientation, image_format), face)
    assert compute_mean_absolute_error(crop, align(JPEG, face)) < 4.5


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF"])
def test_icc_profile_is_applied_to_the_crop(face, image_format):
    swapped_image = Image.merge("RGB", PORTRAIT.split()[::-1])
    content = encode_image(
        swapped_image, image_format, icc_profile=create_red_blue_swapped_profile()
    )
    assert compute_mean_absolute_error(align(content, face), align(JPEG, face)) < 5


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "HEIF", "JPEG"])
def test_cached_decode_gives_the_same_pixels(image_format):
    cached_file = ImageFile(encode_image(open_test_image(), image_format))
    uncached_file = ImageFile(encode_image(open_test_image(), image_format))
    cached_file.cache_color_pixels()
    if image_format != "JPEG":
        cached_file._decoder.data = b""  # noqa: SLF001 (this makes a second decode fail)
    assert (
        cached_file.decode_gray().stored_pixels == uncached_file.decode_gray().stored_pixels
    ).all()
    assert (cached_file.decode_color() == uncached_file.decode_color()).all()


@given(st.integers(1, 300), st.integers(1, 300), st.floats(0.2, 90), st.floats(-500, 500))
def test_warp_accepts_any_image_size_and_crop_position(width, height, scale, offset):
    image = np.full((height, width, 3), 200, np.uint8)
    x_basis = cmath.rect(scale, offset)  # `offset` is also an arbitrary angle.
    transform = AffineTransform(complex(offset, offset / 3), x_basis, x_basis * 1j)
    assert (warp_crop(image, transform, 16, "blurred") == 200).all()


def test_lab_tiff_is_cropped_in_color(face):
    content = encode_image(open_test_image().convert("LAB"), "TIFF")
    assert compute_mean_absolute_error(align(content, face), align(JPEG, face)) < 3


def test_corrupt_icc_profile_is_ignored(face):
    content = encode_image(PORTRAIT, icc_profile=b"x" * 300)
    assert compute_mean_absolute_error(align(content, face), align(JPEG, face)) < 4


def test_arrays_keep_their_channel_order(face):
    rgb = np.asarray(open_test_image())
    expected = align(encode_image(open_test_image(), "PNG"), face)
    assert (align(rgb, face) == expected).all()
    assert (align(rgb[..., ::-1], face, channels="bgr") == expected[..., ::-1]).all()
    assert (
        align(encode_image(open_test_image(), "PNG"), face, channels="bgr") == expected[..., ::-1]
    ).all()
    assert align(rgb[..., 0], face, size=64).shape == (64, 64, 3)


def test_library_rejects_invalid_arguments(locator, face):
    with pytest.raises(errors.MethodUnavailableError, match="eye corners"):
        align(JPEG, locator.locate(JPEG, method="ipd").faces[0])
    with pytest.raises(errors.InvalidParameterError, match="size"):
        align(JPEG, face, size=0)
    with pytest.raises(errors.TooManyPixelsError):
        align(JPEG, face, max_pixels=1000)
    with pytest.raises(errors.DamagedImageError):
        align(JPEG[:30000] + JPEG[31000:], face)


@pytest.mark.parametrize("preset", ["eyes", "arcface", "ffhq"])
def test_library_route_and_command_give_the_same_pixels(tmp_path, locator, http, preset):
    content = create_two_face_jpeg()
    (tmp_path / "a.jpg").write_bytes(content)
    output_directory = tmp_path / "out"
    options = "--preset", preset, "--size", 96, "--out", output_directory
    assert run_in_process("align", tmp_path / "a.jpg", *options).returncode == 0
    rows = read_csv_rows(output_directory / "index.csv")
    for index, (face, row) in enumerate(zip(locator.locate(content).faces, rows, strict=True)):
        response = http.post(f"/align?preset={preset}&size=96&face={index}", content=content)
        assert (np.asarray(open_image(response.content)) == align(content, face, preset, 96)).all()
        assert (output_directory / row["crop"]).read_bytes() == response.content
        assert response.headers["x-eyepoint-transform"] == ",".join(row[name] for name in "abcdef")
        assert (response.headers["x-eyepoint-faces"], row["face"]) == ("2", str(index))


def test_transform_header_maps_the_image_to_the_crop(locator, http):
    content = encode_with_orientation(open_test_image().rotate(20, Image.Resampling.BICUBIC), 6)
    response = http.post("/align", content=content)
    a, b, c, d, e, f = map(float, response.headers["x-eyepoint-transform"].split(","))
    expected_eyes = [
        complex(a * eye.real + b * eye.imag + c, d * eye.real + e * eye.imag + f)
        for eye in get_eye_pair(locator.locate(content).faces[0])
    ]
    assert_eyes(locator.locate(response.content), EyePair(*expected_eyes), 0.02)


@pytest.mark.parametrize("crop_format", ["png", "jpeg"])
def test_crop_has_no_metadata(http, crop_format):
    content = encode_with_orientation(
        PORTRAIT, 6, comment=b"secret", xmp=b"secret", icc_profile=create_red_blue_swapped_profile()
    )
    response = http.post(f"/align?format={crop_format}", content=content)
    crop = open_image(response.content)
    assert response.headers["content-type"] == f"image/{crop_format}"
    assert crop.format == crop_format.upper()
    assert [key for key in crop.info if not key.startswith("jfif")] == []


def test_route_rejects_invalid_requests_and_reports_flaws(http, strict_server):
    for path, content, expected_code in [
        ("/align?face=1", JPEG, "no_such_face"),
        ("/align", (IMAGE_DIRECTORY / "coffee.jpg").read_bytes(), "no_such_face"),
        ("/align?preset=other", JPEG, "invalid_parameter"),
        ("/align?size=5000", JPEG, "invalid_parameter"),
        ("/align", JPEG[:9000], "damaged_image"),
    ]:
        response = http.post(path, content=content)
        assert (response.status_code, response.json()["code"]) == (422, expected_code)
    assert httpx.post(f"{strict_server.url}/align", content=JPEG).status_code == 401
    small_face_response = http.post(
        "/align", content=encode_image(open_test_image().resize((230, 230)))
    )
    assert small_face_response.headers["x-eyepoint-flaw"].startswith("too small")


def test_command_indexes_a_directory_and_overwrites_nothing(tmp_path):
    input_directory = tmp_path / "images"
    output_directory = input_directory / "out"

    def read_output_files():
        return {path: path.read_bytes() for path in output_directory.rglob("*.*")}

    (input_directory / "ann").mkdir(parents=True)
    (input_directory / "ann" / "=1.jpg").write_bytes(JPEG)
    (input_directory / "a.jpg").write_bytes(JPEG)
    open_test_image("grace_hopper").save(input_directory / "a.png")
    open_test_image("coffee").save(input_directory / "cup.png")
    (input_directory / "cut.jpg").write_bytes(JPEG[:5000])
    open_test_image().resize((230, 230)).save(input_directory / "small.png")
    output_directory.mkdir()
    existing_paths = output_directory / "a-0.png", output_directory / "index.csv"
    for path in existing_paths:
        path.write_text("user data")

    process = run_in_process("align", input_directory, "--out", output_directory)
    assert process.returncode == 1
    assert "small.png', face 0: too small" in process.stderr
    rows = read_csv_rows(output_directory / "index.2.csv")
    assert [(row["crop"], row["reason"].partition(":")[0]) for row in rows] == [
        ("a-0.2.png", ""),
        ("a-0.3.png", ""),
        ("", "no face"),
        ("", "damaged_image"),
        ("", "too small"),
        ("ann/=1-0.png", ""),
    ]
    assert [path.read_bytes() for path in existing_paths] == [b"user data"] * 2

    first_run_files = read_output_files()
    run_in_process("align", input_directory, "--out", output_directory, "--all")
    second_run_files = read_output_files()
    assert second_run_files.items() > first_run_files.items()
    new_paths = second_run_files.keys() - first_run_files.keys()
    assert {path.name for path in new_paths} == {"index.3.csv", "small-0.png"}


@pytest.mark.slow
def test_command_flags_profile_faces_but_not_frontal_faces(tmp_path):
    dataset_directory = require_dataset("aflw")
    with (dataset_directory / "labels.csv").open() as file:
        labels = sorted(csv.DictReader(file), key=lambda label: abs(float(label["yaw"])))
    image_paths = [dataset_directory / label["image"] for label in labels[:10] + labels[-10:]]
    run_in_process("align", *image_paths, "--out", tmp_path)
    pose_flags = [
        row["reason"].startswith("too turned")
        for row in read_csv_rows(tmp_path / "index.csv")
        if row["face"] == "0"
    ]
    assert sum(pose_flags[:10]) == 0
    assert sum(pose_flags[10:]) >= 7
