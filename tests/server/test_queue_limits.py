"""A full queue rejects new work, and accepts it again when it has drained."""

from contextlib import ExitStack, closing

import httpx
import pytest
from websockets.sync.client import connect

from benchmarks.processes import run_service
from benchmarks.sockets import build_frame_header, build_post, open_raw_stream, open_socket
from tests.helpers.uploads import start_partial_request
from tests.support import JPEG, get_metric, wait_until

QUEUE_REQUESTS = 4
QUEUE_BYTES = 1_000_000


@pytest.fixture(scope="module")
def small_queue_server():
    with run_service(queue_requests=QUEUE_REQUESTS, queue_bytes=QUEUE_BYTES) as server:
        yield server


@pytest.fixture
def client(small_queue_server):
    with httpx.Client(base_url=small_queue_server.url, timeout=60) as client:
        yield client
        for gauge in ("queue_depth", "requests_in_progress", "streams_open"):
            wait_until(lambda gauge=gauge: get_metric(client, f"eyepoint_{gauge}") == 0)


@pytest.mark.parametrize(
    ("setting", "upload_count", "request_bytes"),
    [("QUEUE_REQUESTS", QUEUE_REQUESTS, len(JPEG)), ("QUEUE_BYTES", 1, QUEUE_BYTES - 10)],
)
def test_full_queue_rejects_requests_and_recovers(
    small_queue_server, client, setting, upload_count, request_bytes
):
    image = JPEG.ljust(request_bytes, b"\0")
    with ExitStack() as stack:
        for _ in range(upload_count):
            upload = start_partial_request(small_queue_server, len(JPEG), JPEG[:-1])
            stack.enter_context(closing(upload))
        wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == upload_count)
        response = client.post("/locate", content=image)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert setting in response.json()["detail"]
        assert client.get("/health/ready").status_code == 200
    wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 0)
    assert client.post("/locate", content=image).status_code == 200


def test_unread_response_counts_in_the_queue(small_queue_server, client):
    with open_socket(small_queue_server, use_small_segments=True) as connection:
        # The crop is about 2 MB, which is more than `QUEUE_BYTES` and the kernel buffers.
        connection.sendall(build_post("/align?size=1400", JPEG))
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert get_metric(client, "eyepoint_queue_depth") == 1
        assert get_metric(client, "eyepoint_requests_in_progress") == 1
        assert "QUEUE_BYTES" in client.post("/locate", content=JPEG).json()["detail"]
    wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 0)
    assert client.post("/locate", content=JPEG).is_success


def test_full_queue_fails_a_small_frame_and_keeps_its_stream_open(small_queue_server, client):
    with connect(f"ws://127.0.0.1:{small_queue_server.port}/stream", proxy=None) as stream:
        with open_raw_stream(small_queue_server) as connection:
            connection.sendall(build_frame_header(15_000_001) + bytes(15_000_000))
            wait_until(lambda: client.post("/locate", content=JPEG).status_code == 429)
            stream.send(JPEG + bytes(900_000))
            assert '"code":"overloaded"' in stream.recv(30)
        wait_until(lambda: get_metric(client, "eyepoint_streams_open") == 1)
        stream.send(JPEG)
        assert "right_eye" in stream.recv(30)
