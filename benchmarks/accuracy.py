"""Compares the figures of `eyepoint measure` with those of MediaPipe's Face Landmarker.

Usage: python -m benchmarks.accuracy PEER_PYTHON LANDMARKER_MODEL DATASET...
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from eyepoint import Face
from eyepoint.datasets.discovery import read_dataset
from eyepoint.evaluation.measures import compute_measurements, predict_images
from eyepoint.evaluation.tables import format_table
from eyepoint.pipeline.image_pipeline import Pipeline

# The first five columns match those of `eyepoint measure`, which a test compares with the docs.
_HEADER = ["set", "measure", "n", "value", "95% interval", "Face Landmarker"]


def evaluate_dataset(peer_python: str, model_path: str, directory: Path) -> Iterator[list[object]]:
    """Yield a table row for each metric of the dataset in `directory`."""
    records = read_dataset(directory)
    with Pipeline.load() as pipeline:
        predictions = predict_images(pipeline, records, None)
    peer_lines = subprocess.check_output(
        [peer_python, "-m", "benchmarks.landmarker", model_path],
        input="\n".join(str(record.path) for record in records),
        stderr=subprocess.DEVNULL,
        text=True,
    ).splitlines()
    peer_predictions = [
        prediction._replace(faces=list(map(Face.model_validate, json.loads(line))))
        for prediction, line in zip(predictions, peer_lines, strict=True)
    ]
    # The metrics without an interval are calibration errors, and the peer has no confidences.
    peer_values = {
        metric.name: metric.value
        for metric in compute_measurements(peer_predictions)
        if metric.interval
    }
    for metric in compute_measurements(predictions):
        yield [directory.name, *metric, peer_values.get(metric.name, "")]


def main(peer_python: str, model_path: str, *directories: str) -> None:
    rows: list[list[object]] = []
    for directory in directories:
        rows += evaluate_dataset(peer_python, model_path, Path(directory))
    print(format_table(_HEADER, rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
