"""The result types that the library, the service, the client and the command line share.

The class docstrings and field descriptions are published in the OpenAPI document.
"""

from typing import Literal, Self

from pydantic import BaseModel, Field

from eyepoint.errors import ERROR_CLASSES_BY_CODE, ProblemError

Method = Literal["net", "ipd", "zep"]
EyeState = Literal["open", "closed", "sunglasses", "hidden"]


class Point(BaseModel):
    """A position in pixels of the full-size, upright image, from its top-left corner."""

    x: float
    y: float


class Landmark(Point):
    confidence: float = Field(
        description="The probability that the position error is at most 0.05 of the eye distance."
    )


class Gaze(BaseModel):
    """The pupil's offset from the midpoint of the eye corners, in eye widths, with roll removed."""

    x: float = Field(description="Positive toward the right of the roll-aligned image.")
    y: float = Field(description="Positive toward the bottom of the roll-aligned image.")


class Eye(Landmark):
    """A pupil center.

    For a closed eye it is the midpoint of the eyelid line. For an occluded eye it is an estimate.
    """

    state: EyeState | None = Field(
        None,
        description="`hidden` means occluded by a hand, hair, head rotation or the image border.",
    )
    gaze: Gaze | None = Field(None, description="Null unless the eye is open.")
    openness: float | None = Field(
        None, description="The eyelid gap divided by the eye width. Null if the eye is occluded."
    )
    iris_radius: float | None = Field(None, description="In pixels. Null if the eye is occluded.")
    inner_corner: Point | None = None
    outer_corner: Point | None = None


class Box(BaseModel):
    """An axis-aligned box from about the eyebrows to the chin, in pixels.

    `x` and `y` are its top-left corner. It may extend outside the image.
    """

    x: float
    y: float
    width: float
    height: float


class Face(BaseModel):
    id: int | None = Field(
        None,
        description="The track ID, which is stable across video frames. Null for a still image.",
    )
    box: Box
    confidence: float = Field(description="The probability that this is a face.")
    roll: float = Field(
        description="The angle of the line from the right eye to the left, in degrees clockwise."
    )
    yaw: float | None = Field(
        None, description="In degrees. Positive when the nose points to the person's own left."
    )
    pitch: float | None = Field(None, description="In degrees. Positive when the face points up.")
    eye_distance: float = Field(description="The distance between the pupils, in pixels.")
    right_eye: Eye = Field(
        description="The person's own right eye, which is on the left of an upright image."
    )
    left_eye: Eye
    nose: Point | None = Field(None, description="The tip of the nose.")
    mouth_right: Point | None = Field(
        None, description="The mouth corner on the person's own right."
    )
    mouth_left: Point | None = None
    landmarks: dict[str, Landmark] = Field(
        description="A point for each additional IPD landmark model in the model store, by name."
    )


class BatchTiming(BaseModel):
    total: float = Field(
        description="Wall time in milliseconds since the last byte of the request body."
    )


class Timing(BaseModel):
    """The wall time of each processing stage, in milliseconds."""

    queue: float
    decode: float
    faces: float
    eyes: float
    total: float


class Result(BaseModel):
    width: int
    height: int
    exif_orientation: int = Field(description="The EXIF orientation that was applied, from 1 to 8.")
    method: Method
    model_version: str
    faces: list[Face] = Field(
        description="Sorted by size, largest first. Empty if no face is detected."
    )
    timing_ms: Timing


class Blink(BaseModel):
    id: int
    eye: Literal["both", "right", "left"] = Field(
        description="`right` or `left` means a wink, or a blink with the other eye occluded."
    )
    start: float = Field(description="The start time, in seconds.")
    end: float


class FrameResult(Result):
    """The result for one frame of a video."""

    frame: int = Field(description="The zero-based frame index.")
    time: float = Field(description="The timestamp of the frame, in seconds.")
    blinks: list[Blink] | None = Field(
        description="The blinks that ended at this frame. "
        "Null if no model in the model store predicts eye openness."
    )


class Problem(BaseModel):
    """An error in the problem details format of RFC 9457."""

    status: int
    title: str
    code: str = Field(description="A stable, machine-readable error code.")
    detail: str = Field(description="A human-readable description of the cause.")

    @classmethod
    def from_error(cls, error: ProblemError) -> Self:
        return cls(status=error.status, title=error.title, code=error.code, detail=str(error))

    def to_error(self) -> ProblemError:
        return ERROR_CLASSES_BY_CODE.get(self.code, ProblemError)(self.detail)


class BatchEntry(BaseModel):
    """The outcome for one image of a batch. Exactly one of `result` and `error` is set."""

    index: int
    name: str | None
    result: Result | None = None
    error: Problem | None = None


class BatchResult(BaseModel):
    results: list[BatchEntry]
    timing_ms: BatchTiming
