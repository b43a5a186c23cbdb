"""Loading and validation of a model store, and of the settings that start-up also checks."""

import os
import shutil

import httpx
import pytest

from benchmarks.processes import find_free_port, run_service
from eyepoint import Locator
from eyepoint.models.store import ModelStore, get_bundled_store_path
from eyepoint.runtime.cpus import count_usable_cpus
from eyepoint.server.settings import Settings
from tests.support import JPEG, ROOT, run_eyepoint


@pytest.fixture
def store(tmp_path):
    return ModelStore.read(shutil.copytree(get_bundled_store_path(), tmp_path / "store"))


def test_bundled_models_are_trained_on_freely_licensed_datasets():
    for entry in ModelStore.read(get_bundled_store_path()).manifest.models.values():
        assert entry.data == ["fairface", "london", "congress", "pointing", "everyday"]


def test_bundled_store_is_small_and_contains_no_local_paths():
    files = [path for path in get_bundled_store_path().iterdir() if path.is_file()]
    assert sum(path.stat().st_size for path in files) <= 5_000_000
    assert not [path for path in files if b"site-packages" in path.read_bytes()]


@pytest.mark.parametrize(
    "defect", ["missing model", "truncated model", "newer format", "truncated manifest"]
)
def test_invalid_store_stops_startup_and_names_file(store: ModelStore, defect):
    if defect in ("newer format", "truncated manifest"):
        path = store.directory / "manifest.json"
    else:
        path = next(store.directory.glob("zep-*"))
    if defect == "missing model":
        path.unlink()
    elif defect == "newer format":
        path.write_text(path.read_text().replace('"format_version": 2', '"format_version": 3'))
    else:
        path.write_bytes(path.read_bytes()[:-9])
    env = os.environ | {"EYEPOINT_MODEL_STORE": str(store.directory)}
    process = run_eyepoint("serve", "--port", find_free_port(), env=env)
    assert process.returncode == 2
    assert str(path) in process.stderr
    assert "Traceback" not in process.stderr


def test_unloadable_model_stops_every_worker(store: ModelStore):
    entry_fields = store.get_entry("zep").model_dump(exclude={"file", "sha256"})
    store.put_model("zep", b"not a graph", **entry_fields)
    store.write(store.directory)
    env = os.environ | {"EYEPOINT_MODEL_STORE": str(store.directory)}
    process = run_eyepoint("serve", "--port", find_free_port(), "--workers", 2, env=env)
    assert process.returncode != 0
    assert store.manifest.models["zep"].file in process.stderr


def test_method_missing_from_store_is_rejected(store: ModelStore):
    del store.manifest.models["zep"]
    store.write(store.directory)
    assert not list(store.directory.glob("zep-*"))
    with run_service(model_store=store.directory, default_method="ipd") as server:
        assert httpx.post(f"{server.url}/locate", content=JPEG).json()["method"] == "ipd"
        response = httpx.post(f"{server.url}/locate?method=zep", content=JPEG)
    assert (response.status_code, response.json()["code"]) == (422, "method_unavailable")


def test_output_missing_from_model_is_null(store: ModelStore):
    store.get_entry("net").outputs.remove("openness")
    store.write(store.directory)
    with Locator(store.directory) as locator:
        eye = locator.locate(JPEG).faces[0].right_eye
    assert (eye.openness, eye.iris_radius > 0) == (None, True)


def test_detector_reads_thresholds_from_manifest(store: ModelStore):
    for key in ("sure", "accepted", "accepted_in_harder_pass"):
        store.get_entry("verifier").thresholds[key] = 99
    store.write(store.directory)
    with Locator(store.directory) as locator:
        assert locator.locate(JPEG).faces == []


def test_results_do_not_depend_on_order_of_outputs_or_weights(store: ModelStore, locator):
    for entry in store.manifest.models.values():
        entry.outputs.reverse()
        entry.confidence = dict(reversed(entry.confidence.items()))
    store.write(store.directory)
    with Locator(store.directory) as reordered:
        assert reordered.locate(JPEG).faces == locator.locate(JPEG).faces


def test_invalid_setting_names_its_environment_variable():
    process = run_eyepoint("serve", env=os.environ | {"EYEPOINT_MAX_PIXELS": "many"})
    assert process.returncode == 2
    assert "EYEPOINT_MAX_PIXELS" in process.stderr


def test_every_setting_is_documented():
    documentation = (ROOT / "docs" / "configuration.md").read_text()
    assert [
        name for name in Settings.model_fields if f"EYEPOINT_{name.upper()}" not in documentation
    ] == []


@pytest.mark.parametrize(("quota", "expected_count"), [("50000", 1), ("250000", 3), ("max", 8)])
def test_cpu_count_respects_cgroup_quota(tmp_path, monkeypatch, quota, expected_count):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    assert count_usable_cpus(tmp_path) == expected_count
