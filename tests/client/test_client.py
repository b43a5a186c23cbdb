"""Tests of `Client` and `AsyncClient`, against real services and mock servers on loopback."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pytest

from benchmarks.processes import find_free_port
from eyepoint import errors
from eyepoint.client import AsyncClient, Client
from eyepoint.server.settings import Settings
from tests.helpers.fault_injection import run_faulty_service
from tests.support import IMAGE_DIRECTORY, JPEG, assert_eyes, open_test_image, wait_until


@contextlib.contextmanager
def run_mock_server(handle_request):
    """Yield the URL of a server that calls `handle_request(handler, body)` for each POST."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            handle_request(self, self.rfile.read(int(self.headers["Content-Length"])))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock_server:
        # `shutdown` blocks for up to one poll interval, which is 0.5 s by default.
        threading.Thread(
            target=mock_server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True
        ).start()
        yield f"http://127.0.0.1:{mock_server.server_port}"
        mock_server.shutdown()


@contextlib.contextmanager
def run_stalling_proxy(server, marker):
    """Yield the URL of a proxy to `server` that never responds to a body containing `marker`."""
    shutdown_event = threading.Event()

    def forward_request(handler, body):
        if marker in body:
            shutdown_event.wait()
            return
        headers = {"Content-Type": handler.headers["Content-Type"]}
        response = httpx.post(server.url + handler.path, content=body, headers=headers)
        handler.send_response(response.status_code)
        handler.end_headers()
        handler.wfile.write(response.content)

    with run_mock_server(forward_request) as url:
        yield url
        shutdown_event.set()


def test_import_loads_no_numerical_libraries():
    code = "import sys, eyepoint.client; print({'cv2', 'onnxruntime', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_results_match_the_library(server, locator):
    with Client(server.url) as client:
        for image in (JPEG, IMAGE_DIRECTORY / "grace_hopper.jpg", np.asarray(open_test_image())):
            query = {"method": "ipd", "channels": "rgb", "min_eye_distance": 25}
            assert client.locate(image, **query).faces == locator.locate(image, **query).faces


def test_batches_are_split_to_fit_the_service_limits(strict_server):
    images = [JPEG] * 70 + [b"text", "absent.jpg", bytes(500_000), IMAGE_DIRECTORY / "cat.jpg"]
    with Client(strict_server.url, api_key="secret") as client:
        entries = list(client.locate_many(iter(images)))
    assert [entry.index for entry in entries] == list(range(74))
    assert all(len(entry.result.faces) == 1 for entry in entries[:70])
    codes = [entry.error.code for entry in entries[70:73]]
    assert codes == ["unsupported_format", "no_image", "batch_too_large"]
    assert (entries[73].name, entries[73].result.faces) == (str(IMAGE_DIRECTORY / "cat.jpg"), [])


def test_async_client_returns_results_and_raises_errors(server):
    async def send_requests():
        async with AsyncClient(server.url) as client:
            with pytest.raises(errors.DamagedImageError):
                await client.locate(JPEG[:5000])
            result = await client.locate(JPEG)
            return result, [entry async for entry in client.locate_many([JPEG, b""])]

    result, entries = asyncio.run(send_requests())
    assert_eyes(result)
    assert (entries[0].result.faces, entries[1].error.code) == (result.faces, "no_image")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_proxy_is_bypassed_only_for_local_hosts(server, monkeypatch, host):
    async def locate_async(url):
        async with AsyncClient(url) as client:
            return await client.locate(JPEG)

    proxied_urls = []
    local_url = f"http://{host}:{server.port}"
    with run_mock_server(lambda handler, _: proxied_urls.append(handler.path)) as proxy_url:
        monkeypatch.setattr(os, "environ", {"HTTP_PROXY": proxy_url})
        with Client(local_url, retries=0) as client:
            assert client.locate(JPEG).faces == asyncio.run(locate_async(local_url)).faces
        with (
            Client("http://eyes.invalid", retries=0) as remote_client,
            pytest.raises(errors.TransportError),
        ):
            remote_client.locate(JPEG)
    assert proxied_urls == ["http://eyes.invalid/locate"]


def test_api_key_is_stripped_and_absent_from_error_messages(strict_server, monkeypatch):
    monkeypatch.setenv("EYEPOINT_API_KEY", "secret\n")
    assert Settings().api_key.get_secret_value() == "secret"
    with Client(strict_server.url, api_key="secret\r\n") as client:
        assert_eyes(client.locate(JPEG))
    with pytest.raises(errors.InvalidParameterError) as error_info:
        Client(api_key="PRIVATE\nPRIVATE")
    assert "PRIVATE" not in str(error_info.value)


def test_timeout_fails_only_the_slow_image(server):
    with run_stalling_proxy(server, b"SLOW") as url, Client(url, timeout=1.5) as client:
        entries = list(client.locate_many([b"SLOW", *[JPEG] * 9]))
    assert entries[0].error.code == "deadline_exceeded"
    assert [len(entry.result.faces) for entry in entries[1:]] == [1] * 9


def test_three_consecutive_timeouts_raise_a_transport_error(server):
    with run_stalling_proxy(server, b"SLOW") as url, Client(url, timeout=0.2) as client:
        entries = client.locate_many([b"SLOW"] * 100)
        assert [next(entries).error.code for _ in range(3)] == ["deadline_exceeded"] * 3
        with pytest.raises(errors.TransportError, match="stopped responding"):
            next(entries)


def test_images_that_exceed_the_batch_deadline_are_resent():
    with (
        run_faulty_service("time.sleep(0.05)", threads=1, request_timeout=1) as server,
        Client(server.url) as client,
    ):
        entries = client.locate_many([JPEG] * 40, max_faces=9999)
        assert [len(entry.result.faces) for entry in entries] == [1] * 40
        wait_until(lambda: server.log_path.read_text().count('"/batch"') > 1)


def test_http_and_connection_failures_raise_eyepoint_errors(strict_server):
    with Client(strict_server.url) as client, pytest.raises(errors.UnauthorizedError):
        client.locate(JPEG)
    closed_port_url = f"http://127.0.0.1:{find_free_port()}"
    with Client(closed_port_url, retries=1) as client, pytest.raises(errors.TransportError):
        client.locate(JPEG)


@pytest.mark.parametrize(("retry_after", "expected_retry_count"), [("7", 2), ("3600", 0)])
def test_retries_are_bounded_and_honor_retry_after(monkeypatch, retry_after, expected_retry_count):
    def send_overloaded_response(handler, _):
        handler.send_response(429)
        handler.send_header("Retry-After", retry_after)
        handler.end_headers()
        handler.wfile.write(b'{"status": 429, "title": "", "code": "overloaded", "detail": ""}')

    sleep_durations = []
    monkeypatch.setattr("time.sleep", sleep_durations.append)
    with (
        run_mock_server(send_overloaded_response) as url,
        Client(url, retries=2) as client,
        pytest.raises(errors.OverloadedError),
    ):
        client.locate(b"image")
    assert [int(seconds) for seconds in sleep_durations] == [7] * expected_retry_count
