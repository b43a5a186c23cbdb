"""Prometheus metrics, summed over the workers. No label value comes from a request."""

import os
import sys
from functools import partial
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, values
from prometheus_client.multiprocess import MultiProcessCollector

from eyepoint.errors import ProblemError, SettingsError, StoppedError
from eyepoint.pipeline.image_pipeline import Pipeline
from eyepoint.results import Result
from eyepoint.server.settings import METRICS_DIRECTORY_VARIABLE, Settings

_SECONDS = (0.0005, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.125, 0.25, 0.5, 1, 2, 5, 15)
_CONFIDENCES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)
_OUTCOMES = ("face", "no_face", "rejected", "stopped", "failed")
_GAUGE_DESCRIPTIONS = {
    "requests_in_progress": "Requests being served.",
    "queue_depth": "Image requests that are uploading, waiting, running or being sent.",
    "queue_capacity": "Image requests that the queue can hold.",
    "streams_open": "Streams that may send frames.",
    "stream_capacity": "Streams that may be open.",
}
# prometheus_client's memory-mapped files for one worker, with enough bytes for every series.
_FILE_SIZES = {"counter": 2**16, "gauge_livemax": 2**16, "gauge_livesum": 2**16, "histogram": 2**17}


class Metrics:
    """The metrics of one worker. Only the event loop may update the gauges."""

    def __init__(self, settings: Settings, pipeline: Pipeline) -> None:
        directory = os.environ.get(METRICS_DIRECTORY_VARIABLE)
        self.directory, self._pipeline = Path(directory) if directory else None, pipeline
        self._gauge_values = dict.fromkeys(_GAUGE_DESCRIPTIONS, 0)
        self._gauge_values["queue_capacity"] = settings.queue_requests
        self._gauge_values["stream_capacity"] = settings.max_streams
        if self.directory:
            _allocate_files(self.directory)
        self._create_collectors()

    def adjust_gauge(self, name: str, change: int) -> None:
        """Like `Gauge.inc`, but the value survives `restore_files`."""
        self._gauge_values[name] += change
        self._gauges[name].set(self._gauge_values[name])

    def record_result(self, result: Result) -> None:
        method, faces = result.method, result.faces
        self._images.labels(method, "face" if faces else "no_face").inc()
        for stage, milliseconds in result.timing_ms:
            self._stage_duration.labels(stage, method).observe(milliseconds / 1000)
        for face in faces:
            for eye in (face.right_eye, face.left_eye):
                self._confidence.labels(method).observe(eye.confidence)

    def record_failure(self, method: str, error: Exception) -> None:
        outcome = "rejected" if isinstance(error, ProblemError) else "failed"
        self._images.labels(method, "stopped" if isinstance(error, StoppedError) else outcome).inc()

    def restore_files(self) -> None:
        """Re-create this worker's files if they were deleted. Its counters restart at zero."""
        if self.directory and _allocate_files(self.directory):
            # The current value class still maps the deleted files.
            values.ValueClass = values.MultiProcessValue()  # type: ignore[no-untyped-call]
            self._create_collectors()

    def export_text(self) -> bytes:
        if not self.directory:
            return generate_latest(self._registry)
        return generate_latest(MultiProcessCollector(None, self.directory))  # type: ignore[no-untyped-call]

    def _create_collectors(self) -> None:
        self._registry = registry = CollectorRegistry()
        gauge = partial(Gauge, namespace="eyepoint", registry=registry, multiprocess_mode="livesum")
        counter = partial(Counter, namespace="eyepoint", registry=registry)
        histogram = partial(Histogram, namespace="eyepoint", registry=registry, buckets=_SECONDS)
        self._gauges = {name: gauge(name, text) for name, text in _GAUGE_DESCRIPTIONS.items()}
        self.stream_frames = counter("stream_frames", "Images processed on streams.")
        self.dropped_log_lines = counter("log_lines_dropped", "Lines lost to a full log queue.")
        self.requests = counter("requests", "Completed requests.", ["route", "status"])
        self.request_duration = histogram("request_duration_seconds", "With upload.", ["route"])
        self._images = counter("images", "Images by outcome.", ["method", "outcome"])
        self._stage_duration = histogram("stage_duration_seconds", "By stage.", ["stage", "method"])
        self._confidence = histogram("eye_confidence", "By eye.", ["method"], buckets=_CONFIDENCES)
        models = gauge("model_info", "Models.", ["model", "version"], multiprocess_mode="livemax")

        for name, value in self._gauge_values.items():
            self._gauges[name].set(value)
        for name, entry in self._pipeline.manifest.models.items():
            models.labels(name, entry.version).set(1)
        # These series start at zero, so that `rate` sees their first increment.
        for method in self._pipeline.localizers:
            for outcome in _OUTCOMES:
                self._images.labels(method, outcome)
        for route in ("/locate", "/batch", "/align"):
            self.request_duration.labels(route)
            for status in (200, 429, 500, 504):
                self.requests.labels(route, status)
        for status in (101, 429, 500):
            self.requests.labels("/stream", status)


def _allocate_files(directory: Path) -> bool:
    """Write this worker's files, and return True if any was missing.

    The library would create sparse files, and crash when it writes to them on a full disk.
    """
    written_bytes = 0
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if sys.platform != "win32" and directory.lstat().st_uid not in (0, os.geteuid()):
            raise PermissionError(0, f"Another user has re-created {directory.name}")
        for prefix, size in _FILE_SIZES.items():
            with (directory / f"{prefix}_{os.getpid()}.db").open("ab") as file:
                written_bytes += file.write(bytes(max(size - file.tell(), 0)))
        for path in directory.iterdir():
            path.touch()  # Age-based cleaners then skip it.
    except OSError as error:
        cause = f"The metrics cannot be stored in {directory.parent}: {error.strerror}."
        raise SettingsError(f"TMPDIR: {cause}") from error
    return written_bytes > 0
