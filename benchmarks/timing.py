"""Timing loops that several benchmarks share."""

from collections.abc import Callable, Iterable, Sequence
from statistics import median
from time import perf_counter

ROUND_SIZE = 20
_WARM_UP_IMAGE_COUNT = 3
_MIN_RUN_COUNT = 3
_MIN_TOTAL_SECONDS = 0.5

type Timer = Callable[[Sequence[bytes]], Iterable[float]]
"""Returns the seconds that each image of a round takes."""


def time_interleaved(timers: Sequence[Timer], images: Sequence[bytes]) -> list[list[float]]:
    """Return each timer's seconds for each image.

    The timers alternate in rounds of `ROUND_SIZE` images, so that host load affects them equally.
    """
    seconds: list[list[float]] = [[] for _ in timers]
    for timer in timers:
        list(timer(images[:_WARM_UP_IMAGE_COUNT]))
    for start in range(0, len(images), ROUND_SIZE):
        for timer, timer_seconds in zip(timers, seconds, strict=True):
            timer_seconds += timer(images[start : start + ROUND_SIZE])
    return seconds


def measure_median_ms(function: Callable[[], object]) -> float:
    """Call `function` for `_MIN_RUN_COUNT` runs and `_MIN_TOTAL_SECONDS`, whichever ends last."""
    seconds: list[float] = []
    while len(seconds) < _MIN_RUN_COUNT or sum(seconds) < _MIN_TOTAL_SECONDS:
        start_time = perf_counter()
        function()
        seconds.append(perf_counter() - start_time)
    return 1000 * median(seconds)
