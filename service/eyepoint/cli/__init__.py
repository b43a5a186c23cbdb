"""The `eyepoint` command, with one module for each subcommand.

Each subcommand imports its heavy dependencies inside its function, to keep startup fast.
"""

import sys
from typing import NoReturn

import typer

from eyepoint.cli import align, evaluate, locate, measure, reproduce, serve, stress, track, train
from eyepoint.errors import EyepointError
from eyepoint.runtime.process import configure_malloc, limit_native_threads

_TRAINING_PACKAGES = ("torch", "onnx", "onnxscript", "matplotlib")
_FATAL_ERROR_EXIT_STATUS = 2

app = typer.Typer(
    description="Locate the pupils in images and videos of faces.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("serve")(serve.start_service)
app.command("locate")(locate.locate_pupils)
app.command("align")(align.align_faces)
app.command("track")(track.track_faces)
app.command("train")(train.train_model)
app.command("evaluate")(evaluate.evaluate_hit_rates)
app.command("measure")(measure.measure_datasets)
app.command("stress")(stress.run_stress_tests)
app.command("reproduce")(reproduce.reproduce_paper)


def main() -> None:
    """Apply the process-wide settings, and run the command line."""
    limit_native_threads()
    configure_malloc()
    run_command()


def run_command(arguments: list[str] | None = None) -> None:
    """Run the subcommand in `arguments`, or else in `sys.argv`, and exit with its status."""
    try:
        app(arguments)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _TRAINING_PACKAGES:
            raise
        _exit_with_error(
            f"This needs {error.name}, from the train extra. "
            "In a checkout, run: pip install -c constraints.txt '.[train]'. On Linux that installs "
            "several GB of CUDA libraries; docs/training.md describes a CPU-only installation."
        )
    except (EyepointError, OSError) as error:
        _exit_with_error(str(error))


def _exit_with_error(message: str) -> NoReturn:
    print(f"eyepoint: {message}", file=sys.stderr)
    sys.exit(_FATAL_ERROR_EXIT_STATUS)
