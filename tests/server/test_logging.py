"""Workers share one pipe for their logs, and its reader may be slow."""

import contextlib
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import httpx

from benchmarks.processes import find_free_port
from benchmarks.sockets import read_until_closed
from tests.support import get_metric, wait_until

CLIENT_COUNT = 6


@contextlib.contextmanager
def run_service_with_log_pipe(worker_count, stderr):
    port = str(find_free_port())
    command = [sys.executable, "-m", "eyepoint", "serve", "--port", port]
    command += ["--workers", str(worker_count)]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}") as client,
    ):

        def is_live():
            with contextlib.suppress(httpx.TransportError):
                return client.get("/health/live").is_success

        try:
            wait_until(is_live)
            yield process, client
        finally:
            process.terminate()


def test_workers_write_one_complete_line_for_each_request():
    request_ids = [f"{index:064}" for index in range(1500)]
    with (
        run_service_with_log_pipe(2, subprocess.DEVNULL) as (process, client),
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):

        def send_requests(client_index):
            with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
                for request_id in request_ids[client_index::CLIENT_COUNT]:
                    connection.request("POST", "/locate", headers={"X-Request-ID": request_id})
                    connection.getresponse().read()

        port = client.base_url.port
        list(pool.map(send_requests, range(CLIENT_COUNT)))
        process.terminate()
        # The pipe is read only now, so that both workers have been blocked on it.
        lines = process.stdout.readlines()
    assert sorted(json.loads(line)["request_id"] for line in lines) == request_ids


def test_unread_log_blocks_neither_requests_nor_shutdown():
    requests = b"GET /nowhere HTTP/1.1\r\nHost: x\r\n\r\n" * 100
    with run_service_with_log_pipe(1, subprocess.STDOUT) as (process, client):
        for _ in range(110):
            with socket.create_connection(("127.0.0.1", client.base_url.port), 60) as connection:
                connection.sendall(requests[:-2] + b"Connection: close\r\n\r\n")
                assert read_until_closed(connection).count(b"HTTP/1.1 404") == 100
        assert get_metric(client, "eyepoint_log_lines_dropped_total") > 0
        process.terminate()
        assert process.wait(60) == 0
