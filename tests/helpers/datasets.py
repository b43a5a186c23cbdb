"""Builds small datasets from the shared ones."""

import csv

from tests.support import require_dataset

PUPIL_COLUMNS = ["right_x", "right_y", "left_x", "left_y"]


def write_pupil_dataset(
    source_name, directory, rows=slice(None), transform_row=dict, extra_columns=()
):
    """Write `rows` of a shared dataset to `directory`, with only the pupils and `extra_columns`."""
    source_directory = require_dataset(source_name)
    directory.mkdir(exist_ok=True)
    (directory / "images").symlink_to(source_directory / "images")
    with (source_directory / "labels.csv").open() as source_file:
        source_rows = list(csv.DictReader(source_file))
    with (directory / "labels.csv").open("w") as output_file:
        columns = ["image", "person", *PUPIL_COLUMNS, *extra_columns]
        writer = csv.DictWriter(output_file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(map(transform_row, source_rows[rows]))
    return directory
