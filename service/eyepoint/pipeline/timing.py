"""Measures the wall time that one image spends in each stage."""

from time import perf_counter
from typing import Literal

from eyepoint.results import Timing

type Stage = Literal["queue", "decode", "faces", "eyes"]


class StageTimer:
    """A stopwatch that starts when it is created."""

    def __init__(self) -> None:
        self._last_time = perf_counter()
        self._seconds = {"queue": 0.0, "decode": 0.0, "faces": 0.0, "eyes": 0.0}

    def record_stage(self, stage: Stage) -> None:
        """Add the time since the previous call to `stage`."""
        now = perf_counter()
        self._seconds[stage] += now - self._last_time
        self._last_time = now

    def build_timing(self) -> Timing:
        seconds = self._seconds | {"total": sum(self._seconds.values())}
        return Timing(**{stage: round(value * 1e6) / 1000 for stage, value in seconds.items()})
