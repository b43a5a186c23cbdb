"""The arguments and options that several subcommands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from eyepoint.results import Method

ImagePathsArgument = Annotated[
    list[Path], Argument(description="Image files, and directories to search recursively.")
]
DatasetPathsArgument = Annotated[
    list[Path], Argument(description="Directories of labeled faces, or COCO files.")
]
ServiceUrlOption = Annotated[
    str | None,
    Option(
        "--url",
        description="The URL of a running service to use. EYEPOINT_API_KEY is sent to it, if set.",
    ),
]
MethodOption = Annotated[
    Method | None,
    Option(
        "--method", envvar="EYEPOINT_DEFAULT_METHOD", description="The eye localization method."
    ),
]
MaxFacesOption = Annotated[
    int,
    Option("--max-faces", description="The maximum number of faces per image, largest first."),
]
MinEyeDistanceOption = Annotated[
    float | None,
    Option(
        "--min-eye-distance",
        description="The minimum distance between the eyes of a reported face, in pixels.",
    ),
]
ModelStoreOption = Annotated[
    Path | None,
    Option(
        "--model-store",
        envvar="EYEPOINT_MODEL_STORE",
        description="The model store directory. Defaults to the bundled models.",
    ),
]
