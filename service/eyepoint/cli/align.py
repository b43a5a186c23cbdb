"""`eyepoint align` saves an aligned crop of each face in image files, and a CSV index."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from eyepoint.cli.options import (
    ImagePathsArgument,
    MaxFacesOption,
    MinEyeDistanceOption,
    ModelStoreOption,
)
from eyepoint.cli.parallel import map_ordered
from eyepoint.cli.setup import find_input_files, load_pipeline
from eyepoint.options import AlignQuery, CropFormat, PresetName


def align_faces(
    paths: ImagePathsArgument,
    output_directory: Annotated[
        Path, Option("--out", description="The directory for the crops and their CSV index.")
    ],
    preset: Annotated[
        PresetName, Option("--preset", description="The rule that positions the face in the crop.")
    ] = "eyes",
    size: Annotated[
        int | None,
        Option("--size", description="The crop size in pixels. Defaults to that of the preset."),
    ] = None,
    crop_format: Annotated[
        CropFormat, Option("--format", description="The file format of the crops.")
    ] = "png",
    include_flawed: Annotated[
        bool, Option("--all", description="Also crop small faces and those with an extreme pose.")
    ] = False,
    max_faces: MaxFacesOption = 100,
    min_eye_distance: MinEyeDistanceOption = None,
    model_store: ModelStoreOption = None,
) -> None:
    """Save an aligned crop of each face. The exit status is 1 if any file fails."""
    from tqdm import tqdm

    from eyepoint.cli.cropping import CropWriter, FaceCropper

    query = AlignQuery.parse_values(
        {
            "preset": preset,
            "size": size,
            "format": crop_format,
            "max_faces": max_faces,
            "min_eye_distance": min_eye_distance,
        }
    )
    input_files = find_input_files(paths, excluded_directory=output_directory)
    with (
        load_pipeline(model_store) as pipeline,
        closing(CropWriter(output_directory, query.format)) as writer,
    ):
        cropper = FaceCropper(pipeline, query, include_flawed=include_flawed)
        image_paths = (input_file.path for input_file in input_files)
        with closing(map_ordered(cropper.crop_file, image_paths)) as outcomes:
            progress_bar = tqdm(outcomes, total=len(input_files), unit="image", disable=None)
            for outcome, input_file in zip(progress_bar, input_files, strict=True):
                for warning in writer.write_outcome(input_file, outcome):
                    tqdm.write(warning, sys.stderr)
    print(writer.format_summary(), file=sys.stderr)
    raise typer.Exit(1 if writer.failed_image_count else 0)
