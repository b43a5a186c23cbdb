"""Measures blink F1, jitter and saccade response.

Usage: python -m benchmarks.video PEER_PYTHON LANDMARKER_MODEL ZJU_DIRECTORY
"""

import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import NDArray

from benchmarks import clips, inputs
from benchmarks.clips import FRAME_RATE
from eyepoint import Face, Locator, Tracker
from eyepoint.datasets.metrics import get_eye_pair
from eyepoint.evaluation.blinks import BlinkCounts, BlinkInterval, match_blinks, read_blinks
from eyepoint.evaluation.tables import format_table
from eyepoint.imaging.pyramid import GrayImage

_WARMUP_FRAMES = FRAME_RATE  # The first frames of a clip are not scored.
_STILL_CLIP_FRAMES = 4 * FRAME_RATE
_FINAL_POSITION_FRAMES = 5  # The position after a saccade is the mean of this many last frames.
_BLINK_MARGIN_SECONDS = 0.2
_SACCADE_SIZES_EYE_DISTANCES = (0.02, 0.04, 0.08)  # About 6, 12 and 25 degrees.
_FRAME_DROP_PROBABILITY = 0.3

type Clip = Sequence[GrayImage]
type ClipProcessor = Callable[[Clip], list[list[Face]]]
"""A system under test, which returns the faces in each frame of a clip."""


def score_blinks(
    locator: Locator, directory: Path, should_keep: Callable[[int], bool]
) -> BlinkCounts:
    """Score the tracker's blinks, given only the frames whose index passes `should_keep`."""
    counts = []
    for path, labeled_blinks in read_blinks(directory).items():
        tracker, frames = Tracker(locator), clips.read_frames(path)
        detected_blinks = [
            BlinkInterval(blink.start, blink.end)
            for index, frame in enumerate(frames)
            if should_keep(index)
            for blink in tracker.update(frame, index / FRAME_RATE).blinks or ()
        ]
        counts.append(match_blinks(detected_blinks, labeled_blinks, len(frames) / FRAME_RATE))
    return BlinkCounts.sum_counts(counts)


def track_clip(locator: Locator, clip: Clip) -> list[list[Face]]:
    tracker = Tracker(locator)
    return [tracker.update(frame, index / FRAME_RATE).faces for index, frame in enumerate(clip)]


def locate_each_frame(locator: Locator, clip: Clip) -> list[list[Face]]:
    return [locator.locate(frame).faces for frame in clip]


def extract_pupils(faces_by_frame: list[list[Face]]) -> NDArray[np.complex128]:
    """Return (frames, 2): the largest face's pupils in median eye distances, or NaN if none."""
    pupils = np.array(
        [get_eye_pair(faces[0]) if faces else (np.nan, np.nan) for faces in faces_by_frame]
    )
    return np.asarray(pupils / np.nanmedian(abs(pupils[:, 1] - pupils[:, 0])))


def load_portraits() -> list[GrayImage]:
    return [
        np.asarray(inputs.load_test_image(name, 640, 480, 0).convert("L"))
        for name in inputs.PORTRAIT_NAMES
    ]


@functools.cache
def _render_still_clips() -> list[Clip]:
    return [
        clips.add_sensor_noise([portrait] * _STILL_CLIP_FRAMES) for portrait in load_portraits()
    ]


def measure_photo_jitter(process_clip: ClipProcessor) -> float:
    """Return the RMS step between frames of noisy still portraits, in 0.001 eye distances."""
    steps = [
        np.diff(extract_pupils(process_clip(clip))[_WARMUP_FRAMES:], axis=0)
        for clip in _render_still_clips()
    ]
    return 1000 * float(np.sqrt(np.mean(abs(np.array(steps)) ** 2)))


def measure_people_jitter(process_clip: ClipProcessor, directory: Path) -> float:
    """Return the median second difference outside blinks, in 0.001 eye distances.

    Unlike the step, the second difference is zero for a head that moves at constant speed.
    """
    second_differences: list[np.ndarray] = []
    for path, labeled_blinks in read_blinks(directory).items():
        pupils = extract_pupils(process_clip(clips.read_frames(path)))
        for blink in labeled_blinks:
            start_index = max(round((blink.start - _BLINK_MARGIN_SECONDS) * FRAME_RATE), 0)
            end_index = round((blink.end + _BLINK_MARGIN_SECONDS) * FRAME_RATE)
            pupils[start_index:end_index] = np.nan
        second_differences.append(abs(np.diff(pupils[_WARMUP_FRAMES:], 2, axis=0)))
    return 1000 * float(np.nanmedian(np.concatenate(second_differences)))


def measure_saccade_response(
    process_clip: ClipProcessor, locator: Locator, size_eye_distances: float
) -> tuple[float, float]:
    """Return the output's shift in a saccade's first two frames, in percent of its final shift."""
    responses = []
    for portrait in load_portraits():
        eyes = get_eye_pair(locator.locate(portrait).faces[0])
        for direction in (1, -1):
            shifted = clips.shift_irises(portrait, eyes, size_eye_distances * direction)
            clip = clips.add_sensor_noise([portrait] * _WARMUP_FRAMES + [shifted] * FRAME_RATE)
            x = extract_pupils(process_clip(clip)).real.mean(axis=1)
            initial_x, final_x = x[_WARMUP_FRAMES - 1], x[-_FINAL_POSITION_FRAMES:].mean()
            first_shifts = x[_WARMUP_FRAMES : _WARMUP_FRAMES + 2] - initial_x
            responses.append(first_shifts / (final_x - initial_x))
    first_percent, second_percent = 100 * np.mean(responses, axis=0)
    return first_percent, second_percent


def _run_landmarker(peer_python: str, model_path: str, clip: Clip) -> list[list[Face]]:
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, clip)
        command = [peer_python, "-m", "benchmarks.landmarker", model_path]
        process = subprocess.run(
            command, input=file.name, capture_output=True, text=True, check=True
        )
    return [
        [Face.model_validate(face) for face in json.loads(line)]
        for line in process.stdout.splitlines()
    ]


def _format_blink_table(locator: Locator, zju_directory: Path) -> str:
    rng = Random(0)
    frame_selectors: dict[str, Callable[[int], bool]] = {
        "30 a second": lambda index: True,
        "15 a second": lambda index: index % 2 == 0,
        "10 a second": lambda index: index % 3 == 0,
        "30% dropped at random": lambda index: rng.random() > _FRAME_DROP_PROBABILITY,
    }
    rows = []
    for name, should_keep in frame_selectors.items():
        counts = score_blinks(locator, zju_directory, should_keep)
        rows.append([name, *counts, f"{counts.f1:.1f}"])
    return format_table(["frames", "matched", "false", "missed", "F1"], rows)


def _iter_stability_cells(
    process_clip: ClipProcessor, locator: Locator, zju_directory: Path
) -> Iterator[str]:
    yield f"{measure_photo_jitter(process_clip):.2f}"
    yield f"{measure_people_jitter(process_clip, zju_directory):.2f}"
    for size in _SACCADE_SIZES_EYE_DISTANCES:
        first_percent, second_percent = measure_saccade_response(process_clip, locator, size)
        yield f"{first_percent:.0f}, {second_percent:.0f}"


def main(peer_python: str, model_path: str, zju_directory: str) -> None:
    locator = Locator()
    print(_format_blink_table(locator, Path(zju_directory)), flush=True)
    systems: dict[str, ClipProcessor] = {
        "Tracker": partial(track_clip, locator),
        "locate, frame by frame": partial(locate_each_frame, locator),
        "Face Landmarker, video mode": partial(_run_landmarker, peer_python, model_path),
    }
    header = ["system", "jitter, photos", "jitter, people"]
    header += [f"saccade of {size}" for size in _SACCADE_SIZES_EYE_DISTANCES]
    rows = [
        [name, *_iter_stability_cells(process_clip, locator, Path(zju_directory))]
        for name, process_clip in systems.items()
    ]
    print(format_table(header, rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
