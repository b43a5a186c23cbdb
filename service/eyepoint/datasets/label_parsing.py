"""Parses label rows into image records. The CSV and COCO readers both produce these rows."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from eyepoint.datasets.labels import DEMOGRAPHIC_COLUMNS, Box, BoxOnlyFace, ImageRecord, LabeledFace
from eyepoint.errors import DatasetError
from eyepoint.imaging.geometry import EyePair

PUPIL_COLUMNS = ("right_x", "right_y", "left_x", "left_y")
BOX_COLUMNS = ("box_x", "box_y", "box_w", "box_h")
_NUMERIC_COLUMN_SUFFIXES = ("_x", "_y", "box_w", "box_h", "_iris_r", "_lid_gap", "_blink")
_NUMERIC_COLUMNS = ("mp_spread", "yaw", "pitch", "sunglasses")
# A smaller eye distance indicates that the coordinates are normalized instead of in pixels.
_MIN_EYE_DISTANCE_PIXELS = 2


class LabelRow(NamedTuple):
    """The labels of one face. A row with neither pupils nor a box only lists its image."""

    source_location: str
    """The file and the row number or annotation id, for error messages."""
    cells: dict[str, str]
    """The non-empty cells, by `labels.csv` column. `image` is relative to the dataset directory."""


def parse_records(rows: list[LabelRow], dataset_directory: Path) -> list[ImageRecord]:
    """Return one record for each image that `rows` name. An invalid row raises DatasetError."""
    records_by_image: dict[str, ImageRecord] = {}
    people_by_image: dict[str, list[str]] = {}
    has_sunglasses_labels = any("sunglasses" in row.cells for row in rows)
    for source_location, cells in rows:
        try:
            image_name = cells.get("image", "").replace("\\", "/")
            image_path = dataset_directory / image_name
            if not image_path.is_file():
                raise ValueError(f"there is no image file {image_name!r}")
            if image_name not in records_by_image:
                records_by_image[image_name] = ImageRecord(
                    image_path, source=dataset_directory.resolve().name, identity=image_name
                )
            if "person" in cells:
                people_by_image.setdefault(image_name, []).append(cells["person"])
            _add_face(records_by_image[image_name], cells, has_sunglasses_labels)
        except ValueError as error:
            raise DatasetError(f"{source_location}: {error}.") from error
    identity_by_person = _merge_identity_groups(people_by_image.values())
    for image_name, people in people_by_image.items():
        records_by_image[image_name].identity = identity_by_person[people[0]]
    return list(records_by_image.values())


def _merge_identity_groups(people_per_image: Iterable[list[str]]) -> dict[str, str]:
    """Map each person to the lexicographically first name in that person's identity group.

    An identity group is a connected component of people who appear in an image together. The whole
    group must be in one split, or one of its people would appear in two.
    """
    group_by_person: dict[str, set[str]] = {}
    for people in people_per_image:
        merged_group = set(people).union(*(group_by_person.get(person, ()) for person in people))
        group_by_person.update(dict.fromkeys(merged_group, merged_group))
    return {person: min(group) for person, group in group_by_person.items()}


def _add_face(record: ImageRecord, cells: dict[str, str], has_sunglasses_labels: bool) -> None:
    """Append the face that `cells` describe, if any, to `record`.

    `has_sunglasses_labels` is True if any row of the dataset has a `sunglasses` value. An empty
    `sunglasses` cell then means that the labeler could not decide.
    """
    numeric_cells = {
        column: _parse_number(column, cell)
        for column, cell in cells.items()
        if column.endswith(_NUMERIC_COLUMN_SUFFIXES) or column in _NUMERIC_COLUMNS
    }
    eyes_by = cells.get("eyes_by", "people").lower()
    if eyes_by not in ("people", "model", "nobody"):
        raise ValueError(f"eyes_by is {eyes_by!r}, not people, model or nobody")
    missing_columns = [column for column in PUPIL_COLUMNS if column not in numeric_cells]
    if eyes_by == "nobody" or len(missing_columns) == len(PUPIL_COLUMNS):
        if all(column in numeric_cells for column in BOX_COLUMNS):
            box = Box(*(numeric_cells[column] for column in BOX_COLUMNS))
            record.box_only_faces.append(
                BoxOnlyFace(box, numeric_cells, _parse_rough_label(numeric_cells))
            )
        return
    if missing_columns:
        raise ValueError(f"{missing_columns[0]} is empty")
    right_x, right_y, left_x, left_y = (numeric_cells[column] for column in PUPIL_COLUMNS)
    eyes = EyePair(complex(right_x, right_y), complex(left_x, left_y))
    if abs(eyes.eye_vector) < _MIN_EYE_DISTANCE_PIXELS:
        raise ValueError(
            f"the eyes are under {_MIN_EYE_DISTANCE_PIXELS} px apart; coordinates must be in pixels"
        )
    is_human_labeled = eyes_by == "people"
    demographics = {column: cells[column] for column in DEMOGRAPHIC_COLUMNS if column in cells}
    record.faces.append(
        LabeledFace(
            eyes,
            is_human_labeled,
            numeric_cells,
            demographics,
            may_have_sunglasses=has_sunglasses_labels and "sunglasses" not in numeric_cells,
        )
    )


def _parse_rough_label(numeric_cells: dict[str, float]) -> LabeledFace | None:
    """Return a label from the `rough_*` columns, or None unless they hold two distinct points."""
    label = LabeledFace(
        EyePair(0j, 0j), is_human_labeled=False, numeric_cells=numeric_cells, is_rough=True
    )
    right, left = label.get_point("rough_right"), label.get_point("rough_left")
    if right is None or left is None or right == left:
        return None
    label.eyes = EyePair(right, left)
    return label


def _parse_number(column: str, cell: str) -> float:
    """Parse a finite number. Labels have no thousands separators, so a comma is a decimal mark."""
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{column} is {cell!r}, which is not a number")
    return value
