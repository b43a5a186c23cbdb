"""Work is cancelled when its client disconnects or its deadline passes."""

import contextlib

import httpx
import numpy as np
import pytest
from PIL import Image
from websockets.sync.client import connect

from benchmarks.inputs import encode_image
from tests.helpers.fault_injection import MARKED_QUERY, run_faulty_service
from tests.helpers.uploads import start_partial_request
from tests.support import JPEG, get_metric, wait_until

# With min_eye_distance=8, its search area is so large that it runs on the oversized-image thread.
LARGE_IMAGE = encode_image(Image.new("L", (2000, 2000)))
ENDLESS_PATH = f"/locate?min_eye_distance=8&{MARKED_QUERY}"


def start_endless_request(server, image=LARGE_IMAGE):
    return start_partial_request(server, len(image), image, ENDLESS_PATH)


@pytest.fixture(scope="module")
def endless_server():
    with run_faulty_service(threads=2) as server:
        yield server


@pytest.fixture
def client(endless_server):
    with httpx.Client(base_url=endless_server.url, timeout=60) as client:
        yield client
        wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 0)


def count_cancellations(client):
    """Return the numbers of cancelled images and of abandoned requests."""
    return np.array(
        [
            get_metric(client, "eyepoint_images_total", outcome="stopped"),
            get_metric(client, "eyepoint_requests_total", status="499"),
        ]
    )


def test_abandoned_work_is_cancelled_and_counts_until_it_has_ended(endless_server, client):
    initial_counts = count_cancellations(client)
    connections = [start_endless_request(endless_server) for _ in range(4)]
    wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 4)
    assert client.post("/locate", content=JPEG).status_code == 200
    for connection in connections:
        connection.close()
    wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 0)
    assert list(count_cancellations(client) - initial_counts) == [4, 4]
    (worker,) = endless_server.list_workers()
    wait_until(lambda: worker.cpu_percent(0.2) < 10)


def test_frame_is_cancelled_when_its_client_disconnects(endless_server, client):
    initial_counts = count_cancellations(client)
    url = f"ws://127.0.0.1:{endless_server.port}/stream?{MARKED_QUERY}"
    with connect(url, proxy=None) as stream:
        stream.send(JPEG)
        wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 1)
    wait_until(lambda: get_metric(client, "eyepoint_streams_open") == 0)
    assert list(count_cancellations(client) - initial_counts) == [1, 0]
    assert "Traceback" not in endless_server.log_path.read_text()


def test_abandoned_uploads_are_freed_while_their_work_is_queued(endless_server, client):
    upload = LARGE_IMAGE + bytes(15_000_000)
    _, initial_count = count_cancellations(client)
    with contextlib.closing(start_endless_request(endless_server)):
        wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 1)
        initial_bytes = endless_server.get_memory_bytes()
        for _ in range(15):
            with contextlib.closing(start_endless_request(endless_server, upload)):
                wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 2)
            wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 1)
        assert count_cancellations(client)[1] == initial_count + 15
        assert endless_server.get_memory_bytes() - initial_bytes < 6 * len(upload)


def test_deadline_fails_a_request_and_only_the_unfinished_entries_of_a_batch():
    statement = "while file.width == 2000: detect_faces(self, pyramid, options)"
    with (
        run_faulty_service(statement, request_timeout=1) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        response = client.post(ENDLESS_PATH, content=LARGE_IMAGE)
        assert (response.status_code, response.json()["code"]) == (504, "deadline_exceeded")
        assert "EYEPOINT_REQUEST_TIMEOUT" in response.json()["detail"]
        files = [("images", JPEG), ("images", LARGE_IMAGE)]
        finished, unfinished = client.post(f"/batch?{MARKED_QUERY}", files=files).json()["results"]
        assert len(finished["result"]["faces"]) == 1
        assert unfinished["error"]["code"] == "deadline_exceeded"
