"""Partial and unread WebSocket messages count against the queue, and are freed on disconnect."""

import contextlib
import select

import httpx
import pytest

from benchmarks.processes import run_service
from benchmarks.sockets import build_frame_header, open_raw_stream, read_until_closed
from tests.support import JPEG, get_metric, wait_until

PAYLOAD = bytes(15_000_000)
# In a first byte, 0x02 starts a fragmented binary message, and 0x89 is a ping.
LARGE_MESSAGES = {
    "one frame": build_frame_header(len(PAYLOAD) + 1) + PAYLOAD,
    "fragments": build_frame_header(len(PAYLOAD), first_byte=0x02) + PAYLOAD,
    "complete": build_frame_header(len(PAYLOAD)) + PAYLOAD,
}


@pytest.fixture(scope="module")
def small_queue_server():
    with run_service(queue_bytes=50_000_000) as server:
        yield server


@pytest.fixture
def client(small_queue_server):
    with httpx.Client(base_url=small_queue_server.url) as client:
        yield client
        wait_until(lambda: get_metric(client, "eyepoint_streams_open") == 0)


@pytest.mark.parametrize("name", LARGE_MESSAGES)
def test_buffer_is_freed_on_disconnect(small_queue_server, client, name):
    initial_bytes = small_queue_server.get_memory_bytes()
    for _ in range(12):
        with open_raw_stream(small_queue_server) as connection:
            connection.sendall(LARGE_MESSAGES[name])
        wait_until(lambda: get_metric(client, "eyepoint_streams_open") == 0)
    assert small_queue_server.get_memory_bytes() - initial_bytes < 4 * len(PAYLOAD)
    assert client.post("/locate", content=JPEG + bytes(45_000_000)).is_success


@pytest.mark.parametrize("name", LARGE_MESSAGES)
def test_buffers_are_limited_by_queue_bytes(small_queue_server, client, name):
    initial_bytes = small_queue_server.get_memory_bytes()
    with contextlib.ExitStack() as stack:
        for _ in range(16):
            connection = stack.enter_context(open_raw_stream(small_queue_server))
            connection.sendall(LARGE_MESSAGES[name])
        assert b"EYEPOINT_QUEUE_BYTES" in read_until_closed(connection)
        assert get_metric(client, "eyepoint_streams_open") <= 3
        assert small_queue_server.get_memory_bytes() - initial_bytes < 120e6


def test_stream_without_the_key_cannot_buffer_a_large_message(strict_server):
    with open_raw_stream(strict_server) as connection:
        connection.sendall(LARGE_MESSAGES["one frame"])
        # The rejection has already arrived, so the 5 s authentication timeout did not cause it.
        assert select.select([connection], [], [], 0)[0]
        assert b'"code":"unauthorized"' in read_until_closed(connection)


def test_unread_pongs_do_not_accumulate(small_queue_server, client):
    pings = (build_frame_header(125, first_byte=0x89) + bytes(125)) * 10_000
    with open_raw_stream(small_queue_server, use_small_segments=True) as connection:
        connection.sendall(pings + build_frame_header(len(JPEG)) + JPEG)
        wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 0)
        received = bytearray()
        while b"right_eye" not in received[-70_000:]:
            received += connection.recv(2**16)
    assert len(received) < len(pings) * 0.8
