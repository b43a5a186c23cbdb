"""Tests of `eyepoint locate` and of the example scripts."""

import csv
import io
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from eyepoint.imaging.geometry import EyePair
from tests.cli.in_process import run_in_process
from tests.helpers.fault_injection import PATCH_TEMPLATE
from tests.support import (
    EYES,
    IMAGE_DIRECTORY,
    JPEG,
    ROOT,
    assert_eyes,
    encode_with_orientation,
    open_test_image,
    run_eyepoint,
)


@pytest.fixture
def image_directory(tmp_path):
    """Two valid images with the same name, a truncated image, and two files to be ignored."""
    (tmp_path / "inner").mkdir()
    (tmp_path / "=a.JPG").write_bytes(JPEG)
    (tmp_path / "bad.jpg").write_bytes(JPEG[:4000])
    (tmp_path / "notes.txt").write_text("not an image")
    (tmp_path / "._=a.JPG").write_text("a macOS sidecar file")
    (tmp_path / "inner" / "=a.JPG").write_bytes(encode_with_orientation(open_test_image(), 6))
    return tmp_path


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("is_remote", [False, True])
def test_invalid_file_is_reported_and_the_run_continues(image_directory, server, is_remote):
    url_options = ["--url", server.url] if is_remote else []
    process = run_eyepoint("locate", ".", "absent.png", *url_options, cwd=image_directory)
    entries = parse_json_lines(process.stdout)
    assert [(entry["name"], entry["error"] and entry["error"]["code"]) for entry in entries] == [
        ("=a.JPG", None),
        ("bad.jpg", "damaged_image"),
        ("inner/=a.JPG", None),
        ("absent.png", "no_image"),
    ]
    assert process.returncode == 1
    assert "'bad.jpg': The JPEG image is damaged" in process.stderr


def test_csv_escapes_file_names_and_fills_every_column(image_directory):
    non_utf8_name = os.fsdecode(b"caf\xe9,\n.jpg")
    (image_directory / non_utf8_name).write_bytes(JPEG)
    paths = "=a.JPG", non_utf8_name, IMAGE_DIRECTORY / "cat.jpg"
    process = run_eyepoint("locate", *paths, "--format", "csv", cwd=image_directory)
    row, non_utf8_row, faceless_row = csv.DictReader(io.StringIO(process.stdout))
    assert process.returncode == 0
    assert (row["name"], non_utf8_row["name"]) == ("'=a.JPG", "caf\\xe9,\n.jpg")
    assert float(row["right_x"]) == pytest.approx(EYES.right.real, abs=1.5)
    assert (row["left_state"], list(row)[16]) == ("open", "error")
    assert [column for column, cell in row.items() if not cell] == ["error"]
    assert float(row["box_x"]) < float(row["right_outer_corner_x"]) < float(row["nose_x"])
    assert (faceless_row["faces"], faceless_row["right_x"]) == ("0", "")


def test_annotated_images_are_upright_and_have_unique_names(image_directory):
    output_directory = image_directory / "annotated"
    for _ in range(2):
        run_in_process("locate", image_directory, "--draw", output_directory)
    output_paths = list(output_directory.iterdir())
    assert len(output_paths) == 2
    for path in output_paths:
        red, green, blue = np.moveaxis(np.asarray(Image.open(path), int), -1, 0)
        right_eye_region = np.s_[94:107, 197:211]
        nose_region = np.s_[120:132, 218:230]
        assert (green - red)[right_eye_region].max() > 40
        assert (blue - red)[nose_region].max() > 20


def test_later_run_does_not_overwrite_the_annotation_of_another_image(image_directory):
    output_directory = image_directory / "annotated"
    for name in ("=a.JPG", "inner/=a.JPG", "=a.JPG"):
        run_in_process("locate", image_directory / name, "--draw", output_directory)
    assert len({path.read_bytes() for path in output_directory.iterdir()}) == 2


def test_annotated_images_are_numbered_in_input_order(tmp_path):
    input_directory = tmp_path / "images"
    output_directory = tmp_path / "annotated"
    widths = [3000, 300, 310, 320]  # The first image takes much longer to render than the others.
    for index, width in enumerate(widths):
        subdirectory = input_directory / str(index)
        subdirectory.mkdir(parents=True)
        Image.new("RGB", (width, width)).save(subdirectory / "a.jpg")
    (input_directory / "0" / "b.jpg").write_bytes(b"not an image")
    process = run_in_process("locate", input_directory, "--draw", output_directory)
    assert [entry["index"] for entry in parse_json_lines(process.stdout)] == [0, 1, 2, 3, 4]
    names = [f"a.jpg{number}.eyes.jpg" for number in ("", ".2", ".3", ".4")]
    assert [Image.open(output_directory / name).width for name in names] == widths


def test_symlinks_are_followed_except_in_cycles(image_directory):
    root_directory = image_directory / "root"
    root_directory.mkdir()
    (root_directory / "linked").symlink_to(image_directory / "inner")
    (image_directory / "inner" / "back").symlink_to(root_directory)
    (root_directory / "itself").symlink_to("itself")
    os.mkfifo(root_directory / "pipe.jpg")
    process = run_in_process("locate", ".", cwd=root_directory)
    entries = parse_json_lines(process.stdout)
    assert [(entry["name"], bool(entry["result"])) for entry in entries] == [
        ("itself", False),
        ("linked/=a.JPG", True),
    ]
    assert process.returncode == 1
    assert "Traceback" not in process.stderr


def test_ctrl_c_cancels_the_running_searches():
    """Detection loops forever on the portraits, so the command can exit only by canceling it."""
    statement = "while file.width == 512: detect_faces(self, pyramid, options)"
    code = PATCH_TEMPLATE.format(statement=statement)
    # A shell starts background jobs with SIGINT ignored.
    code += "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "from eyepoint.cli import main; main()"
    command = [
        sys.executable,
        "-u",
        "-c",
        code,
        "locate",
        "--max-faces=9999",
        IMAGE_DIRECTORY / "cat.jpg",
    ]
    command += [IMAGE_DIRECTORY / "astronaut.jpg"] * 9
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stdout.read()) == (130, b"")
        finally:
            process.kill()


def run_example_script(name, *arguments):
    """Run `examples/<name>.py`, and return its standard output."""
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    return subprocess.check_output(command, text=True)


def test_csv_example_writes_a_row_for_each_image(image_directory, server):
    output_path = image_directory / "out.csv"
    run_example_script("directory_to_csv", image_directory, output_path, server.url)
    rows = csv.DictReader(io.StringIO(output_path.read_text()))
    expected = [("1", ""), ("", "damaged_image"), ("1", "")]
    assert [(row["faces"], row["error"]) for row in rows] == expected


def test_crop_example_aligns_a_rotated_face(tmp_path, server, locator):
    rotated_image = open_test_image().rotate(-25).resize((2100, 2100))
    (tmp_path / "a.jpg").write_bytes(encode_with_orientation(rotated_image, 8))
    run_example_script("aligned_crops", tmp_path / "a.jpg", tmp_path, server.url)
    assert_eyes(locator.locate(tmp_path / "a.jpg-0.png"), EyePair(88 + 103j, 168 + 103j), 0.05)
