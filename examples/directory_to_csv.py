"""Locate the pupils in every image of a directory through a running service, and write a CSV.

Usage: python directory_to_csv.py DIRECTORY OUTPUT.csv [URL]
"""

import sys
from pathlib import Path

from eyepoint.client import Client
from eyepoint.inputs import image_files
from eyepoint.tabular import CsvWriter

input_directory, output_path, *optional_url = sys.argv[1:]
with (
    Client(*optional_url) as client,
    Path(output_path).open("w", encoding="utf-8", newline="") as file,
):
    writer = CsvWriter(file)
    for entry in client.locate_many(image_files(Path(input_directory))):
        writer.write(entry)
