"""A released format 1 store gives the same results as in the version that wrote it."""

import json
import shutil
from pathlib import Path

import pytest

from eyepoint import Locator
from eyepoint.models.store import ModelStore
from tests.models.cases import iter_cases

FORMAT_1_STORE = Path(__file__).parent / "format_1"


def flatten_json(value, path=""):
    """Map the path of each scalar in `value`, such as "/cat/faces/0/roll", to that scalar."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path: value}
    scalars = {}
    for key, child in value.items():
        scalars |= flatten_json(child, f"{path}/{key}")
    return scalars


def get_tolerance(path):
    """Allow for a CPU that rounds the last digit of the value at `path` the other way."""
    if "/box/" in path:
        return 0.11
    if "confidence" in path:
        return 0.003
    return 0.021


def get_roll_paths(scalars):
    """Each face has one roll, so these paths identify the detected faces."""
    return {path for path in scalars if path.endswith("/roll")}


@pytest.mark.parametrize(("is_rewritten", "expected_format"), [(False, 1), (True, 2)])
def test_format_1_store_gives_recorded_results(tmp_path, is_rewritten, expected_format):
    directory = shutil.copytree(FORMAT_1_STORE, tmp_path / "store")
    if is_rewritten:
        ModelStore.read(directory).write(directory)
    with Locator(directory) as locator:
        results = {
            name: locator.locate(image, **options).model_dump()
            for name, image, options in iter_cases()
        }
    actual = flatten_json(results)
    expected = flatten_json(json.loads((FORMAT_1_STORE / "expected_results.json").read_text()))

    assert sum(path.endswith("nose/x") for path in expected) >= 8
    assert get_roll_paths(actual) == get_roll_paths(expected)
    for path, value in expected.items():
        assert actual[path] == pytest.approx(value, abs=get_tolerance(path)), path
    newer_fields = ("state", "gaze", "yaw")
    assert {value for path, value in actual.items() if path.endswith(newer_fields)} == {None}
    manifest = json.loads((directory / "manifest.json").read_text())
    assert manifest["format_version"] == expected_format


def test_migration_preserves_every_field_and_version():
    original = json.loads((FORMAT_1_STORE / "manifest.json").read_text())
    migrated = ModelStore.read(FORMAT_1_STORE).manifest
    assert migrated.version == original["version"]
    assert list(migrated.models) == list(original["models"])
    for name, entry in migrated.model_dump(mode="json")["models"].items():
        original_entry = original["models"][name]
        assert list(entry["confidence"].values()) == original_entry.pop("calibration")
        expected_fields = {key: value for key, value in original_entry.items() if value is not None}
        assert entry.items() >= expected_fields.items()


def test_migrated_version_changes_with_thresholds():
    manifest = ModelStore.read(FORMAT_1_STORE).manifest
    original_version = manifest.version
    manifest.models["verifier"].thresholds["accepted"] += 1
    assert manifest.version != original_version
