"""`eyepoint evaluate`: end-to-end hit rates on labeled faces, with default options."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import cast

import numpy as np
from tqdm import tqdm

from eyepoint.datasets import metrics
from eyepoint.datasets.labels import ImageRecord
from eyepoint.errors import DatasetError, ModelStoreError
from eyepoint.evaluation.tables import format_table
from eyepoint.imaging.geometry import EyePair
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.models.manifest import Manifest
from eyepoint.models.store import ModelStore
from eyepoint.options import Options
from eyepoint.pipeline.image_pipeline import Pipeline
from eyepoint.results import Face, Method
from eyepoint.runtime.cpus import count_usable_cpus

_DETECTOR_ROW = "finder"
"""The row for the face detector's own eye estimates, from which every localizer starts."""
_DECODE_BATCH_SIZE = 16
_FIGURE_SIZE_INCHES = (12, 4)
_CURVE_POINT_COUNT = 251


@dataclass
class MethodResults:
    errors: list[tuple[float, float]] = field(default_factory=list)
    """The right and left error of each labeled face, in eye distances. Infinite if missed."""
    latencies_ms: list[float] = field(default_factory=list)
    """One for each image, excluding decoding."""


def predict_faces(pipeline: Pipeline, pyramid: Pyramid, method: Method | None = None) -> list[Face]:
    """Run the whole pipeline on a decoded image, with default options."""
    return pipeline.process_image(pyramid, Options(method=method)).faces


def evaluate_methods(
    pipeline: Pipeline, records: Sequence[ImageRecord], methods: Sequence[Method]
) -> dict[str, MethodResults]:
    """Run each method, and the face detector alone, on the images that have a labeled face."""
    records = [record for record in records if record.faces]
    if not records:
        raise DatasetError("The dataset has no labeled face to evaluate.")
    results_by_row = {row_name: MethodResults() for row_name in (*methods, _DETECTOR_ROW)}
    progress = tqdm(records, "evaluating", disable=None)
    for record, pyramid in zip(progress, _decode_images(records), strict=True):
        for row_name, results in results_by_row.items():
            start_time = perf_counter()
            predictions = _predict_eye_pairs(pipeline, pyramid, row_name)
            results.latencies_ms.append((perf_counter() - start_time) * 1000)
            results.errors += [
                metrics.compute_eye_errors(predictions, face.eyes) for face in record.faces
            ]
    return results_by_row


def _decode_images(records: Sequence[ImageRecord]) -> Iterator[Pyramid]:
    """Decode in parallel, but finish each batch first, so that no timed call overlaps decoding."""
    with ThreadPoolExecutor(count_usable_cpus()) as executor:
        for batch in batched(records, _DECODE_BATCH_SIZE, strict=False):
            yield from list(executor.map(ImageRecord.load_pyramid, batch))


def _predict_eye_pairs(pipeline: Pipeline, pyramid: Pyramid, row_name: str) -> list[EyePair]:
    if row_name == _DETECTOR_ROW:
        return [detection.eyes for detection in pipeline.detect_faces(pyramid, Options())]
    return list(map(metrics.get_eye_pair, predict_faces(pipeline, pyramid, cast(Method, row_name))))


def format_report(results_by_row: dict[str, MethodResults]) -> str:
    """Format a table with each method's hit rates for the worst, mean and best eye."""
    threshold_columns = [
        f"e<={threshold:g}" for threshold in metrics.ERROR_THRESHOLDS_EYE_DISTANCES
    ]
    rows = []
    for row_name, results in results_by_row.items():
        totals = metrics.summarize_errors(results.errors)
        latency = f"{median(results.latencies_ms):.2f}"
        for eye, rates in metrics.compute_hit_rates(results.errors).items():
            rows.append([row_name, eye, *rates, totals["found"], totals["faces"], latency])
    return format_table(["method", "eye", *threshold_columns, "found", "faces", "ms"], rows)


def record_accuracy(
    results_by_row: dict[str, MethodResults],
    dataset_name: str,
    evaluated_manifest: Manifest,
    store_directory: Path,
) -> None:
    """Write the hit rates to the store's manifest, unless its models have since changed."""
    with ModelStore.open_for_update(store_directory) as store:
        if store.manifest.version != evaluated_manifest.version:
            raise ModelStoreError(f"The models in {store_directory} changed during evaluation.")
        for row_name, results in results_by_row.items():
            entry = store.get_entry("verifier" if row_name == _DETECTOR_ROW else row_name)
            entry.accuracy[dataset_name] = metrics.summarize_errors(results.errors)


def plot_hit_rates(results_by_row: dict[str, MethodResults], path: Path) -> None:
    """Save the curves of hit rate against error threshold for the worst, mean and best eye."""
    from matplotlib.figure import Figure  # Optional: only the `train` extra installs it.

    figure = Figure(_FIGURE_SIZE_INCHES, layout="constrained")
    thresholds = np.linspace(0, max(metrics.ERROR_THRESHOLDS_EYE_DISTANCES), _CURVE_POINT_COUNT)
    axes_by_eye = dict(zip(metrics.EYE_REDUCTIONS, figure.subplots(1, 3, sharey=True), strict=True))
    for row_name, results in results_by_row.items():
        for eye, rates in metrics.compute_hit_rates(results.errors, thresholds.tolist()).items():
            axes_by_eye[eye].plot(thresholds, rates, label=row_name)
    for eye, axes in axes_by_eye.items():
        title = f"{eye.title()} eye"
        axes.set(title=title, xlabel="Error over eye distance", ylabel="Faces within it, %")
        axes.grid()
        axes.legend()
    figure.savefig(path)
