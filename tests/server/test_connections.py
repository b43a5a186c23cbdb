"""Limits on request headers, stalled clients and unread responses, over HTTP and WebSocket."""

import contextlib
import socket
import threading
import time
from http.client import HTTPResponse

import httpx
import pytest
import uvicorn
from fastapi import FastAPI
from websockets import ConnectionClosed
from websockets.sync.client import connect

from benchmarks.processes import find_free_port, run_service
from benchmarks.sockets import (
    WEBSOCKET_HANDSHAKE,
    build_frame_header,
    build_post,
    open_raw_stream,
    open_socket,
    read_until_closed,
)
from eyepoint.server.settings import Settings
from tests.support import JPEG, get_metric, wait_until

POST_HEAD = b"POST /locate HTTP/1.1\r\nHost: x\r\n"
LARGE_CROP_PATH = "/align?size=1400"  # About 2 MB, far more than the kernel buffers.
LARGE_FILE_REQUEST = b"GET /static-offline-docs/swagger-ui-bundle.js HTTP/1.1\r\nHost: x\r\n\r\n"
OVERSIZED_HEADS = {
    "short lines": lambda size: POST_HEAD + b"a: b\r\n" * (size // 6) + b"\r\n",
    "one long line": lambda size: POST_HEAD + b"a: " + b"b" * size + b"\r\n\r\n",
    "long URL": lambda size: b"GET /?" + b"a" * size + b" HTTP/1.1\r\nHost: x\r\n\r\n",
    "handshake": lambda size: WEBSOCKET_HANDSHAKE[:-2] + b"a: b\r\n" * (size // 6) + b"\r\n",
}


def is_open_in_worker(server, connection):
    """Return True if a worker has a file descriptor for the other end of `connection`."""
    return any(
        tuple(candidate.raddr) == connection.getsockname()
        for worker in server.list_workers()
        for candidate in worker.net_connections()
    )


@pytest.fixture(scope="module")
def short_timeout_server():
    with run_service(body_timeout=2, stream_idle_timeout=1) as server:
        yield server


@pytest.mark.parametrize("size", [70_000, 15_000_000])
@pytest.mark.parametrize("name", OVERSIZED_HEADS)
def test_oversized_headers_are_rejected(server, name, size):
    initial_bytes = server.get_memory_bytes()
    with open_socket(server) as connection:
        connection.sendall(OVERSIZED_HEADS[name](size))
        response = HTTPResponse(connection)
        response.begin()
        assert response.status in (400, 431)
        assert b"no_image" not in response.read()
    assert server.get_memory_bytes() - initial_bytes < 20e6


def test_oversized_trailers_are_rejected(server):
    body = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n" % (len(JPEG), JPEG)
    with open_socket(server) as connection:
        connection.sendall(POST_HEAD + body + b"a: b\r\n" * 500_000 + b"\r\n")
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_unbounded_pipelining_is_disconnected(server):
    requests = b"GET /health/live HTTP/1.1\r\nHost: x\r\n\r\n" * 20_000
    with open_socket(server) as connection:
        connection.sendall(requests[:-2] + b"Connection: close\r\n\r\n")
        assert read_until_closed(connection).count(b"HTTP/1.1 200") < 1000


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
def test_ignored_upgrade_preserves_the_body_and_connection_close(server, version):
    request = build_post("/locate", JPEG, "Connection: Upgrade, close\r\nUpgrade: h2c\r\n")
    with open_socket(server) as connection:
        # Some clients send further bytes after a request that closes the connection.
        connection.sendall(request.replace(b"1.1", version, 1) + b"trailing")
        assert b"right_eye" in read_until_closed(connection)


def test_large_headers_within_the_limit_are_accepted(http):
    assert http.post("/locate", content=JPEG, headers={"Cookie": "a" * 60_000}).is_success


@pytest.mark.parametrize("head", [b"nonsense\r\n\r\n", b"GET / HTTP/1.1\r\n\r\n"])
def test_malformed_http_gets_a_plain_text_400(server, head):
    with open_socket(server) as connection:
        connection.sendall(head)
        response = read_until_closed(connection)
    assert response.startswith(b"HTTP/1.1 400")
    assert b"content-type: text/plain" in response


@pytest.mark.parametrize(
    "request_bytes",
    [
        build_post(LARGE_CROP_PATH, JPEG),
        build_post(LARGE_CROP_PATH, JPEG, "Connection: close\r\n"),
        LARGE_FILE_REQUEST * 10,
    ],
    ids=["crop", "crop with close", "pipelined files"],
)
def test_client_that_never_reads_is_disconnected(short_timeout_server, request_bytes):
    server = short_timeout_server
    with (
        open_socket(server, use_small_segments=True) as connection,
        httpx.Client(base_url=server.url) as client,
    ):
        connection.sendall(request_bytes)
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not is_open_in_worker(server, connection))
        wait_until(lambda: get_metric(client, "eyepoint_requests_in_progress") == 0)
        assert get_metric(client, "eyepoint_queue_depth") == 0
    assert "Traceback" not in server.log_path.read_text()


def test_slow_reader_gets_the_whole_response(short_timeout_server):
    """The transfer lasts longer than `body_timeout`, but never stalls for that long."""
    with open_socket(short_timeout_server) as connection:
        connection.sendall(build_post("/align?size=4096", JPEG))
        byte_count = 0
        response = HTTPResponse(connection)
        response.begin()
        expected_bytes = response.length
        while block := response.read(expected_bytes // 40):
            byte_count += len(block)
            time.sleep(0.1)
    assert byte_count == expected_bytes > 8e6


def test_idle_stream_is_closed(short_timeout_server):
    url = f"ws://127.0.0.1:{short_timeout_server.port}/stream"
    with connect(url, proxy=None) as stream, pytest.raises(ConnectionClosed) as closure:
        stream.recv(30)
    assert closure.value.rcvd.code == 1001


def test_sender_that_never_reads_is_throttled_and_then_disconnected(short_timeout_server):
    messages = (build_frame_header(2000) + bytes(2000)) * 100
    memory_samples = []
    with (
        open_raw_stream(short_timeout_server, use_small_segments=True) as connection,
        pytest.raises(ConnectionError),
    ):
        while True:
            connection.sendall(messages)
            memory_samples.append(short_timeout_server.get_memory_bytes())
    assert max(memory_samples) - memory_samples[0] < 10e6


@pytest.fixture(scope="module")
def short_keep_alive_port():
    """A bare application behind the service's protocol classes, with a 0.3 s header timeout."""
    from eyepoint.server.supervisor import get_uvicorn_options

    options = get_uvicorn_options(Settings(port=find_free_port())) | {"timeout_keep_alive": 0.3}
    server = uvicorn.Server(uvicorn.Config(FastAPI(), log_config=None, **options))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    wait_until(lambda: server.started)
    yield options["port"]
    server.should_exit = True
    thread.join(60)


@pytest.mark.parametrize(
    "prefix",
    [
        b"",
        b"POST / HTTP/1.1\r\nHo",
        POST_HEAD + b"Content-Length: 9999\r\n\r\n",
        POST_HEAD + b"Connection: close\r\nContent-Length: 9999\r\n\r\n",
    ],
)
def test_trickled_headers_and_rejected_bodies_time_out(short_keep_alive_port, prefix):
    def is_disconnected():
        try:
            if prefix:
                return not connection.send(b"s")
            return connection.recv(9999, socket.MSG_DONTWAIT) == b""
        except OSError as error:
            return isinstance(error, ConnectionError)

    with socket.create_connection(("127.0.0.1", short_keep_alive_port)) as connection:
        connection.sendall(prefix)
        wait_until(is_disconnected)


@pytest.mark.parametrize("request_count", [1, 3])
def test_idle_keep_alive_connection_is_closed(short_keep_alive_port, request_count):
    address = ("127.0.0.1", short_keep_alive_port)
    with contextlib.closing(socket.create_connection(address, timeout=30)) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n" * request_count)
        assert read_until_closed(connection).count(b"HTTP/1.1 404") == request_count
