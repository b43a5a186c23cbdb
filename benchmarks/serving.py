"""Times several servers on the same requests.

Usage: python -m benchmarks.serving RELEASE_PYTHON [BIOID]

As a program, it compares this checkout with the release that `RELEASE_PYTHON` has installed.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks import clips, inputs
from benchmarks.clients import HttpConnection, StreamConnection, measure_throughput
from benchmarks.processes import Server, pin_to_core, run_service
from benchmarks.timing import Timer, time_interleaved
from eyepoint.datasets.discovery import read_dataset
from eyepoint.datasets.labels import ImageRecord
from eyepoint.evaluation.tables import format_table

SATURATION_LABEL = "Saturation, 640x480 JPEG"
BIOID_IMAGE_SIZE = (384, 286)
_BIOID_STRIDE = 4
_REQUEST_COUNTS = {BIOID_IMAGE_SIZE: 400, (640, 480): 800, (1280, 720): 600, (4000, 3000): 120}
_SATURATION_RUNS_PER_IMAGE = 3


class Measurement(NamedTuple):
    label: str
    seconds: list[list[float]]
    """For each server, the time of each request. For saturation, the inverse of its mean rate."""


def measure_servers(
    launchers: Sequence[AbstractContextManager[Server]], bioid_records: list[ImageRecord]
) -> Iterator[Measurement]:
    """Start all servers on the first core, and time them from the last."""
    with ExitStack() as stack:
        with pin_to_core(0):
            servers = [stack.enter_context(launcher) for launcher in launchers]
        stack.enter_context(pin_to_core(-1))
        timers: list[Timer] = [
            partial(map, HttpConnection(server).time_request) for server in servers
        ]
        for (width, height), request_count in _REQUEST_COUNTS.items():
            images = inputs.create_jpegs(width, height)
            if (width, height) == BIOID_IMAGE_SIZE and bioid_records:
                images = [
                    inputs.encode_image(Image.open(record.path).convert("RGB"))
                    for record in bioid_records[::_BIOID_STRIDE]
                ]
            seconds = time_interleaved(timers, images * (request_count // len(images)))
            yield Measurement(f"POST /locate, {width}x{height} JPEG", seconds)
        with ExitStack() as stream_stack:
            streams = [stream_stack.enter_context(StreamConnection(server)) for server in servers]
            timers = [partial(map, stream.time_frame) for stream in streams]
            yield Measurement(
                "/stream, 640x480 JPEG", time_interleaved(timers, clips.render_webcam_jpegs())
            )
        rates = [
            [measure_throughput(server, image) for server in servers]
            for image in inputs.create_jpegs(640, 480) * _SATURATION_RUNS_PER_IMAGE
        ]
        yield Measurement(SATURATION_LABEL, [[1 / rate] for rate in np.mean(rates, axis=0)])


def compare_with_release(release_python: str, bioid_records: list[ImageRecord]) -> str:
    """Time this checkout and the last release, and return the Markdown table."""
    launchers = [run_service(), run_service(python=release_python)]
    rows = []
    for label, seconds in measure_servers(launchers, bioid_records):
        current_ms, release_ms = (1000 * np.mean(samples) for samples in seconds)
        ratio = current_ms / release_ms
        rows.append([label, f"{current_ms:.2f}", f"{release_ms:.2f}", f"{ratio:.2f}"])
    return format_table(["workload", "eyepoint ms", "last release ms", "ratio"], rows)


def read_optional_dataset(directory: str) -> list[ImageRecord]:
    return read_dataset(Path(directory)) if directory and Path(directory).is_dir() else []


def main(release_python: str, bioid_directory: str = "") -> None:
    print(compare_with_release(release_python, read_optional_dataset(bioid_directory)))


if __name__ == "__main__":
    main(*sys.argv[1:])
