"""`eyepoint evaluate` reports the hit rates of each method on one dataset."""

import importlib.util
import sys
from pathlib import Path
from typing import Annotated, cast

from typer import Argument, Option

from eyepoint.cli.options import ModelStoreOption
from eyepoint.results import Method


def evaluate_hit_rates(
    data: Annotated[Path, Argument(description="A directory of labeled faces, or a COCO file.")],
    method: Annotated[
        Method | None,
        Option("--method", description="The method to evaluate. Defaults to all in the store."),
    ] = None,
    model_store: ModelStoreOption = None,
    validation_only: Annotated[
        bool,
        Option("--validation/--no-validation", description="Use only the validation split."),
    ] = False,
    plot_path: Annotated[
        Path, Option("--plot", description="The output file for the hit rate curves.")
    ] = Path("hit-rates.png"),
    should_record: Annotated[
        bool,
        Option("--record/--no-record", description="Save the scores in the store's manifest."),
    ] = False,
) -> None:
    """Print hit rates and plot their curves. An undetected face counts as a miss."""
    from eyepoint.datasets.discovery import read_dataset, split_records
    from eyepoint.evaluation import accuracy
    from eyepoint.models.store import get_bundled_store_path
    from eyepoint.pipeline.image_pipeline import Pipeline

    records = (
        split_records(read_dataset(data))["validation"] if validation_only else read_dataset(data)
    )
    with Pipeline.load(model_store) as pipeline:
        methods = [method] if method else cast(list[Method], list(pipeline.localizers))
        scores = accuracy.evaluate_methods(pipeline, records, methods)
    print(accuracy.format_report(scores), end="")
    if should_record:
        dataset_name = data.resolve().name + (", validation" if validation_only else "")
        accuracy.record_accuracy(
            scores, dataset_name, pipeline.manifest, model_store or get_bundled_store_path()
        )
    if importlib.util.find_spec("matplotlib"):
        accuracy.plot_hit_rates(scores, plot_path)
        print(f"Saved the hit rate curves to {plot_path}.", file=sys.stderr)
    else:
        print("To plot the hit rate curves, run: pip install matplotlib", file=sys.stderr)
