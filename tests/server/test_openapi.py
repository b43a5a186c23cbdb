"""The committed OpenAPI document describes the service, and works with standard tools."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support import IMAGE_DIRECTORY, ROOT, require_client_generator

DOCUMENT_PATH = ROOT / "openapi" / "openapi.json"
SCRIPTS_DIRECTORY = Path(sys.executable).parent
CLIENT_SCRIPT = """
import sys
from generated import Client
from generated.api.images import locate
from generated.models import LocateFilesImageForm
from generated.types import File
body = LocateFilesImageForm(image=File(open(sys.argv[2], "rb"), "face.jpg"))
print(locate.sync(client=Client(sys.argv[1]), body=body).faces[0].right_eye.x)
"""


def run_command(*command, cwd):
    process = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_committed_document_matches_the_service(http):
    assert json.loads(DOCUMENT_PATH.read_text()) == http.get("/openapi.json").json(), (
        "run: make openapi"
    )


def test_every_request_and_response_has_an_example():
    paths = json.loads(DOCUMENT_PATH.read_text())["paths"]
    for operation in (operation for path in paths.values() for operation in path.values()):
        for part in (operation.get("requestBody", {}), *operation["responses"].values()):
            media_types = part.get("content", {}).values()
            assert all({"example", "examples"} & set(media_type) for media_type in media_types)


def test_responses_conform_to_the_document(server, tmp_path):
    checks = ["not_a_server_error", "status_code_conformance", "content_type_conformance"]
    checks += ["response_schema_conformance", "unsupported_method"]
    options = "--url", server.url, "--seed", 1, "--max-examples", 60, "--checks", ",".join(checks)
    assert "passed" in run_command(
        SCRIPTS_DIRECTORY / "schemathesis", "run", DOCUMENT_PATH, *options, cwd=tmp_path
    )


def test_generated_client_can_locate_eyes(server, tmp_path):
    (tmp_path / "config.yml").write_text("post_hooks: []")
    options = (
        "--path",
        DOCUMENT_PATH,
        "--meta",
        "none",
        "--output-path",
        "generated",
        "--config",
        "config.yml",
    )
    run_command(require_client_generator(), "generate", *options, cwd=tmp_path)
    right_eye_x = run_command(
        sys.executable,
        "-c",
        CLIENT_SCRIPT,
        server.url,
        IMAGE_DIRECTORY / "astronaut.jpg",
        cwd=tmp_path,
    )
    assert abs(float(right_eye_x) - 203.9) < 1.5
