"""Names that other programs depend on, but that a rename inside the code could change."""

import json
from dataclasses import fields
from pathlib import Path

import httpx
import pytest
import typer.main
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from eyepoint.cli import app
from eyepoint.detection.config import Thresholds
from eyepoint.server.settings import Settings
from eyepoint.tabular import COLUMNS, FRAME_COLUMNS
from tests.support import IMAGE_DIRECTORY, JPEG, run_eyepoint, wait_until

RELEASED_NAMES = json.loads((Path(__file__).parent / "released_names.json").read_text())


def list_http_names(server):
    with httpx.Client(base_url=server.url) as client:
        client.post("/locate", content=JPEG)
        client.post("/locate", headers={"X-Request-ID": "names-error"})
        headers = {"X-Request-ID": "names-stream"}
        with connect(
            f"ws://127.0.0.1:{server.port}/stream", additional_headers=headers, proxy=None
        ):
            pass
        wait_until(lambda: server.log_path.read_text().count('"names-') >= 2)
        document = client.get("/openapi.json").json()
        models = client.get("/models").json()["models"]
        families = list(text_string_to_metric_families(client.get("/metrics").text))
    log_lines = [line for line in server.log_path.read_text().splitlines() if '"names-' in line]
    return {
        "operation ids": [
            f"{method} {path} {operation['operationId']}"
            for path, operations in document["paths"].items()
            for method, operation in operations.items()
        ],
        "schema fields": [
            f"{name}.{field}"
            for name, schema in document["components"]["schemas"].items()
            for field in schema["properties"]
        ],
        "manifest keys": [
            f"{name}.{section}.{key}"
            for name, entry in models.items()
            for section in ("outputs", "thresholds", "confidence")
            for key in entry[section]
        ],
        "metrics": [
            " ".join([sample.name, *sorted(sample.labels)])
            for family in families
            for sample in family.samples
        ],
        "log keys": [key for line in log_lines for key in json.loads(line)],
    }


def list_local_names(output_directory):
    run_eyepoint("align", IMAGE_DIRECTORY / "astronaut.jpg", "--out", output_directory)
    (crop_index,) = output_directory.glob("*.csv")
    return {
        "command options": [
            f"{name} {option}"
            for name, command in typer.main.get_command(app).commands.items()
            for parameter in command.params
            for option in parameter.opts
        ],
        "settings": list(Settings.model_fields),
        "detector thresholds": [field.metadata["key"] for field in fields(Thresholds)],
        "locate columns": list(COLUMNS),
        "track columns": list(FRAME_COLUMNS),
        "align columns": crop_index.read_text().splitlines()[0].split(","),
    }


@pytest.fixture(scope="module")
def current_names(server, tmp_path_factory):
    return list_http_names(server) | list_local_names(tmp_path_factory.mktemp("crops"))


@pytest.mark.parametrize("category", RELEASED_NAMES)
def test_released_names_still_exist(current_names, category):
    released, current = RELEASED_NAMES[category], current_names[category]
    assert released
    if category.endswith("columns"):  # Readers may index columns, so new ones must go last.
        assert current[: len(released)] == released
    else:
        assert set(released) - set(current) == set()
