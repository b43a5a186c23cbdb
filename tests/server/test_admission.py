"""The limits on uploads, and fairness between requests."""

import json
import select
from http.client import HTTPConnection

import httpx
import pytest
from PIL import Image
from websockets.sync.client import connect

from benchmarks.inputs import build_multipart_body, encode_image
from tests.helpers.fault_injection import MARKED_QUERY, run_faulty_service
from tests.helpers.uploads import start_partial_request
from tests.support import JPEG, encode_with_orientation, get_metric, open_test_image, wait_until

AUTHORIZATION = {"Authorization": "Bearer secret"}


def test_size_limit_applies_before_the_body_ends(strict_server):
    assert start_partial_request(strict_server, 10**12, **AUTHORIZATION).getresponse().status == 413
    chunked_request = start_partial_request(
        strict_server, None, b"fffffff\r\n" + bytes(200_000), **AUTHORIZATION
    )
    assert chunked_request.getresponse().status == 413


def test_oversized_search_area_is_rejected_from_the_header(http):
    header = encode_image(Image.new("L", (12_000, 9000)))[:1000]
    problem = http.post("/locate?min_eye_distance=8", content=header).json()
    assert (problem["status"], problem["code"]) == (413, "too_many_pixels")
    assert "min_eye_distance to 12" in problem["detail"]


def test_stalled_upload_times_out(strict_server):
    response = start_partial_request(strict_server, 1000, b"part", **AUTHORIZATION).getresponse()
    assert response.status == 408
    assert b"EYEPOINT_BODY_TIMEOUT" in response.read()


def test_upload_below_the_minimum_rate_times_out(strict_server):
    connection = start_partial_request(strict_server, 100_000, **AUTHORIZATION)

    def has_response():
        connection.send(b"x")
        return select.select([connection.sock], [], [], 0)[0]

    wait_until(has_response)
    assert connection.getresponse().status == 408


@pytest.fixture(scope="module")
def gate_path(tmp_path_factory):
    return tmp_path_factory.mktemp("admission") / "gate"


@pytest.fixture(scope="module")
def slow_server(gate_path):
    """Each marked image blocks the only thread for 0.1 s, and for as long as `gate_path` exists."""
    setup = f"""
def block_thread():
    time.sleep(0.1)
    while os.path.exists({str(gate_path)!r}):
        time.sleep(0.01)
"""
    with run_faulty_service("block_thread()", setup, threads=1) as server:
        yield server


@pytest.fixture
def client(slow_server, gate_path):
    with httpx.Client(base_url=slow_server.url, timeout=30) as client:
        yield client
        gate_path.unlink(missing_ok=True)
        wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 0)


def test_batch_yields_to_other_requests_and_is_cancelled_on_disconnect(slow_server, client):
    """No other test of `slow_server` sends an image without a face, or abandons a request."""
    body, content_type = build_multipart_body([encode_image(Image.new("L", (64, 64)))] * 256)
    path = f"/batch?{MARKED_QUERY}"
    batch = start_partial_request(slow_server, len(body), body, path, Content_Type=content_type)
    wait_until(lambda: get_metric(client, "eyepoint_images_total", outcome="no_face") > 0)
    assert client.post("/locate", content=JPEG).status_code == 200
    batch.close()
    wait_until(lambda: get_metric(client, "eyepoint_requests_total", status="499") == 1)
    assert client.post("/locate", content=JPEG).status_code == 200
    assert get_metric(client, "eyepoint_images_total", outcome="no_face") < 128


def test_probes_respond_while_images_are_processed(slow_server, client, gate_path):
    gate_path.touch()
    with connect(f"ws://127.0.0.1:{slow_server.port}/stream?{MARKED_QUERY}", proxy=None) as stream:
        stream.send(JPEG)
        connections = [
            start_partial_request(slow_server, len(JPEG), JPEG, f"/{route}?{MARKED_QUERY}")
            for route in ("locate", "align") * 6
        ]
        wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 13)
        assert all(client.get(f"/health/{probe}").is_success for probe in ("live", "ready"))
        gate_path.unlink()
        assert [connection.getresponse().status for connection in connections] == [200] * 12
        assert "right_eye" in stream.recv(30)


def test_simultaneous_requests_get_the_library_results(server, locator):
    files = [
        encode_with_orientation(open_test_image(), orientation) for orientation in range(1, 9)
    ] * 2
    files.append(JPEG[:5000])
    connections = [HTTPConnection("127.0.0.1", server.port, timeout=60) for _ in files]
    for connection, file in zip(connections, files, strict=True):
        connection.request("POST", "/locate", file)
    *results, problem = (json.load(connection.getresponse()) for connection in connections)
    assert problem["code"] == "damaged_image"
    for result, file in zip(results, files, strict=False):
        *stage_times, total_time = result.pop("timing_ms").values()
        assert min(stage_times) > 0
        assert sum(stage_times) == pytest.approx(total_time, abs=0.01)
        assert result == locator.locate(file).model_dump(exclude={"timing_ms"})
