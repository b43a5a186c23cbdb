"""Reads `labels.csv` in the dialects that spreadsheet programs write."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from eyepoint.datasets.label_parsing import BOX_COLUMNS, PUPIL_COLUMNS, LabelRow
from eyepoint.errors import DatasetError

_DELIMITERS = (",", ";", "\t")
_PUPIL_HEADER = ("image", *PUPIL_COLUMNS)
_BOX_HEADER = ("image", *BOX_COLUMNS)


def read_csv_rows(path: Path) -> Iterator[LabelRow]:
    """Yield the non-empty rows after the header, using the first delimiter that gives a header."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DatasetError(f"{path} is not UTF-8: save it as 'CSV UTF-8'.") from error
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in cells] for cells in reader)
        if (header := _read_header(rows)) is None:
            continue
        if duplicates := [column for column in header if column and header.count(column) > 1]:
            raise DatasetError(
                f"{path}, row {reader.line_num}: two columns are named {duplicates[0]}."
            )
        for cells in filter(any, rows):
            source_location = f"{path}, row {reader.line_num}"
            if any(cells[len(header) :]):
                raise DatasetError(f"{source_location}: more cells than the header has.")
            cells_by_column = {
                column: cell for column, cell in zip(header, cells, strict=False) if cell
            }
            yield LabelRow(source_location, cells_by_column)
        return
    raise DatasetError(f"{path}: no header row names the columns {', '.join(_PUPIL_HEADER)}.")


def _read_header(rows: Iterator[list[str]]) -> list[str] | None:
    """Consume `rows` up to and including the header, and return its lowercase column names.

    Earlier rows, such as Excel's `sep=;`, are skipped. Return None if no row is a header.
    """
    for cells in rows:
        columns = [cell.lower() for cell in cells]
        if set(columns).issuperset(_PUPIL_HEADER) or set(columns).issuperset(_BOX_HEADER):
            return columns
    return None
