"""Uploads stay in memory, and only authorized clients and origins can use the service."""

import json

import httpx
import pytest

from tests.helpers.fault_injection import run_patched_service
from tests.helpers.uploads import start_partial_request
from tests.support import JPEG, wait_until

# Makes Python report every file that is opened for writing, and every outgoing connection.
AUDIT_HOOK = """
import os, sys
def report_event(event, arguments):
    if event == "socket.connect" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        os.write(2, f"AUDIT {event} {arguments[0]}\\n".encode())
sys.dont_write_bytecode = True
sys.addaudithook(report_event)
"""


def test_upload_reaches_no_disk_log_or_remote_host():
    with run_patched_service(AUDIT_HOOK) as server, httpx.Client(base_url=server.url) as client:
        wait_until(lambda: "Serving on" in server.log_path.read_text())
        startup_log = server.log_path.read_text()
        assert "AUDIT open" in startup_log  # The metrics files prove that the hook works.
        files = {"image": ("PRIVATE.jpg", JPEG + b"PRIVATE" * 500_000)}
        responses = [
            client.post("/locate", files=files),
            client.post("/batch", files=files),
            client.post("/locate?PRIVATE=1", content=b"PRIVATE"),
            client.post("/PRIVATE%0A", headers={"X-Request-ID": 'PRIVATE "'}),
        ]
        wait_until(lambda: server.log_path.read_text().count("request_id") == 4)
        request_log = server.log_path.read_text()[startup_log.rindex("\n") + 1 :]
        assert "PRIVATE" not in request_log + client.get("/metrics").text
        lines = [json.loads(line) for line in request_log.splitlines() if not line.endswith(".db")]
        assert [(line["request_id"], line["status"]) for line in lines] == [
            (response.headers["x-request-id"], response.status_code) for response in responses
        ]
        connections = server.list_workers()[0].net_connections()
        assert {tuple(connection.laddr) for connection in connections} == {
            ("127.0.0.1", server.port)
        }


@pytest.mark.parametrize("route", ["/locate", "/batch"])
@pytest.mark.parametrize("header", ["", "Bearer wrong", "Basic secret", "Bearer é"])
def test_api_key_is_checked_before_the_body_is_read(strict_server, route, header):
    response = start_partial_request(
        strict_server, 1000, path=route, Authorization=header
    ).getresponse()
    assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_probes_need_no_key(strict_server):
    assert httpx.get(f"{strict_server.url}/health/ready").status_code == 200


def test_valid_request_id_is_echoed(http):
    assert http.get("/models", headers={"X-Request-ID": "a-1"}).headers["x-request-id"] == "a-1"


def test_cors_is_off_unless_configured(http, strict):
    def get_allowed_origin(client, origin):
        response = client.post("/locate", content=JPEG, headers={"Origin": origin})
        return response.headers.get("access-control-allow-origin")

    assert get_allowed_origin(http, "https://app.example") is None
    assert get_allowed_origin(strict, "https://other.example") is None
    assert get_allowed_origin(strict, "https://app.example") == "https://app.example"
