"""`eyepoint train` trains models on labeled faces, and writes them to a model store."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from eyepoint.cli.options import DatasetPathsArgument
from eyepoint.cli.setup import configure_allocator_for_tensors
from eyepoint.errors import ModelStoreError
from eyepoint.training import DEFAULT_BATCH_SIZE

if TYPE_CHECKING:
    from eyepoint.training.pipeline import ModelComparison

_REPORT_COLUMNS = ["held out", "faces", "e<=0.025", "e<=0.05", "mean error", "false faces"]


def train_model(
    model: Annotated[
        Literal["proposals", "turned", "verifier", "net", "ipd", "zep", "all"],
        Argument(description="The model to train."),
    ],
    data: DatasetPathsArgument,
    output_directory: Annotated[
        Path,
        Option(
            "--out",
            description="The model store to write to. A new one starts with the bundled models.",
        ),
    ],
    from_scratch: Annotated[
        bool,
        Option("--from-scratch", description="Train new weights instead of the bundled ones."),
    ] = False,
    force: Annotated[
        bool, Option("--force", description="Write the model even if its validation score drops.")
    ] = False,
    step_count: Annotated[
        int | None,
        Option(
            "--steps",
            ge=20,
            description="The number of training steps. The default depends on the model and data.",
        ),
    ] = None,
    seed: Annotated[int, Option("--seed", ge=0, description="The random seed.")] = 0,
    batch_size: Annotated[
        int,
        Option("--batch", ge=32, description="For the neural networks: the patches per step."),
    ] = DEFAULT_BATCH_SIZE,
    landmark: Annotated[
        str | None,
        Option(
            "--landmark",
            description="For ipd: the NAME of a landmark in the columns NAME_x and NAME_y.",
        ),
    ] = None,
    moment_count: Annotated[
        int | None,
        Option(
            "--moments",
            ge=2,
            le=4,
            description="For zep, from scratch: the number of statistical moments. "
            "3 adds skewness, and 4 adds kurtosis.",
        ),
    ] = None,
    terms: Annotated[
        str, Option("--terms", description="The terms of use to record in the manifest.")
    ] = "Those of the training data.",
    checkpoint_directory: Annotated[
        Path | None,
        Option("--checkpoints", description="A directory to save checkpoints to and resume from."),
    ] = None,
) -> None:
    """Fine-tune a model, and write it to a model store. An interrupted run changes no store."""
    if landmark and model != "ipd":
        raise typer.BadParameter(f"--landmark applies only to ipd, not to {model}.")
    from eyepoint.training.config import TrainingConfig
    from eyepoint.training.pipeline import TrainingPipeline

    configure_allocator_for_tensors()
    config = TrainingConfig(
        model=model,
        dataset_directories=data,
        terms=terms,
        from_scratch=from_scratch,
        step_count=step_count,
        seed=seed,
        batch_size=batch_size,
        landmark=landmark,
        moment_orders=moment_count,
        checkpoint_directory=checkpoint_directory,
    )
    training = TrainingPipeline(config, output_directory)
    comparisons = training.run()
    print(_format_report(comparisons), flush=True)
    regressed_models = [
        comparison.model_name for comparison in comparisons if comparison.is_regression
    ]
    if regressed_models and not force:
        raise ModelStoreError(
            f"{' and '.join(regressed_models)} got worse on the validation split, "
            "so nothing was written. Pass --force to write the result anyway."
        )
    training.write()
    print(f"Wrote {output_directory}. Use it with EYEPOINT_MODEL_STORE={output_directory}")


def _format_report(comparisons: list[ModelComparison]) -> str:
    """Return a table of each model's validation scores before and after training."""
    from eyepoint.evaluation.tables import format_table

    rows = []
    for comparison in comparisons:
        for stage, score in (("before", comparison.before), ("after", comparison.after)):
            if score:
                cells = ["" if value is None else value for value in score]
                rows.append([f"{comparison.model_name}, {stage}", comparison.face_count, *cells])
    return format_table(_REPORT_COLUMNS, rows)
