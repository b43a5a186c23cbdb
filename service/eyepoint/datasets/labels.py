"""The label types that every file format is read into. Coordinates are upright image pixels."""

import hashlib
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from eyepoint.decoding import ImageFile
from eyepoint.errors import DatasetError, ProblemError
from eyepoint.imaging.geometry import EyePair
from eyepoint.imaging.pyramid import Pyramid

Split = Literal["train", "calibration", "validation"]

DEMOGRAPHIC_COLUMNS = ("age", "gender", "race")
BOX_HEIGHT_EYE_DISTANCES = 3.0
"""The typical height of a labeled face box, in frontal eye distances."""

# The foreshortening correction, 1 / cos(yaw), diverges at 90 degrees, so the yaw is clamped.
_MAX_CORRECTED_YAW_DEGREES = 65

_MAX_RELIABLE_YAW_DEGREES = 40
_MAX_RELIABLE_SPREAD_EYE_DISTANCES = 0.025
_MIN_RELIABLE_EYE_DISTANCE_PIXELS = 24

# The buckets that remain after the train and calibration splits form the validation split.
_HASH_BUCKET_COUNT = 100
_TRAIN_BUCKET_COUNT = 84
_CALIBRATION_BUCKET_COUNT = 6


class Box(NamedTuple):
    """An axis-aligned rectangle whose top-left corner is (x, y)."""

    x: float
    y: float
    width: float
    height: float

    @property
    def center(self) -> complex:
        return complex(self.x + self.width / 2, self.y + self.height / 2)

    def contains_point(self, point: complex) -> bool:
        return 0 < point.real - self.x < self.width and 0 < point.imag - self.y < self.height


@dataclass
class LabeledFace:
    """A face whose two eye positions are labeled."""

    eyes: EyePair
    is_human_labeled: bool = True
    """False if `eyes` is model-labelled."""
    numeric_cells: dict[str, float] = field(default_factory=dict)
    """The non-empty numeric cells of the face's row, by column."""
    demographics: dict[str, str] = field(default_factory=dict)
    """The non-empty cells of `DEMOGRAPHIC_COLUMNS`, by column."""
    is_rough: bool = False
    """True if `eyes` is from the `rough_*` columns, which are accurate enough only to detect."""
    may_have_sunglasses: bool = False
    """True if the dataset labels sunglasses, but this face's `sunglasses` cell is empty."""

    @property
    def has_reliable_pupils(self) -> bool:
        """Whether both pupils are visible and their labels are accurate."""
        may_be_occluded = (
            self.may_have_sunglasses
            or self.numeric_cells.get("sunglasses")
            or abs(self.yaw) > _MAX_RELIABLE_YAW_DEGREES
        )
        # `mp_spread` is the disagreement between several runs of the labeling model.
        is_consistent = (
            self.is_human_labeled
            or self.numeric_cells.get("mp_spread", 0) < _MAX_RELIABLE_SPREAD_EYE_DISTANCES
        )
        is_large_enough = abs(self.eyes.eye_vector) >= _MIN_RELIABLE_EYE_DISTANCE_PIXELS
        return is_consistent and not may_be_occluded and is_large_enough

    @property
    def frontal_eye_distance(self) -> float:
        """The eye distance, in pixels, that this head would have at zero yaw."""
        eye_distance = abs(self.eyes.eye_vector)
        if self.is_rough:
            return max(eye_distance, self.numeric_cells["box_h"] / BOX_HEIGHT_EYE_DISTANCES)
        clamped_yaw = min(abs(self.yaw), _MAX_CORRECTED_YAW_DEGREES)
        return eye_distance / math.cos(math.radians(clamped_yaw))

    @property
    def yaw(self) -> float:
        """The labeled yaw in degrees, or 0 if there is none. It is positive toward the left eye.

        A rough label's yaw is estimated instead: the magnitude from the foreshortening of the eye
        distance, and the sign from the position of the eyes in the box.
        """
        if not self.is_rough:
            return self.numeric_cells.get("yaw", 0)
        box_center_x = self.numeric_cells["box_x"] + self.numeric_cells["box_w"] / 2
        magnitude = math.degrees(math.acos(abs(self.eyes.eye_vector) / self.frontal_eye_distance))
        return math.copysign(magnitude, self.eyes.midpoint.real - box_center_x)

    def get_point(self, name: str) -> complex | None:
        """Return the point in the columns `{name}_x` and `{name}_y`, or None if either is empty."""
        x, y = self.numeric_cells.get(f"{name}_x"), self.numeric_cells.get(f"{name}_y")
        return None if x is None or y is None else complex(x, y)


@dataclass
class BoxOnlyFace:
    """A face with a box but no pupil labels. Training must not use its box as background."""

    box: Box
    numeric_cells: dict[str, float]
    """The non-empty numeric cells of the face's row, by column."""
    rough_label: LabeledFace | None
    """The approximate eye positions from the `rough_*` columns, if the row has them."""


@dataclass
class ImageRecord:
    """The path of an image file and the labels of its faces."""

    path: Path
    source: str
    """The name of the dataset directory."""
    identity: str
    """The key that determines the split.

    It is the name of the image's person, or the first name in the group of people who share images
    with that person. Without a `person` label, it is the image's file name.
    """
    faces: list[LabeledFace] = field(default_factory=list)
    box_only_faces: list[BoxOnlyFace] = field(default_factory=list)

    @property
    def is_background(self) -> bool:
        """Whether the image contains no face of either kind."""
        return not (self.faces or self.box_only_faces)

    @property
    def hash_bucket(self) -> int:
        """A hash of `identity` from 0 to 99, which is the same on every machine."""
        digest = hashlib.sha256(self.identity.encode()).digest()
        return int.from_bytes(digest[:4]) % _HASH_BUCKET_COUNT

    @property
    def split(self) -> Split:
        if self.hash_bucket < _TRAIN_BUCKET_COUNT:
            return "train"
        if self.hash_bucket < _TRAIN_BUCKET_COUNT + _CALIBRATION_BUCKET_COUNT:
            return "calibration"
        return "validation"

    def load_pyramid(self) -> Pyramid:
        """Read and decode the image file. Raise DatasetError if that fails."""
        try:
            return ImageFile(self.path.read_bytes()).decode_gray()
        except (OSError, ProblemError) as error:
            raise DatasetError(f"{self.path}: {error}") from error
