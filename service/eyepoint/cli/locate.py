"""`eyepoint locate` prints the results for image files as JSON Lines, CSV or COCO."""

import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from eyepoint.cli.options import (
    ImagePathsArgument,
    MaxFacesOption,
    MethodOption,
    MinEyeDistanceOption,
    ModelStoreOption,
    ServiceUrlOption,
)
from eyepoint.cli.parallel import map_ordered
from eyepoint.cli.setup import create_client, find_input_files, load_pipeline
from eyepoint.errors import ProblemError
from eyepoint.inputs import format_path
from eyepoint.options import Options
from eyepoint.results import BatchEntry, Problem

_OutputFormat = Literal["jsonl", "csv", "coco"]


def locate_pupils(
    paths: ImagePathsArgument,
    service_url: ServiceUrlOption = None,
    method: MethodOption = None,
    output_format: Annotated[
        _OutputFormat, Option("--format", description="The format of the standard output.")
    ] = "jsonl",
    annotation_directory: Annotated[
        Path | None, Option("--draw", description="A directory in which to save annotated images.")
    ] = None,
    max_faces: MaxFacesOption = 100,
    min_eye_distance: MinEyeDistanceOption = None,
    model_store: ModelStoreOption = None,
) -> None:
    """Locate the pupils in image files. The exit status is 1 if any file fails."""
    from tqdm import tqdm

    query = {"method": method, "max_faces": max_faces, "min_eye_distance": min_eye_distance}
    Options.parse_values(
        query
    )  # An invalid option is reported once, instead of once for each file.
    input_files = find_input_files(paths, excluded_directory=annotation_directory)
    image_paths = [input_file.path for input_file in input_files]
    if service_url:
        source_entries = _locate_remotely(image_paths, query, service_url)
    else:
        source_entries = _locate_locally(image_paths, query, model_store)
    sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
    entries = source_entries
    if annotation_directory:
        from eyepoint.cli.drawing import AnnotatedImageWriter

        image_writer = AnnotatedImageWriter(annotation_directory)
        entries = image_writer.write_images(image_paths, source_entries)
    has_failures = False
    # After Ctrl-C, closing both generators cancels the tasks that are running on their threads.
    with (
        closing(source_entries),
        closing(entries),
        _open_output(output_format, paths) as write_entry,
    ):
        for entry in tqdm(entries, total=len(image_paths), unit="image", disable=None):
            write_entry(entry)
            if entry.error:
                has_failures = True
                tqdm.write(f"{entry.name!r}: {entry.error.detail}", sys.stderr)
    raise typer.Exit(1 if has_failures else 0)


@contextmanager
def _open_output(
    output_format: _OutputFormat, paths: list[Path]
) -> Iterator[Callable[[BatchEntry], None]]:
    """Yield a function that writes one entry to standard output. COCO is buffered until exit."""
    if output_format == "jsonl":
        yield lambda entry: print(entry.model_dump_json())
    elif output_format == "csv":
        from eyepoint.tabular import CsvWriter

        yield CsvWriter(sys.stdout).write
    else:
        from eyepoint.coco import CocoWriter

        # Labeling tools identify images by their paths relative to one root directory.
        root_directory = format_path(paths[0]) if len(paths) == 1 and paths[0].is_dir() else None
        coco_writer = CocoWriter()

        def add_entry(entry: BatchEntry) -> None:
            if entry.result and entry.name:
                path = Path(entry.name)
                if root_directory:
                    path = path.relative_to(root_directory)
                coco_writer.add_result(path.as_posix(), entry.result)

        yield add_entry
        print(coco_writer.document.model_dump_json())


def _locate_remotely(
    image_paths: list[Path], query: dict[str, Any], service_url: str
) -> Generator[BatchEntry]:
    with create_client(service_url) as client:
        yield from client.locate_many(image_paths, **query)


def _locate_locally(
    image_paths: list[Path], query: dict[str, Any], model_store: Path | None
) -> Generator[BatchEntry]:
    options = Options.parse_values(query)

    def locate_file(index: int) -> BatchEntry:
        entry = BatchEntry(index=index, name=format_path(image_paths[index]))
        try:
            entry.result = pipeline.locate_image(image_paths[index], options)
        except ProblemError as error:
            entry.error = Problem.from_error(error)
        return entry

    with load_pipeline(model_store) as pipeline:
        yield from map_ordered(locate_file, range(len(image_paths)))
