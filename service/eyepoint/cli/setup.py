"""The startup steps that several subcommands share."""

import gc
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from eyepoint.errors import NoImageError
from eyepoint.inputs import image_files
from eyepoint.runtime.process import configure_malloc

if TYPE_CHECKING:
    from eyepoint.client import Client
    from eyepoint.pipeline.image_pipeline import Pipeline

_TENSOR_TRIM_THRESHOLD_MIB = 512
_TENSOR_MMAP_THRESHOLD_MIB = 32


class InputFile(NamedTuple):
    path: Path
    search_root: Path
    """The command-line argument under which `path` was found."""


def find_input_files(paths: list[Path], excluded_directory: Path | None) -> list[InputFile]:
    """List the image files under `paths`. Raise `NoImageError` if there are none."""
    input_files = [
        InputFile(path, search_root)
        for search_root in paths
        for path in image_files(search_root, excluded_directory)
    ]
    if not input_files:
        raise NoImageError("The directories in paths contain no image files.")
    return input_files


def load_pipeline(model_store: Path | None) -> Pipeline:
    """Import and create a `Pipeline`, and exempt every existing object from garbage collection.

    The modules and models live until the command exits, so scanning them would only waste time.
    """
    gc.disable()
    try:
        from eyepoint.pipeline.image_pipeline import Pipeline

        return Pipeline.load(model_store)
    finally:
        gc.freeze()
        gc.enable()


def create_client(url: str) -> Client:
    from eyepoint.client import Client

    return Client(url, api_key=os.environ.get("EYEPOINT_API_KEY"))


def configure_allocator_for_tensors() -> None:
    """Make malloc retain large freed blocks, because each step allocates the same tensors again."""
    configure_malloc(_TENSOR_TRIM_THRESHOLD_MIB, _TENSOR_MMAP_THRESHOLD_MIB)
