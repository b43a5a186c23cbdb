"""Runs overload, memory and soak checks against a local service.

Usage: python -m benchmarks.endurance [SOAK_REQUEST_COUNT]

Each check prints its measurements. The exit status is 1 if any check exceeds its limit.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from threading import Barrier
from typing import NamedTuple

import cv2
import httpx
import numpy as np
import psutil

from benchmarks import clips, inputs
from benchmarks.clients import HttpConnection, StreamConnection
from benchmarks.faults import Checks, check_faults, time_condition
from benchmarks.processes import Server, run_service

_MEMORY_LIMIT_BYTES = 4 * 2**30  # The `mem_limit` of docker-compose.yml.
_MAX_GROWTH_BYTES = 10e6
_MAX_ABANDONED_UPLOADS_BYTES = 1e9
_MAX_LATENCY_MS = 1000
_MAX_CANCELLATION_SECONDS = 1
_LARGEST_IMAGE_SIZE = (17_500, 12_000)
_CONNECT_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.02
_SOAK_CLIENT_COUNT = 8
_SOAK_PHASE_COUNT = 10
_SOAK_WARM_UP_REQUEST_COUNT = 2000
_SOAK_ABANDON_SECONDS = 0.05
_STREAM_COUNT = 32
_STREAM_FRAME_COUNT = 150
_STREAM_PHASE_COUNT = 8
_WARM_UP_STREAM_COUNT = 1500
_VIDEO_SECONDS = 3600
_VIDEO_SCENE_SECONDS = 4
_VIDEO_SAMPLE_INTERVAL_SECONDS = 600
_VIDEO_WARM_UP_FRAME_COUNT = 1000


class _SoakRequest(NamedTuple):
    body: bytes
    expected_status: int = 200
    path: str = "/locate"
    content_type: str = "image/jpeg"


def _send_burst(
    server: Server, image: bytes, request_count: int, on_poll: Callable[[], object] = lambda: None
) -> Counter[int]:
    """Post `image` concurrently, and count the statuses. Call `on_poll` until all have arrived."""
    # Without the barrier, the first requests would finish while the last threads are starting.
    all_connected = Barrier(request_count)

    def post_image() -> int:
        with closing(HttpConnection(server)) as connection:
            all_connected.wait(_CONNECT_TIMEOUT_SECONDS)
            return connection.post_body(image).status

    with ThreadPoolExecutor(request_count) as pool:
        futures = [pool.submit(post_image) for _ in range(request_count)]
        while not all(future.done() for future in futures):
            on_poll()
            time.sleep(_POLL_SECONDS)
    return Counter(future.result() for future in futures)


def _abandon_request(server: Server, path: str, image: bytes, seconds: float) -> None:
    """Post `image`, and disconnect after `seconds` without reading the response."""
    with closing(HttpConnection(server)) as connection:
        connection.send_request(image, path)
        time.sleep(seconds)


def _wait_until_idle(server: Server) -> float:
    """Return the seconds until the service's queue is empty."""
    with httpx.Client(base_url=server.url) as client:
        return time_condition(lambda: "eyepoint_queue_depth 0" in client.get("/metrics").text)


def _format_latencies(latencies_ms: list[float]) -> str:
    return f"median {np.median(latencies_ms):.0f} ms, max {max(latencies_ms):.0f} ms"


def _format_megabytes(byte_counts: Iterable[int]) -> str:
    return f"{[round(byte_count / 1e6) for byte_count in byte_counts]} MB"


def check_overload() -> Checks:
    large_image = inputs.create_jpegs(4000, 3000)[0]
    latencies_ms: list[float] = []
    with run_service(workers=2) as server, httpx.Client(base_url=server.url) as client:

        def send_probes() -> None:
            for path in ("/health/ready", "/metrics"):
                response = client.get(path).raise_for_status()
                latencies_ms.append(response.elapsed.total_seconds() * 1000)

        statuses = _send_burst(server, large_image, 64, send_probes)
        yield statuses == {200: 64}, f"64 concurrent 12 MP requests: {dict(statuses)}"
        yield (
            max(latencies_ms) < _MAX_LATENCY_MS,
            f"Probe latency during those requests: {_format_latencies(latencies_ms)}",
        )
        statuses = _send_burst(server, large_image, 900)
        yield set(statuses) == {200, 429}, f"900 concurrent 12 MP requests: {dict(statuses)}"


def check_batch_fairness() -> Checks:
    small_image = inputs.create_jpegs(640, 480)[0]
    body, content_type = inputs.build_multipart_body([inputs.create_jpegs(4000, 3000)[0]] * 64)
    latencies_ms = []
    with run_service() as server, ThreadPoolExecutor(1) as pool:
        batch = pool.submit(HttpConnection(server).time_request, body, "/batch", content_type)
        connection = HttpConnection(server)
        while not batch.done():
            latencies_ms.append(connection.time_request(small_image) * 1000)
        batch_seconds = batch.result()
        yield (
            max(latencies_ms) / 1000 < batch_seconds / 2,
            f"Request latency during a {batch_seconds:.1f} s batch of 64 x 12 MP: "
            f"{_format_latencies(latencies_ms)}",
        )


def _generate_largest_files() -> Iterator[tuple[str, bytes]]:
    image = inputs.load_test_image("astronaut", *_LARGEST_IMAGE_SIZE, noise_std=0)
    yield "JPEG", inputs.encode_image(image)
    yield "progressive JPEG", inputs.encode_image(image, progressive=True, subsampling=0)
    rgba = np.asarray(inputs.load_test_image("astronaut", 700, 480).convert("RGBA"))
    rgba16 = rgba.astype(np.uint16) * 257  # This maps 255 to 65535.
    upscaled = cv2.resize(rgba16, _LARGEST_IMAGE_SIZE, interpolation=cv2.INTER_NEAREST)
    _, png = cv2.imencode(".png", upscaled, (cv2.IMWRITE_PNG_COMPRESSION, 2))
    yield "16-bit RGBA PNG", png.tobytes()


def check_memory_limit() -> Checks:
    def record_memory(server: Server, memory_samples: list[int]) -> None:
        memory_samples.append(server.get_memory_bytes())

    for label, image in _generate_largest_files():
        memory_samples = [0]
        # The long timeout keeps the check independent of the machine's speed.
        with run_service(workers=2, request_timeout=500) as server:
            on_poll = partial(record_memory, server, memory_samples)
            statuses = _send_burst(server, image, 16, on_poll)
        peak_bytes = max(memory_samples)
        yield (
            peak_bytes < _MEMORY_LIMIT_BYTES and 200 in statuses and set(statuses) <= {200, 429},
            f"16 x 210 MP {label}: {dict(statuses)}, peak {peak_bytes / 2**30:.2f} GiB",
        )


def check_abandoned_requests() -> Checks:
    small_image = inputs.create_jpegs(640, 480)[0]
    slow_image = inputs.encode_image(inputs.create_face_grid(44, 44))
    slow_path = "/locate?method=zep&min_eye_distance=8&max_faces=9999"
    with run_service() as server, ThreadPoolExecutor(4) as pool:
        connection = HttpConnection(server)
        abandon_request = partial(_abandon_request, server, slow_path)
        futures = [pool.submit(abandon_request, slow_image, seconds=2) for _ in range(4)]
        latencies_ms = []
        while not all(future.done() for future in futures):
            latencies_ms.append(connection.time_request(small_image) * 1000)
        cancellation_seconds = _wait_until_idle(server)
        yield (
            max(latencies_ms) < _MAX_LATENCY_MS,
            f"Request latency during 4 slow 50 MP requests: {_format_latencies(latencies_ms)}",
        )
        yield (
            cancellation_seconds < _MAX_CANCELLATION_SECONDS,
            f"Time to cancel those 4 after their clients disconnect: {cancellation_seconds:.2f} s",
        )

        uploads = [slow_image.ljust(35_000_000, b"\0")] * 60
        memory_samples = [server.get_memory_bytes()]
        for _ in pool.map(partial(abandon_request, seconds=0.3), uploads):
            memory_samples.append(server.get_memory_bytes())
        _wait_until_idle(server)
        summary = memory_samples[0], max(memory_samples), server.get_memory_bytes()
        yield (
            max(memory_samples) < _MAX_ABANDONED_UPLOADS_BYTES,
            "Memory before, during and after 60 abandoned 35 MB uploads: "
            + _format_megabytes(summary),
        )


def _build_soak_requests() -> list[_SoakRequest]:
    """Return a mix of methods, image sizes, body formats and invalid requests."""
    portrait = inputs.create_jpegs(384, 286)[0]
    batch_body, batch_type = inputs.build_multipart_body([portrait, b"text"])
    return [
        *(_SoakRequest(portrait, path=f"/locate?method={name}") for name in ("net", "ipd", "zep")),
        *(
            _SoakRequest(inputs.create_jpegs(300 + 9 * index, 400 - 7 * index)[index % 2])
            for index in range(9)
        ),
        _SoakRequest(inputs.create_jpegs(320, 240, inputs.NO_FACE_NAMES)[0]),
        _SoakRequest(inputs.encode_image(inputs.load_test_image("astronaut", 256, 256), "PNG")),
        _SoakRequest(inputs.build_json_body(portrait), content_type="application/json"),
        _SoakRequest(batch_body, path="/batch", content_type=batch_type),
        _SoakRequest(portrait[:3000], expected_status=422),
        _SoakRequest(b"text", expected_status=415),
        _SoakRequest(b"{", expected_status=400, content_type="application/json"),
        _SoakRequest(portrait, expected_status=422, path="/locate?max_faces=nan"),
    ]


def check_request_soak(request_count: int) -> Checks:
    requests = _build_soak_requests()
    slow_image = inputs.create_jpegs(3000, 2000, inputs.NO_FACE_NAMES)[0]
    session_count = _SOAK_PHASE_COUNT * _SOAK_CLIENT_COUNT

    def abandon_slow_request() -> None:
        _abandon_request(server, "/locate?min_eye_distance=8", slow_image, _SOAK_ABANDON_SECONDS)

    def run_session() -> int:
        """Abandon one request, send a share of the others, and count the unexpected statuses."""
        with closing(HttpConnection(server)) as connection:
            abandon_slow_request()
            return sum(
                connection.post_body(request.body, request.path, request.content_type).status
                != request.expected_status
                for request in itertools.islice(
                    itertools.cycle(requests), request_count // session_count
                )
            )

    memory_samples = []
    unexpected_count = 0
    with run_service(workers=2) as server, ThreadPoolExecutor(_SOAK_CLIENT_COUNT) as pool:
        # Each thread's allocator retains its peak size. Large images bring it to that plateau.
        list(pool.map(lambda _: abandon_slow_request(), range(_SOAK_WARM_UP_REQUEST_COUNT)))
        for _ in range(_SOAK_PHASE_COUNT):
            unexpected_count += sum(pool.map(lambda _: run_session(), range(_SOAK_CLIENT_COUNT)))
            memory_samples.append(server.get_memory_bytes())
    abandoned_count = _SOAK_WARM_UP_REQUEST_COUNT + session_count
    yield (
        unexpected_count == 0,
        f"{request_count:,} mixed and {abandoned_count:,} abandoned requests: "
        f"{unexpected_count} unexpected statuses",
    )
    yield (
        memory_samples[-1] - memory_samples[1] < _MAX_GROWTH_BYTES,
        f"Memory after each tenth of those requests: {_format_megabytes(memory_samples)}",
    )


def check_stream_soak() -> Checks:
    frames = clips.render_webcam_jpegs()

    def run_stream(frame_count: int) -> None:
        with StreamConnection(server) as stream:
            for frame in frames[:frame_count]:
                stream.time_frame(frame)

    memory_samples = []
    with run_service(workers=2) as server, ThreadPoolExecutor(_STREAM_COUNT) as pool:
        # Closed streams accumulate until a garbage collection. Short ones reach that plateau.
        list(pool.map(run_stream, [2] * _WARM_UP_STREAM_COUNT))
        for _ in range(_STREAM_PHASE_COUNT):
            list(pool.map(run_stream, [_STREAM_FRAME_COUNT] * _STREAM_COUNT))
            memory_samples.append(server.get_memory_bytes())
    yield (
        memory_samples[-1] - memory_samples[1] < _MAX_GROWTH_BYTES,
        f"Memory after each {_STREAM_COUNT} streams of {_STREAM_FRAME_COUNT} frames: "
        + _format_megabytes(memory_samples),
    )


def check_long_video() -> Checks:
    """Track a video that alternates between two people, so that each scene starts a new track."""
    sample_interval_frames = _VIDEO_SAMPLE_INTERVAL_SECONDS * clips.FRAME_RATE
    memory_samples = []
    frame_count = 0
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "video.mkv")
        clips.write_alternating_video(path, 320, 240, _VIDEO_SCENE_SECONDS, _VIDEO_SECONDS)
        command = [sys.executable, "-m", "eyepoint", "track", str(path)]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            for frame_count, _ in enumerate(process.stdout or (), start=1):
                if frame_count % sample_interval_frames == _VIDEO_WARM_UP_FRAME_COUNT:
                    memory_samples.append(psutil.Process(process.pid).memory_info().rss)
    is_complete = process.returncode == 0 and frame_count == _VIDEO_SECONDS * clips.FRAME_RATE
    yield (
        is_complete and memory_samples[-1] - memory_samples[0] < _MAX_GROWTH_BYTES,
        f"Memory of eyepoint track, every 10 minutes of {frame_count:,} frames: "
        + _format_megabytes(memory_samples),
    )


def main(soak_request_count: str = "100000") -> None:
    has_failed = False
    for has_passed, summary in itertools.chain(
        check_faults(),
        check_overload(),
        check_batch_fairness(),
        check_abandoned_requests(),
        check_memory_limit(),
        check_request_soak(int(soak_request_count)),
        check_stream_soak(),
        check_long_video(),
    ):
        print("ok    " if has_passed else "FAILED", summary, flush=True)
        has_failed |= not has_passed
    sys.exit(has_failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
