"""`eyepoint measure` reports detection and attribute metrics on whole datasets."""

from typing import Annotated

from typer import Option

from eyepoint.cli.options import DatasetPathsArgument, ModelStoreOption
from eyepoint.results import Method


def measure_datasets(
    data: DatasetPathsArgument,
    method: Annotated[
        Method | None, Option("--method", description="The method to measure. Defaults to net.")
    ] = None,
    model_store: ModelStoreOption = None,
) -> None:
    """Measure face detection, eye states, pose and calibration, with 95% confidence intervals."""
    from eyepoint.datasets.discovery import read_dataset
    from eyepoint.evaluation.measures import compute_measurements, predict_images
    from eyepoint.evaluation.tables import format_table
    from eyepoint.pipeline.image_pipeline import Pipeline

    with Pipeline.load(model_store) as pipeline:
        rows = [
            (dataset_path.resolve().name, *metric)
            for dataset_path in data
            for metric in compute_measurements(
                predict_images(pipeline, read_dataset(dataset_path), method)
            )
        ]
    print(format_table(["set", "measure", "n", "value", "95% interval"], rows), end="")
