"""Fine-tuning on a user's small dataset, and the checks that protect the store."""

import statistics
import subprocess
import sys

import pytest

from eyepoint import Locator
from eyepoint.datasets.dataset import Dataset
from eyepoint.datasets.discovery import read_dataset
from eyepoint.datasets.metrics import compute_eye_errors, get_eye_pair
from eyepoint.detection.proposal_network import LOG_INTENSITY_LUT, ProposalNetwork
from eyepoint.models.onnx_model import OnnxModel
from eyepoint.models.store import ModelStore, get_bundled_store_path
from tests.evaluation.test_accuracy import parse_table_values
from tests.helpers.commands import run_training
from tests.helpers.datasets import PUPIL_COLUMNS, write_pupil_dataset
from tests.support import require_dataset

pytestmark = pytest.mark.slow


def measure_mean_error(locator, records):
    """Return the mean over `records` of the larger pupil error of `net`, in eye distances."""
    errors = []
    for record in records:
        predicted = [get_eye_pair(face) for face in locator.locate(record.path, method="net").faces]
        errors.append(max(compute_eye_errors(predicted, record.faces[0].eyes)))
    return statistics.mean(errors)


def locate_right_eyes(locator, records):
    return [locator.locate(record.path).faces[0].right_eye for record in records]


def parse_mean_errors(stdout):
    """Return the printed mean errors by row name, such as "net, before"."""
    return {
        row_names[0]: value
        for (_, row_names, column), value in parse_table_values(stdout).items()
        if column == "mean error"
    }


def shift_pupils_down(row):
    """Simulate an annotator bias of 2 pixels, which is about 0.03 eye distances in `muct`."""
    return row | {column: float(row[column]) + 2 for column in ("right_y", "left_y")}


def swap_pupils(row):
    return row | {
        "right_x": row["left_x"],
        "right_y": row["left_y"],
        "left_x": row["right_x"],
        "left_y": row["right_y"],
    }


def scale_pupils(row):
    return row | {column: 4 * float(row[column]) for column in PUPIL_COLUMNS}


def test_200_pupil_labels_reduce_error_and_preserve_other_outputs(tmp_path, locator):
    dataset_directory = write_pupil_dataset("muct", tmp_path, slice(200))
    result = run_training("net", dataset_directory, "--out", tmp_path / "store", "--batch", 32)
    assert result.returncode == 0, result.stderr[-2000:]
    mean_errors = parse_mean_errors(result.stdout)
    assert mean_errors["net, after"] < mean_errors["net, before"]

    unseen_records = read_dataset(require_dataset("muct"))[220::4]
    closed_eye_records = read_dataset(require_dataset("closed"))
    with Locator(tmp_path / "store") as tuned_locator:
        tuned_error = measure_mean_error(tuned_locator, unseen_records)
        tuned_eyes = locate_right_eyes(tuned_locator, closed_eye_records)
    assert tuned_error < 0.97 * measure_mean_error(locator, unseen_records)

    eye_pairs = list(zip(locate_right_eyes(locator, closed_eye_records), tuned_eyes, strict=True))
    assert statistics.mean(bundled.state == tuned.state for bundled, tuned in eye_pairs) > 0.95
    openness_changes = [
        abs(bundled.openness - tuned.openness)
        for bundled, tuned in eye_pairs
        if bundled.openness and tuned.openness
    ]
    assert statistics.mean(openness_changes) < 0.015

    entry = tuned_locator.manifest.models["net"]
    assert entry.data == [*locator.manifest.models["net"].data, tmp_path.name]
    assert "TERMS.md" in entry.terms


@pytest.mark.parametrize("model_name", ["verifier", "net", "ipd", "zep"])
def test_fine_tuning_learns_annotator_bias(tmp_path, model_name):
    dataset_directory = write_pupil_dataset("muct", tmp_path, slice(0, 600, 6), shift_pupils_down)
    options = ("--out", tmp_path / "store", "--steps", 400, "--batch", 32)
    result = run_training(model_name, dataset_directory, *options)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    error_before, error_after = parse_mean_errors(result.stdout).values()
    assert error_after < 0.98 * error_before


@pytest.mark.parametrize("model_name", ["proposals", "turned", "verifier", "net"])
def test_one_fine_tuning_step_reproduces_bundled_outputs(torch, model_name):
    from eyepoint.training.augmentation.sampler import DeviceDataset
    from eyepoint.training.hard_negative_mining import mine_hard_negatives
    from eyepoint.training.loop import RunConfig
    from eyepoint.training.networks import cnn, proposal_network, refinement_network

    store = ModelStore.read(get_bundled_store_path())
    bundled_onnx = store.weights[model_name]
    dataset = Dataset(read_dataset(require_dataset("everyday"))[::40])
    device_dataset = DeviceDataset(dataset, torch.device("cpu"))
    run = RunConfig(step_count=1, seed=0, batch_size=32)
    if model_name == "net":
        tuned = cnn.train(device_dataset, run, bundled_onnx)
    elif model_name == "verifier":
        negatives = mine_hard_negatives(dataset, ProposalNetwork(store), run.python_rng)
        tuned = refinement_network.train(device_dataset, run, negatives, bundled_onnx)
    else:
        config = proposal_network.NETWORK_CONFIGS[model_name]
        tuned = proposal_network.train(config, device_dataset, run, bundled_onnx)

    # `net` sees the right eye, and the others see the center of the face.
    height, center_offset = (32, -0.5) if model_name == "net" else (40, 0.3j)
    patch_spec = tuned.patch_spec._replace(width=40, height=height)
    face = next(face for face in dataset.faces if face.label.has_reliable_pupils)
    inputs = face.pyramid.warp_patches(
        [patch_spec.build_transform(face.roi, center_offset)], patch_spec
    )
    if model_name in proposal_network.NETWORK_CONFIGS:
        inputs = LOG_INTENSITY_LUT[inputs]
    entry = store.get_entry(model_name)
    actual = OnnxModel(tuned.onnx, entry.outputs, entry.columns)(inputs)
    expected = OnnxModel.load(store, model_name)(inputs)
    for name in entry.outputs:
        tolerance = 0.3 + 0.05 * abs(expected[name]).std()
        assert abs(actual[name] - expected[name]).mean() < tolerance, name


@pytest.mark.usefixtures("small_int8_calibration")
def test_worse_model_is_not_written(tmp_path):
    options = ("--from-scratch", "--steps", 20, "--batch", 32)
    result = run_training("net", require_dataset("london"), "--out", tmp_path / "store", *options)
    assert result.returncode == 2
    assert "net got worse" in result.stderr
    assert "net, before" in result.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("transform_row", "row_count", "output_path", "expected_message"),
    [
        (swap_pupils, 20, "store", "Right and left are swapped"),
        (scale_pupils, 20, "store", "is outside the image"),
        (dict, 2, "store", "too few labeled faces"),
        (dict, 20, "labels.csv/store", "cannot be written"),
    ],
)
def test_invalid_input_is_rejected_before_training(
    tmp_path, transform_row, row_count, output_path, expected_message
):
    dataset_directory = write_pupil_dataset("london", tmp_path, slice(row_count), transform_row)
    result = run_training("net", dataset_directory, "--out", tmp_path / output_path)
    assert result.returncode == 2
    assert expected_message in result.stderr
    assert "training:" not in result.stderr


@pytest.mark.parametrize("library", ["torch", "onnx", "onnxscript"])
def test_missing_library_is_reported_before_training(tmp_path, library):
    code = f"import sys; sys.modules[{library!r}] = None; from eyepoint.cli import main; main()"
    command = [
        sys.executable,
        "-c",
        code,
        "train",
        "net",
        require_dataset("london"),
        "--out",
        tmp_path,
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith(f"eyepoint: This needs {library}")
