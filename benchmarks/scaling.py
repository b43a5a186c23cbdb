"""Measures the service's start-up, and how it scales with cores, streams and input size."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from statistics import mean, median
from time import perf_counter
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import clips, inputs
from benchmarks.clients import HttpConnection, StreamConnection, measure_throughput
from benchmarks.clips import FRAME_RATE
from benchmarks.processes import pin_to_core, run_service
from benchmarks.timing import measure_median_ms
from eyepoint import Locator
from eyepoint.locator import get_pipeline
from eyepoint.results import Method
from eyepoint.runtime.thread_pool import SearchPool

type Rows = Iterator[tuple[str, str]]
"""The label and the formatted result of each table row."""

_START_COUNT = 3
_CONNECTION_COUNT = 18
_STREAM_COUNT = 16
_STREAM_SECONDS = 5
_BATCH_SIZE = 64
_BATCH_ROUND_COUNT = 15
_POOL_ROUND_COUNT = 45
_POOL_CALLS_PER_ROUND = 40
_POOLED_METHODS: tuple[Method, ...] = ("ipd", "zep")


class _SerialPool(SearchPool):
    def map_parallel(
        self, process_batch: Callable[[Any], list[Any]], items: Sequence[Any]
    ) -> list[Any]:
        return process_batch(items)


class _SerialLocator(Locator):
    """A baseline that localizes both eyes on the calling thread."""

    def __init__(self) -> None:
        super().__init__()
        get_pipeline(self).search_pool = _SerialPool(1)


def measure_scaling() -> Rows:
    yield from _measure_startup()
    yield from _measure_worker_speedup()
    yield from _measure_connection_balance()
    yield from _measure_stream_capacity()
    yield from _measure_batch_speedup()
    yield from _measure_thread_pool()
    yield from _measure_input_scaling()


def _measure_startup() -> Rows:
    for label, worker_count in (("1 worker", 1), ("2 workers", 2)):
        seconds = []
        for _ in range(_START_COUNT):
            start_time = perf_counter()
            with run_service(workers=worker_count) as server:
                seconds.append(perf_counter() - start_time)
                resident_bytes = max(worker.memory_info().rss for worker in server.list_workers())
        yield f"Start-up time, {label}", f"{median(seconds):.2f} s"
    yield "Resident memory of an idle worker", f"{resident_bytes / 1e6:.0f} MB"


def _measure_worker_speedup() -> Rows:
    with ExitStack() as stack:
        with pin_to_core(0):
            single_core_server = stack.enter_context(run_service())
        dual_core_server = stack.enter_context(run_service(workers=2))
        rates = [
            [measure_throughput(server, image) for server in (single_core_server, dual_core_server)]
            for image in inputs.create_jpegs(640, 480) * 2
        ]
    single_core_rate, dual_core_rate = np.mean(rates, axis=0)
    yield (
        "Throughput, 2 workers on 2 cores vs. 1 on 1",
        _format_rates(dual_core_rate, single_core_rate),
    )


def _measure_connection_balance() -> Rows:
    with run_service(workers=2) as server, ExitStack() as stack:
        connections = [
            stack.enter_context(closing(HttpConnection(server))) for _ in range(_CONNECTION_COUNT)
        ]
        for connection in connections:  # A response proves that a worker has accepted it.
            connection.time_request(inputs.create_jpegs(64, 48)[0])
        counts = server.count_connections()
    yield (
        f"Split of {_CONNECTION_COUNT} simultaneous connections between 2 workers",
        "{} and {}".format(*counts),
    )


def _measure_stream_capacity() -> Rows:
    """Each stream sends a frame as soon as it has a response, so that the core is never idle."""
    frames = clips.render_webcam_jpegs()[: _STREAM_SECONDS * FRAME_RATE]
    with ExitStack() as stack:
        with pin_to_core(0):
            server = stack.enter_context(run_service())
        with pin_to_core(-1), ThreadPoolExecutor(_STREAM_COUNT) as pool:
            streams = [stack.enter_context(StreamConnection(server)) for _ in range(_STREAM_COUNT)]
            start_time = perf_counter()
            list(pool.map(lambda stream: sum(map(stream.time_frame, frames)), streams))
            frame_rate = _STREAM_COUNT * len(frames) / (perf_counter() - start_time)
    yield (
        f"640x480 streams per core, at {FRAME_RATE} frames/s",
        f"{frame_rate // FRAME_RATE:.0f} ({frame_rate:.0f} frames/s)",
    )


def _measure_batch_speedup() -> Rows:
    images = inputs.create_jpegs(640, 480) * (_BATCH_SIZE // 2)
    body, content_type = inputs.build_multipart_body(images)
    with run_service(workers=2) as server:
        time_request = HttpConnection(server).time_request
        seconds = [
            (sum(map(time_request, images)), time_request(body, "/batch", content_type))
            for _ in range(_BATCH_ROUND_COUNT)
        ]
    serial_seconds, batch_seconds = np.median(seconds, axis=0)
    yield (
        f"/batch of {_BATCH_SIZE} 640x480 JPEGs vs. serial requests",
        _format_rates(_BATCH_SIZE / batch_seconds, _BATCH_SIZE / serial_seconds),
    )


def _measure_thread_pool() -> Rows:
    """Compare localizing a face's two eyes on the thread pool with localizing them serially."""
    gray = np.asarray(inputs.load_test_image("grace_hopper", 384, 286).convert("L"))

    def time_eye_stage(locator: Locator, method: Method) -> float:
        return mean(
            locator.locate(gray, method=method).timing_ms.eyes for _ in range(_POOL_CALLS_PER_ROUND)
        )

    def time_concurrent_calls(locator: Locator, method: Method, caller_count: int) -> float:
        return mean(callers.map(time_eye_stage, [locator] * caller_count, [method] * caller_count))

    with (
        Locator() as pooled_locator,
        _SerialLocator() as serial_locator,
        ThreadPoolExecutor(2) as callers,
    ):
        for method in _POOLED_METHODS:
            for label, caller_count in (("1 caller", 1), ("2 concurrent callers", 2)):
                milliseconds = [
                    [
                        time_concurrent_calls(locator, method, caller_count)
                        for locator in (pooled_locator, serial_locator)
                    ]
                    for _ in range(_POOL_ROUND_COUNT)
                ]
                pooled_ms, serial_ms = np.median(milliseconds, axis=0)
                yield (
                    f"{method} eye stage, thread pool vs. serial, {label}",
                    f"{pooled_ms:.2f} ms vs. {serial_ms:.2f} ms",
                )


def _measure_input_scaling() -> Rows:
    with Locator() as locator:

        def compare_times(small: Image.Image, large: Image.Image, **options: Any) -> str:
            small_ms, large_ms = (
                measure_median_ms(partial(locator.locate, inputs.encode_image(image), **options))
                for image in (small, large)
            )
            return f"{large_ms:.1f} ms vs. {small_ms:.1f} ms: {large_ms / small_ms:.1f} times"

        textures = inputs.create_texture(2000, 1500), inputs.create_texture(6000, 4000)
        yield (
            "Texture, 24 MP vs. 3 MP, min_eye_distance=8",
            compare_times(*textures, min_eye_distance=8),
        )
        portraits = (
            inputs.load_test_image("astronaut", 640, 480),
            inputs.load_test_image("astronaut", 2022, 1516),
        )
        yield "Portrait, 2022x1516 vs. 640x480 (10 times the pixels)", compare_times(*portraits)
        one_face = inputs.create_face_grid(1, 1).crop((0, 0, 800, 320))
        ten_faces = inputs.create_face_grid(5, 2)
        yield "10 faces vs. 1, both in 800x320", compare_times(one_face, ten_faces)
        yield (
            "100 faces in 1600x1600 vs. 10 in 800x320",
            compare_times(ten_faces, inputs.create_face_grid(10, 10)),
        )


def _format_rates(rate: float, baseline_rate: float) -> str:
    return f"{rate:.0f}/s vs. {baseline_rate:.0f}/s: {rate / baseline_rate:.2f} times"
