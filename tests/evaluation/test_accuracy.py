"""The documented commands must reproduce the documented values with the bundled models."""

import re

import pytest

from eyepoint.datasets import metrics
from eyepoint.imaging.geometry import EyePair
from eyepoint.models.store import ModelStore, get_bundled_store_path
from tests.support import ROOT, require_dataset, require_training_extra, run_eyepoint

STRESS_DATASETS = ("muct", "cuhk", "london", "fairface", "scenes")
# Minimum worst-eye percentages on BioID, which apply regardless of the documented values.
BIOID_MINIMUMS = {
    ("net", "e<=0.025"): 81,
    ("net", "e<=0.05"): 97.8,
    ("net", "e<=0.1"): 99.8,
    ("net", "found"): 99.9,
    ("ipd", "e<=0.05"): 95,
    ("zep", "e<=0.05"): 89,
}
# Minimum percentages for `eyepoint measure`, by dataset and metric.
MEASURE_MINIMUMS = {
    ("muct", "e<=0.05"): 97,
    ("muct", "eyes called open"): 98,
    ("masks", "found, the right way up"): 90,
    ("sunglasses", "eyes called sunglasses or hidden"): 88,
    ("closed", "eyes called closed"): 91,
    ("aflw", "found"): 98.5,
    ("aflw", "yaw within 10 degrees"): 88,
    ("aflw", "pitch within 10 degrees"): 82,
    ("scenes", "photos with no face, left empty"): 99.5,
    ("scenes", "faces in groups, found"): 95,
}
# A cell that names its row: it is neither a number nor an interval such as "97.1 to 98.4".
LABEL_PATTERN = re.compile(r"^(?![\d.]+ to )[\d.]*[^\d.]")
NUMBER_PATTERN = re.compile(r"[\d.]+")


def parse_table_values(markdown):
    """Return every number in the tables of `markdown`, except latencies.

    The key is (the table's first three column names, the row's label cells, the column name).
    """
    values = {}
    for table_text in re.findall(r"(?:^\|.*\n)+", markdown, re.M):
        header, _, *rows = map(split_cells, table_text.splitlines())
        for row in rows:
            labels = tuple(cell for cell in row if LABEL_PATTERN.search(cell))
            for column, cell in zip(header, row, strict=True):
                if NUMBER_PATTERN.fullmatch(cell) and column != "ms":
                    values[tuple(header[:3]), labels, column] = float(cell)
    return values


def split_cells(line):
    return [cell.strip() for cell in line.split("|")[1:-1]]


def assert_output_is_documented(page, *arguments, tolerance, allow_undocumented=False):
    """Run eyepoint, compare its tables with those of a docs page, and return its values.

    `tolerance` is in percentage points, and allows for rounding differences between processors.
    """
    process = run_eyepoint(*arguments)
    assert process.returncode == 0, process.stderr[-2000:]
    measured = parse_table_values(process.stdout)
    documented = parse_table_values((ROOT / "docs" / page).read_text())
    compared_keys = [key for key in measured if key in documented or not allow_undocumented]
    assert len(compared_keys) > 10
    for key in compared_keys:
        value = measured[key]
        is_fraction = 0 < value < 0.5  # Such as a calibration error, which is not a percentage.
        max_difference = 0.005 if is_fraction else max(tolerance, value / 1000)
        assert documented.get(key) == pytest.approx(value, abs=max_difference), key
    return measured


def assert_minimums(values, minimums):
    assert {key: values[key] for key, minimum in minimums.items() if values[key] < minimum} == {}


def assert_last_variant_exceeds_published(measured):
    hit_rates = [value for (_, _, column), value in measured.items() if column == "e<=0.05"]
    published, *_, last_variant = hit_rates
    assert last_variant > published


@pytest.mark.slow
def test_evaluate_matches_model_card_and_manifest_on_bioid(tmp_path):
    plot_path = tmp_path / "curves.png"
    measured = assert_output_is_documented(
        "model-card.md", "evaluate", require_dataset("bioid"), "--plot", plot_path, tolerance=0.3
    )
    assert plot_path.read_bytes().startswith(b"\x89PNG")
    worst_eye = {
        (method, column): value
        for (_, (method, eye), column), value in measured.items()
        if eye == "worst"
    }
    models = ModelStore.read(get_bundled_store_path()).manifest.models
    for (method, column), value in worst_eye.items():
        if method in models:
            assert models[method].accuracy["bioid"][column] == pytest.approx(value, abs=0.3)
    assert_minimums(worst_eye, BIOID_MINIMUMS)
    for method in ("ipd", "zep"):
        assert worst_eye[method, "e<=0.05"] > worst_eye["finder", "e<=0.05"]
    assert not any("bioid" in entry.data for entry in models.values())


@pytest.mark.slow
def test_measure_matches_model_card():
    directories = map(
        require_dataset, ("bioid", "muct", "masks", "sunglasses", "closed", "aflw", "scenes")
    )
    measured = assert_output_is_documented(
        "model-card.md", "measure", *directories, tolerance=0.8, allow_undocumented=True
    )
    values = {labels: value for (_, labels, column), value in measured.items() if column == "value"}
    assert_minimums(values, MEASURE_MINIMUMS)
    errors = [value for (_, name), value in values.items() if name.startswith("calibration")]
    assert len(errors) == 3
    assert max(errors) < 0.03


@pytest.mark.slow
def test_stress_matches_model_card():
    directories = map(require_dataset, STRESS_DATASETS)
    measured = assert_output_is_documented("model-card.md", "stress", *directories, tolerance=0.7)
    for (_, labels, column), value in measured.items():
        # This split has only 19 faces in real group images. `MEASURE_MINIMUMS` covers all 79.
        assert column != "found" or value >= 96, labels
        # A second label cell is the "trails in" column, which must be empty.
        assert column != "called open" or len(labels) == 1, f"{labels} is significantly worse"
        assert column != "calibration error" or value <= 0.05, labels
        assert column != "median e" or value <= 0.03, f"{labels} depends on its initial estimate"
        assert column != "with a face reported" or value <= 1, labels


@pytest.mark.slow
def test_reproduce_ipd_matches_documented_results():
    require_training_extra()
    measured = assert_output_is_documented(
        "methods.md", "reproduce", "ipd", require_dataset("bioid"), tolerance=0.7
    )
    assert_last_variant_exceeds_published(measured)


@pytest.mark.slow
def test_reproduce_zep_matches_documented_results():
    require_training_extra()
    directories = map(require_dataset, ("bioid", "muct", "cuhk"))
    measured = assert_output_is_documented(
        "methods.md", "reproduce", "zep", *directories, tolerance=4
    )
    assert_last_variant_exceeds_published(measured)


def test_missed_face_counts_as_failure():
    ground_truth = EyePair(0j, 100 + 0j)
    predictions_by_image = [
        [EyePair(2j, 107 + 0j)],  # Errors of 0.02 and 0.07.
        [],  # No detection.
        [EyePair(500j, 100 + 500j)],  # A different face.
        [EyePair(100 + 0j, 0j)],  # The right face, with its eyes swapped.
    ]
    errors = [
        metrics.compute_eye_errors(predictions, ground_truth)
        for predictions in predictions_by_image
    ]
    assert metrics.compute_hit_rates(errors) == {
        "worst": [0, 0, 25, 25, 25, 25],
        "mean": [0, 25, 25, 25, 25, 25],
        "best": [25] * 6,
    }
    assert metrics.summarize_errors(errors)["found"] == 50


def test_wilson_interval_matches_reference_values():
    assert metrics.compute_wilson_interval([True] * 81 + [False] * 182) == pytest.approx(
        (25.53, 36.62), abs=0.01
    )


def test_group_is_worse_only_when_binomial_test_is_significant():
    population = [True] * 990 + [False] * 10
    assert not metrics.is_significantly_worse([True] * 97 + [False] * 3, population)
    assert metrics.is_significantly_worse([True] * 96 + [False] * 4, population)


def test_calibration_error_averages_over_confidence_bins():
    confidences = [0.95, 0.95, 0.25, 0.25]
    hits = [True, False, False, False]
    assert metrics.compute_calibration_error(confidences, hits) == pytest.approx((0.45 + 0.25) / 2)
