"""The validated options of a request, and the default limits on its size."""

import math
from numbers import Real
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from eyepoint.errors import InvalidParameterError, TooManyPixelsError
from eyepoint.results import Method

MIB = 2**20
MAX_IMAGE_BYTES = 64 * MIB
MAX_PIXELS = 210_000_000
MAX_SEARCH_AREA = 800_000
"""The limit on width * height / min_eye_distance ** 2, which determines the cost of detection.

It admits a 50 MP image at the smallest valid `min_eye_distance`, 8 pixels.
"""
MAX_BATCH_BYTES = 256 * MIB
MAX_BATCH_IMAGES = 256
_MAX_QUOTED_NAME_LENGTH = 40

PresetName = Literal["eyes", "arcface", "ffhq"]
CropFormat = Literal["png", "jpeg"]


class ValidatedModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse_values(cls, values: dict[str, Any]) -> Self:
        """Validate `values`, and raise `InvalidParameterError` for the first invalid one."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            name = str(first_error["loc"][0])
            if first_error["type"] == "extra_forbidden":
                valid_names = ", ".join(cls.model_fields)
                message = (
                    f"Unknown parameter {name[:_MAX_QUOTED_NAME_LENGTH]!r}. Use {valid_names}."
                )
            else:
                message = f"{name}: {first_error['msg']}."
            raise InvalidParameterError(message) from None


class Options(ValidatedModel):
    method: Method | None = Field(
        None,
        description="The eye localization method: `net`, a neural network and the default, "
        "or `ipd` or `zep`, the methods of the two papers.",
    )
    max_faces: int = Field(
        100, ge=1, description="The maximum number of faces to return. The largest are kept."
    )
    min_eye_distance: float | None = Field(
        None,
        ge=8,
        description="The minimum distance between the eyes of a reported face, in pixels. "
        "The default is 2.5% of the image's longer side, clamped to between 20 and 40, "
        "and half of that if no larger face is detected.",
    )


class CropOptions(ValidatedModel):
    preset: PresetName = Field(
        "eyes",
        description="The rule that positions the face in the crop. "
        "`eyes` aligns on the eye corners, so it is independent of the gaze.",
    )
    size: int | None = Field(
        None,
        ge=8,
        le=4096,
        description="The width and height of the crop, in pixels. "
        "The default is 256 for `eyes`, 112 for `arcface` and 1024 for `ffhq`.",
    )


class AlignQuery(CropOptions, Options):
    method: Method = Field("net", description="Only `net` predicts the eye corners.")
    face: int = Field(
        0, ge=0, description="The index of the face in the response of `/locate`. 0 is the largest."
    )
    format: CropFormat = Field(
        "png", description="The file format of the crop. JPEG uses quality 95."
    )


def check_pixel_count(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise TooManyPixelsError(
            f"The image is {width}x{height}, and the limit is {max_pixels:,} pixels "
            "(EYEPOINT_MAX_PIXELS)."
        )


def validate_timestamp(time: object) -> float:
    """Return the frame timestamp `time` as a float, if it is a finite number of seconds."""
    # `float` is listed first because the check against the abstract class `Real` is slower.
    if isinstance(time, bool) or not (isinstance(time, float | Real) and math.isfinite(time)):
        raise InvalidParameterError("time: Input should be a finite number of seconds.")
    return float(time)
