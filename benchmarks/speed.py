"""Compares eyepoint's speed with that of MediaPipe and of its own last release.

Usage: python -m benchmarks.speed PEER_PYTHON RELEASE_PYTHON [BIOID [LANDMARKER_MODEL [ZJU]]]

All implementations run on one core and get the same bytes, in alternating rounds. Clients use
another core. Without BIOID, the test images replace that dataset. The Face Landmarker column and
the ZJU row are omitted unless their paths are given.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import cv2
import numpy as np
from PIL import Image

from benchmarks import clips, inputs
from benchmarks.interfaces import measure_interfaces
from benchmarks.peer_launcher import PeerLauncher
from benchmarks.processes import pin_to_core, run_service
from benchmarks.scaling import measure_scaling
from benchmarks.serving import (
    BIOID_IMAGE_SIZE,
    SATURATION_LABEL,
    compare_with_release,
    measure_servers,
    read_optional_dataset,
)
from benchmarks.timing import ROUND_SIZE, Timer, time_interleaved
from eyepoint import Locator, Tracker
from eyepoint.datasets import metrics
from eyepoint.datasets.labels import ImageRecord
from eyepoint.evaluation.blinks import read_blinks
from eyepoint.evaluation.tables import format_table
from eyepoint.results import Method

type Row = list[object]

_HEADER = ["workload", "eyepoint ms", "p99 ms", "Face Mesh ms", "speedup", "Face Landmarker ms"]
_METHODS: tuple[Method, ...] = ("net", "ipd", "zep")
_PORTRAIT_REPEAT_COUNT = 400
_NO_FACE_IMAGE_SIZES = (BIOID_IMAGE_SIZE, (640, 480), (1280, 720))
_NO_FACE_REPEAT_COUNT = 60
_ZJU_CLIP_STRIDE = 4


def _format_row(
    label: str,
    eyepoint_seconds: list[float],
    face_mesh_seconds: list[float],
    landmarker_seconds: list[float] | None = None,
) -> Row:
    def format_ms(seconds: float | np.floating[Any]) -> str:
        return f"{1000 * seconds:.2f}"

    speedup = np.mean(face_mesh_seconds) / np.mean(eyepoint_seconds)
    return [
        label,
        format_ms(np.mean(eyepoint_seconds)),
        format_ms(np.percentile(eyepoint_seconds, 99)),
        format_ms(np.mean(face_mesh_seconds)),
        f"{speedup:.2f}",
        format_ms(np.mean(landmarker_seconds)) if landmarker_seconds else "",
    ]


def _time_decoded_images(
    process_array: Callable[[Any], object], imread_flag: int, images: Sequence[bytes]
) -> Iterator[float]:
    """Decode all `images`, and then yield the seconds that `process_array` takes on each."""
    arrays = [cv2.imdecode(np.frombuffer(image, np.uint8), imread_flag) for image in images]
    for array in arrays:
        start_time = perf_counter()
        process_array(array)
        yield perf_counter() - start_time


def compare_libraries(peers: list[PeerLauncher], bioid_records: list[ImageRecord]) -> Iterator[Row]:
    with pin_to_core(0), Locator() as locator, ExitStack() as stack:
        peer_processes = [stack.enter_context(peer.run_process("image")) for peer in peers]
        peer_timers: list[Timer] = [process.time_images for process in peer_processes]
        method_timers = {
            method: partial(
                _time_decoded_images, partial(locator.locate, method=method), cv2.IMREAD_GRAYSCALE
            )
            for method in _METHODS
        }
        images = [record.path.read_bytes() for record in bioid_records]
        images = images or inputs.create_jpegs(*BIOID_IMAGE_SIZE) * _PORTRAIT_REPEAT_COUNT
        seconds = time_interleaved([*method_timers.values(), *peer_timers], images)
        if bioid_records:
            # The earlier predictions are those of the warm-up.
            predictions = peer_processes[0].predictions[-len(bioid_records) :]
            errors = [
                metrics.compute_eye_errors(prediction, record.faces[0].eyes)
                for prediction, record in zip(predictions, bioid_records, strict=True)
            ]
            print(f"Face Mesh on BioID: {metrics.summarize_errors(errors)}\n")
        peer_seconds = seconds[len(_METHODS) :]
        for method, method_seconds in zip(_METHODS, seconds, strict=False):
            label = f"Library, decoded {'BioID' if bioid_records else '384x286'} image, {method}"
            yield _format_row(label, method_seconds, *peer_seconds)

        def time_substitutes(
            substitutes: list[bytes], portraits: Sequence[bytes]
        ) -> Iterable[float]:
            return method_timers["net"](substitutes[: len(portraits)])

        # An image with no face is eyepoint's slowest case. The peers still get the portraits.
        for width, height in _NO_FACE_IMAGE_SIZES:
            no_face_images = inputs.create_jpegs(width, height, inputs.NO_FACE_NAMES) * (
                ROUND_SIZE // 2
            )
            seconds = time_interleaved(
                [partial(time_substitutes, no_face_images), *peer_timers],
                inputs.create_jpegs(width, height) * _NO_FACE_REPEAT_COUNT,
            )
            yield _format_row(f"Library, {width}x{height}, no face (MediaPipe: one face)", *seconds)


def _compare_trackers_on_clip(
    peers: list[PeerLauncher], clip_label: str, frames: Sequence[bytes]
) -> Row:
    with pin_to_core(0), Locator() as locator, ExitStack() as stack:
        peer_timers = [stack.enter_context(peer.run_process("video")).time_images for peer in peers]
        tracker = Tracker(locator)
        frame_indices = itertools.count()

        def track_frame(rgb: Any) -> object:
            return tracker.update(rgb, next(frame_indices) / clips.FRAME_RATE, channels="rgb")

        timer = partial(_time_decoded_images, track_frame, cv2.IMREAD_COLOR_RGB)
        seconds = time_interleaved([timer, *peer_timers], frames)
    return _format_row(f"Tracker, decoded {clip_label} (MediaPipe: video mode)", *seconds)


def compare_trackers(peers: list[PeerLauncher], zju_directory: str) -> Iterator[Row]:
    yield _compare_trackers_on_clip(peers, "640x480 color clip", clips.render_webcam_jpegs())
    if zju_directory and Path(zju_directory).is_dir():
        paths = list(read_blinks(Path(zju_directory)))[::_ZJU_CLIP_STRIDE]
        frames = [
            inputs.encode_image(Image.fromarray(gray), "PNG")
            for path in paths
            for gray in clips.read_frames(path)
        ]
        yield _compare_trackers_on_clip(peers, "320x240 ZJU clips", frames)


def compare_servers(peers: list[PeerLauncher], bioid_records: list[ImageRecord]) -> Iterator[Row]:
    launchers = [run_service(), *(peer.run_http_server() for peer in peers)]
    for label, seconds in measure_servers(launchers, bioid_records):
        if label == SATURATION_LABEL:
            rates = [1 / samples[0] for samples in seconds]
            eyepoint_cell, face_mesh_cell, *landmarker_cells = (f"{rate:.0f}/s" for rate in rates)
            speedup = f"{rates[0] / rates[1]:.2f}"
            yield [label, eyepoint_cell, "", face_mesh_cell, speedup, "".join(landmarker_cells)]
        else:
            yield _format_row(label, *seconds)


def main(
    peer_python: str,
    release_python: str,
    bioid_directory: str = "",
    landmarker_model_path: str = "",
    zju_directory: str = "",
) -> None:
    cv2.setNumThreads(1)  # OpenCV counted the cores before `pin_to_core` restricted them.
    bioid_records = read_optional_dataset(bioid_directory)
    peers = [PeerLauncher(peer_python)]
    if Path(landmarker_model_path).is_file():
        peers.append(PeerLauncher(peer_python, landmarker_model_path))
    rows = [
        *compare_libraries(peers, bioid_records),
        *compare_trackers(peers, zju_directory),
        *compare_servers(peers, bioid_records),
    ]
    print(format_table(_HEADER, rows), flush=True)
    print(compare_with_release(release_python, bioid_records), flush=True)
    print(format_table(["measurement", "result"], measure_scaling()), flush=True)
    print(format_table(["interface", "median ms"], measure_interfaces()))


if __name__ == "__main__":
    main(*sys.argv[1:])
