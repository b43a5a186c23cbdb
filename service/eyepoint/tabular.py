"""Writes results as CSV, with one row for each face and one for each image without faces."""

import csv
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from eyepoint.results import BatchEntry, FrameResult, Result

_SIDES = ("right", "left")
_BASIC_EYE_FIELDS = ("x", "y", "confidence", "openness", "iris_radius")
_EXTENDED_EYE_FIELDS = (
    "state",
    *(f"{point}_{axis}" for point in ("gaze", "inner_corner", "outer_corner") for axis in "xy"),
)
COLUMNS = (
    *("name", "faces", "face", "confidence", "roll", "eye_distance"),
    *(f"{side}_{field}" for side in _SIDES for field in _BASIC_EYE_FIELDS),
    "error",
    # New columns are appended, so that programs that read columns by index keep working.
    *("yaw", "pitch", "box_x", "box_y", "box_width", "box_height"),
    *(f"{side}_{field}" for side in _SIDES for field in _EXTENDED_EYE_FIELDS),
    *(f"{point}_{axis}" for point in ("nose", "mouth_right", "mouth_left") for axis in "xy"),
)
_FILE_ONLY_COLUMNS = ("name", "error")
FRAME_COLUMNS = (
    *("frame", "time", "id", "blink_eye", "blink_start", "blink_end"),
    *(column for column in COLUMNS if column not in _FILE_ONLY_COLUMNS),
)
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


class CsvWriter:
    """Writes the results for image files to `file`, under the header `COLUMNS`."""

    def __init__(self, file: TextIO) -> None:
        self._writer = create_csv_writer(file, COLUMNS)

    def write(self, entry: BatchEntry) -> None:
        file_cells = {"name": escape_csv_formula(entry.name or "")}
        if entry.result:
            self._writer.writerows(file_cells | row for row in _iter_face_rows(entry.result))
        elif entry.error:
            self._writer.writerow(file_cells | {"error": entry.error.code})


class FrameCsvWriter:
    """Writes the results for video frames to `file`, under the header `FRAME_COLUMNS`.

    A blink is written on the row of its face, in the frame where the blink ends.
    """

    def __init__(self, file: TextIO) -> None:
        self._writer = create_csv_writer(file, FRAME_COLUMNS)

    def write(self, result: FrameResult) -> None:
        frame_cells = {"frame": result.frame, "time": result.time}
        blink_cells_by_id: dict[int | None, dict[str, object]] = {
            blink.id: dict(_flatten_fields(blink.model_dump(), "blink_"))
            for blink in result.blinks or ()
        }
        for row in _iter_face_rows(result):
            self._writer.writerow(frame_cells | row | blink_cells_by_id.get(row.get("id"), {}))


def create_csv_writer(file: TextIO, columns: Sequence[str]) -> csv.DictWriter[str]:
    """Write the header row, and return a writer that ignores keys that are not in `columns`."""
    writer = csv.DictWriter(file, columns, extrasaction="ignore")
    writer.writeheader()
    return writer


def escape_csv_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_PREFIXES) else text


def _iter_face_rows(result: Result) -> Iterator[dict[str, Any]]:
    if not result.faces:
        yield {"faces": 0}
    for index, face in enumerate(result.faces):
        cells = _flatten_fields(face.model_dump(exclude={"landmarks"}))
        yield {"faces": len(result.faces), "face": index, **dict(cells)}


def _flatten_fields(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield (column, value) pairs. The nested field `right_eye.gaze.x` becomes `right_gaze_x`."""
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten_fields(value, f"{prefix}{name.removesuffix('_eye')}_")
        else:
            yield prefix + name, value
