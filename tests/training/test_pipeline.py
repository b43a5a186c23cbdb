"""Short runs of `eyepoint train` on real faces."""

import shutil
import signal
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import httpx
import pytest

from benchmarks.processes import run_service
from eyepoint import Locator
from eyepoint.datasets.discovery import read_dataset
from eyepoint.datasets.metrics import compute_eye_errors, get_eye_pair
from eyepoint.imaging.geometry import EyePair
from eyepoint.models.store import ModelStore, get_bundled_store_path
from eyepoint.pipeline.image_pipeline import Pipeline
from eyepoint.pipeline.result_builder import build_face
from tests.helpers.commands import run_training
from tests.helpers.datasets import write_pupil_dataset
from tests.support import JPEG, require_dataset, require_training_extra, run_eyepoint

pytestmark = pytest.mark.slow
DETECTION_SHIFT_EYE_DISTANCES = 0.08
SHORT_NET_OPTIONS = ("--steps", 20, "--batch", 32, "--from-scratch", "--force")


@pytest.fixture(scope="module", autouse=True)
def _score_each_face_once():
    """Every run here has --force, so its held-out score decides nothing and can be imprecise."""
    require_training_extra()
    with patch("eyepoint.training.validation._MIN_SAMPLE_COUNT", 1):
        yield


@pytest.fixture(scope="module")
def pupil_dataset(tmp_path_factory):
    return write_pupil_dataset("london", tmp_path_factory.mktemp("pupils"), slice(40))


@pytest.fixture(scope="module")
def short_net_store(tmp_path_factory, pupil_dataset):
    """The directory of a store whose `net` was trained on `pupil_dataset` with seed 1."""
    directory = tmp_path_factory.mktemp("store")
    result = run_training("net", pupil_dataset, *SHORT_NET_OPTIONS, "--out", directory, "--seed", 1)
    assert result.returncode == 0, result.stderr[-2000:]
    return directory


def train_from_scratch(*arguments):
    result = run_training(*arguments, "--from-scratch", "--force", "--batch", 32)
    assert result.returncode == 0, result.stderr[-2000:]


def train_concurrently(*argument_lists):
    """Run `eyepoint train` in one process for each list, and return the completed processes."""

    def run_process(arguments):
        return run_eyepoint("train", *arguments, "--force")

    with ThreadPoolExecutor(len(argument_lists)) as executor:
        return list(executor.map(run_process, argument_lists))


def measure_shifted_error(store_directory, method):
    """Return the median error on unseen people, in eye distances, from shifted detections.

    The detector's own estimate is nearly correct, so a localizer that has learned nothing would
    score well without the shift.
    """
    errors = []
    with Pipeline.load(store_directory) as pipeline:
        for index, record in enumerate(read_dataset(require_dataset("congress"))[:60]):
            pyramid, expected = record.load_pyramid(), record.faces[0].eyes
            (detection,) = pipeline.detector.refinement_network.predict_faces(pyramid, [expected])
            shift = DETECTION_SHIFT_EYE_DISTANCES * expected.eye_vector * 1j**index
            shifted_eyes = EyePair(expected.right + shift, expected.left + shift)
            shifted_detection = replace(detection, eyes=shifted_eyes)
            (prediction,) = pipeline.localize_eyes(pyramid, [shifted_detection], method)
            errors += compute_eye_errors([get_eye_pair(build_face(prediction))], expected)
    return statistics.median(errors)


@pytest.mark.parametrize(
    ("model_name", "options"), [("net", []), ("ipd", []), ("zep", ["--moments", 3])]
)
def test_localizer_learns_from_small_dataset(tmp_path, model_name, options):
    train_from_scratch(
        model_name, require_dataset("london"), "--out", tmp_path, "--steps", 400, *options
    )
    assert ModelStore.read(tmp_path).get_entry(model_name).data == ["london"]
    assert measure_shifted_error(tmp_path, model_name) < 0.045


def test_outputs_without_labels_are_null(short_net_store):
    with Locator(short_net_store) as locator:
        eye = locator.locate(JPEG).faces[0].right_eye
    assert "closed" not in locator.manifest.models["net"].outputs
    assert {eye.gaze, eye.openness, eye.iris_radius, eye.inner_corner, eye.outer_corner} == {None}


def test_concurrent_runs_of_different_models_share_one_store(tmp_path):
    arguments = (require_dataset("london"), "--out", tmp_path, "--steps", 20)
    results = train_concurrently(("zep", *arguments), ("ipd", *arguments))
    assert [result.returncode for result in results] == [0, 0]
    store = ModelStore.read(tmp_path)
    assert all(" london --steps 20 " in store.get_entry(name).command for name in ("zep", "ipd"))


def test_concurrent_runs_of_one_model_write_separate_stores(tmp_path, monkeypatch, pupil_dataset):
    from eyepoint.training.pipeline import TrainingPipeline

    arguments = ("ipd", pupil_dataset, "--out", tmp_path / "store", "--steps", 20, "--force")
    original_write = TrainingPipeline.write

    def write_after_competing_run(pipeline):
        monkeypatch.setattr(TrainingPipeline, "write", original_write)
        assert run_training(*arguments, "--seed", 2).returncode == 0
        original_write(pipeline)

    monkeypatch.setattr(TrainingPipeline, "write", write_after_competing_run)
    conflicting = run_training(*arguments, "--seed", 1)
    assert conflicting.returncode == 2
    assert f"this run's store was written to {tmp_path}/store-" in conflicting.stderr
    commands = {ModelStore.read(path).get_entry("ipd").command for path in tmp_path.iterdir()}
    assert len(commands) == 2


def test_store_trained_entirely_from_scratch_locates_pupils(tmp_path):
    train_from_scratch("all", require_dataset("london"), "--out", tmp_path, "--steps", 300)
    records = [
        record for record in read_dataset(require_dataset("london")) if record.split == "validation"
    ]
    errors = []
    with Locator(tmp_path) as locator:
        assert [entry.data for entry in locator.manifest.models.values()] == [["london"]] * 6
        for record in records:
            predicted = [get_eye_pair(face) for face in locator.locate(record.path).faces]
            errors.append(max(compute_eye_errors(predicted, record.faces[0].eyes)))
    assert statistics.median(errors) < 0.06


def test_seed_determines_weights(tmp_path, pupil_dataset, short_net_store):
    arguments = ("net", pupil_dataset, *SHORT_NET_OPTIONS)
    run_eyepoint("train", *arguments, "--out", tmp_path / "subprocess", "--seed", 1)
    run_training(*arguments, "--out", tmp_path / "different_seed", "--seed", 2)
    version = ModelStore.read(short_net_store).manifest.version
    assert ModelStore.read(tmp_path / "subprocess").manifest.version == version
    assert ModelStore.read(tmp_path / "different_seed").manifest.version != version


def test_trained_nose_landmark_is_served(tmp_path):
    dataset_directory = write_pupil_dataset(
        "muct", tmp_path, slice(0, None, 7), extra_columns=["nose_x", "nose_y"]
    )
    options = ("--landmark", "nose", "--out", tmp_path / "store", "--steps", 1500)
    train_from_scratch("ipd", dataset_directory, *options)
    with run_service(model_store=tmp_path / "store") as server:
        (face,) = httpx.post(f"{server.url}/locate", content=JPEG).json()["faces"]
    nose = face["landmarks"]["nose"]
    assert abs(complex(nose["x"], nose["y"]) - (224 + 127j)) < 6
    assert 0 < nose["confidence"] < 1


def test_killed_run_leaves_store_unchanged(tmp_path):
    store_directory = tmp_path / "store"
    shutil.copytree(get_bundled_store_path(), store_directory, ignore=shutil.ignore_patterns("__*"))

    def read_files():
        return {path: path.read_bytes() for path in store_directory.iterdir()}

    original_files = read_files()
    command = [sys.executable, "-m", "eyepoint", "train", "net", require_dataset("london")]
    command += ["--out", store_directory]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env={}) as process:
        assert any("loss" in line for line in process.stderr)
        process.send_signal(signal.SIGKILL)
    assert read_files() == original_files
