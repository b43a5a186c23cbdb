"""Test images with known pupils, and helpers that many test modules share."""

import importlib.util
import io
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.inputs import encode_image
from benchmarks.processes import run_server
from eyepoint.datasets.metrics import compute_eye_errors, get_eye_pair
from eyepoint.imaging.geometry import EyePair

ROOT = Path(__file__).parent.parent
IMAGE_DIRECTORY = ROOT / "tests" / "photos"
# Model-labelled from magnified crops, independently of eyepoint.
PUPILS = {
    "astronaut": EyePair(203.9 + 100.3j, 247.0 + 103.0j),
    "grace_hopper": EyePair(222.0 + 189.8j, 304.7 + 186.2j),
}
JPEG = (IMAGE_DIRECTORY / "astronaut.jpg").read_bytes()
EYES = PUPILS["astronaut"]


def open_test_image(name="astronaut"):
    return Image.open(io.BytesIO((IMAGE_DIRECTORY / f"{name}.jpg").read_bytes()))


def encode_with_orientation(image, orientation, image_format="JPEG", **options):
    """Return a file that displays as `image` once its EXIF `orientation` is applied."""
    transpose = Image.Transpose
    inverses = [
        transpose.FLIP_LEFT_RIGHT,
        transpose.ROTATE_180,
        transpose.FLIP_TOP_BOTTOM,
        transpose.TRANSPOSE,
    ]
    inverses += [transpose.ROTATE_90, transpose.TRANSVERSE, transpose.ROTATE_270]
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = image.transpose(inverses[orientation - 2]) if orientation > 1 else image.copy()
    return encode_image(stored, image_format, exif=exif.tobytes(), **options)


def assert_eyes(result, expected=EYES, tolerance=0.04):
    assert len(result.faces) == 1
    assert max(compute_eye_errors([get_eye_pair(result.faces[0])], expected)) <= tolerance


def transform_eyes(eyes, transform_point):
    return EyePair(*map(transform_point, eyes))


def get_metric(http, name, **labels):
    lines = [line for line in http.get("/metrics").text.splitlines() if line.startswith(name)]
    families = text_string_to_metric_families("\n".join(lines))
    samples = [s for family in families for s in family.samples if s.name == name]
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


def wait_until(condition):
    deadline, delay = time.monotonic() + 60, 0.01
    while not condition():
        assert time.monotonic() < deadline, "The condition was not met within 60 s."
        time.sleep(delay := min(2 * delay, 0.2))


def run_eyepoint(*arguments, **options):
    command = [sys.executable, "-m", "eyepoint", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=1200, **options)


def _require_condition(is_met, requirement):
    if not is_met:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {requirement}")
    return is_met


def require_executable(name):
    return _require_condition(shutil.which(name), f"{name} on the PATH")


def run_nginx(site_config, port, directory):
    module_names = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temp_paths = "".join(
        f"{module_name}_temp_path {module_name};"
        for module_name in module_names
        if f"{module_name}_temp_path" not in site_config
    )
    (directory / "nginx.conf").write_text(
        f"daemon off; pid pid; events {{}} http {{ access_log off; {temp_paths} {site_config} }}"
    )
    return run_server(
        [require_executable("nginx"), "-p", directory, "-c", "nginx.conf", "-e", "stderr"], port
    )


def require_dataset(name):
    directory = ROOT.parent / "shared" / "data" / name
    _require_condition(directory.is_dir(), f"the labeled faces in ../shared/data/{name}")
    return directory


def require_client_generator():
    path = ROOT / ".venv-generator" / "bin" / "openapi-python-client"
    _require_condition(path.exists(), "the client generator: make .venv-generator/ready")
    return path


def require_training_extra():
    _require_condition(importlib.util.find_spec("torch"), "the train extra: make .venv/has-train")
