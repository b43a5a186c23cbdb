"""The endurance checks for misbehaving clients and failing workers, with default settings."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import httpx
import psutil

from benchmarks import inputs
from benchmarks.clients import HttpConnection
from benchmarks.processes import Server, run_service
from benchmarks.sockets import build_frame_header, build_post, open_raw_stream, open_socket
from eyepoint.server.settings import Settings

type Checks = Iterator[tuple[bool, str]]
"""Whether each check passed, and a summary of its measurements."""

_WAIT_TIMEOUT_SECONDS = 90
_POLL_SECONDS = 0.05
_MAX_HEADER_GROWTH_BYTES = 20e6
_MIN_FREED_RESPONSE_BYTES = 50e6
_MAX_RETAINED_FRAME_BYTES = 100e6
_DESCRIPTOR_LIMIT = 100
_MAX_DESCRIPTOR_RECOVERY_SECONDS = 5
_DEFAULT_SETTINGS = Settings.model_construct()


def check_faults() -> Checks:
    for check in (
        _check_oversized_headers,
        _check_probes_during_inference,
        _check_unread_responses,
        _check_partial_frames,
        _check_worker_failures,
        _check_descriptor_exhaustion,
    ):
        with tempfile.TemporaryDirectory() as directory:
            env = {"TMPDIR": directory}
            with (
                run_service(workers=2, env=env) as server,
                httpx.Client(base_url=server.url) as client,
            ):
                yield from check(server, client)


def time_condition(condition: Callable[[], object]) -> float:
    """Return the seconds until `condition` is true, or about `_WAIT_TIMEOUT_SECONDS` if never."""
    start_time = time.perf_counter()
    while not condition() and time.perf_counter() - start_time < _WAIT_TIMEOUT_SECONDS:
        time.sleep(_POLL_SECONDS)
    return time.perf_counter() - start_time


def _check_oversized_headers(server: Server, client: httpx.Client) -> Checks:
    request = build_post("/locate", b"", "a: b\r\n" * 2_500_000)
    statuses = set()
    initial_bytes = server.get_memory_bytes()
    for _ in range(20):
        with open_socket(server) as connection:
            connection.sendall(request)
            statuses.add(int(connection.recv(12).split()[1]))
    growth_bytes = server.get_memory_bytes() - initial_bytes
    summary = f"20 requests with 15 MB of headers: {statuses}, {growth_bytes / 1e6:+.0f} MB"
    yield statuses <= {400, 431} and growth_bytes < _MAX_HEADER_GROWTH_BYTES, summary


def _check_probes_during_inference(server: Server, client: httpx.Client) -> Checks:
    """A small file with hundreds of faces is fast to upload and slow to process."""
    image = inputs.encode_image(inputs.create_face_grid(24, 13).convert("L").reduce(2), quality=50)
    latencies_seconds: list[float] = []
    start_time = time.perf_counter()
    with ExitStack() as stack:
        for _ in range(24):
            connection = stack.enter_context(closing(HttpConnection(server)))
            connection.send_request(image, "/locate?method=zep&max_faces=999")
        while not latencies_seconds or "eyepoint_queue_depth 0" not in client.get("/metrics").text:
            latencies_seconds.append(client.get("/health/live").elapsed.total_seconds())
    total_seconds = time.perf_counter() - start_time
    summary = f"max {1000 * max(latencies_seconds):.0f} ms during {total_seconds:.1f} s"
    yield (
        max(latencies_seconds) < total_seconds / 4,
        f"Probe latency with 24 images of 312 faces: {summary}",
    )


def _check_unread_responses(server: Server, client: httpx.Client) -> Checks:
    request = build_post("/align?size=4096", inputs.create_jpegs(640, 480)[0])
    with ExitStack() as stack:
        connections = [stack.enter_context(open_socket(server)) for _ in range(12)]
        for connection in connections:
            connection.sendall(request)
        for connection in connections:
            connection.recv(1)
        is_queued = "eyepoint_queue_depth 0" not in httpx.get(f"{server.url}/metrics").text
        peak_bytes = server.get_memory_bytes()
        seconds = time_condition(lambda: not any(server.count_connections()))
        freed_bytes = peak_bytes - server.get_memory_bytes()
    summary = f"disconnected after {seconds:.0f} s, freeing {freed_bytes / 1e6:.0f} MB"
    has_passed = (
        is_queued
        and seconds < 2.5 * _DEFAULT_SETTINGS.body_timeout
        and freed_bytes > _MIN_FREED_RESPONSE_BYTES
    )
    yield has_passed, f"12 clients that never read a 4096 px crop: {summary}"


def _check_partial_frames(server: Server, client: httpx.Client) -> Checks:
    partial_frame = build_frame_header(16_000_000) + bytes(15_000_000)
    initial_bytes = server.get_memory_bytes()
    with ExitStack() as stack:
        for _ in range(64):
            stack.enter_context(open_raw_stream(server)).sendall(partial_frame)
        peak_bytes = server.get_memory_bytes() - initial_bytes
    time_condition(lambda: "eyepoint_streams_open 0" in client.get("/metrics").text)
    final_bytes = server.get_memory_bytes() - initial_bytes
    summary = f"{peak_bytes / 1e6:+.0f} MB, and {final_bytes / 1e6:+.0f} MB after they disconnect"
    has_passed = (
        peak_bytes < 2.2 * _DEFAULT_SETTINGS.queue_bytes and final_bytes < _MAX_RETAINED_FRAME_BYTES
    )
    yield has_passed, f"64 streams that send part of a 16 MB frame: {summary}"


def _check_worker_failures(server: Server, client: httpx.Client) -> Checks:
    def kill_replacement() -> None:
        original_workers = set(server.list_workers())
        next(iter(original_workers)).kill()
        time_condition(lambda: set(server.list_workers()) - original_workers)
        for replacement in set(server.list_workers()) - original_workers:
            replacement.kill()

    def delete_metrics_and_kill() -> None:
        for path in Path(psutil.Process(server.process.pid).environ()["TMPDIR"]).iterdir():
            shutil.rmtree(path, ignore_errors=True)
        server.list_workers()[0].kill()

    def has_recovered(start_count: int) -> bool:
        if server.count_worker_starts() < start_count:
            return False
        expected_line = f"eyepoint_queue_capacity {2 * _DEFAULT_SETTINGS.queue_requests}"
        return expected_line in httpx.get(f"{server.url}/metrics").text

    failures: dict[str, Callable[[], object]] = {
        "a replacement is killed while it loads": kill_replacement,
        "the metrics directory is deleted and a worker killed": delete_metrics_and_kill,
        "a worker hangs": lambda: server.list_workers()[0].suspend(),
    }
    # Two workers have started, and each failure adds one start.
    for start_count, (name, inject_failure) in enumerate(failures.items(), start=3):
        inject_failure()
        seconds = time_condition(partial(has_recovered, start_count))
        yield (
            seconds < 2 * _DEFAULT_SETTINGS.worker_timeout,
            f"Recovery after {name}: {seconds:.1f} s",
        )


def _check_descriptor_exhaustion(server: Server, client: httpx.Client) -> Checks:
    client.get("/health/live")  # Its keep-alive connection outlasts the exhaustion.
    for worker in server.list_workers():
        worker.rlimit(psutil.RLIMIT_NOFILE, (_DESCRIPTOR_LIMIT, _DESCRIPTOR_LIMIT))
    with ExitStack() as stack:
        for _ in range(4 * _DESCRIPTOR_LIMIT):
            stack.enter_context(open_socket(server))
        time_condition(
            lambda: all(worker.num_fds() >= _DESCRIPTOR_LIMIT for worker in server.list_workers())
        )
        status = client.get("/metrics").status_code
        is_closed = stack.enter_context(open_socket(server)).recv(1) == b""
    seconds = time_condition(lambda: client.get("/metrics").is_success)
    summary = f"/metrics returns {status}, and 200 again after {seconds:.1f} s"
    has_passed = status == 503 and is_closed and seconds < _MAX_DESCRIPTOR_RECOVERY_SECONDS
    yield has_passed, f"With no free file descriptors: {summary}"
