"""Locate the faces in an image through a running service, and save aligned crops locally.

Usage: python aligned_crops.py IMAGE OUTPUT_DIRECTORY [URL]
"""

import itertools
import sys
from pathlib import Path

from PIL import Image

from eyepoint import align
from eyepoint.client import Client

image_path, output_directory, *optional_url = sys.argv[1:]
with Client(*optional_url) as client:
    faces = client.locate(image_path, method="net").faces
Path(output_directory).mkdir(parents=True, exist_ok=True)
for index, face in enumerate(faces):
    # Existing files are skipped, because another image may have the same name.
    candidate_paths = (
        Path(output_directory, f"{Path(image_path).name}-{number}.png")
        for number in itertools.count(index)
    )
    crop_path = next(path for path in candidate_paths if not path.exists())
    Image.fromarray(align(image_path, face)).save(crop_path)
print(f"Crops saved in {output_directory}: {len(faces)}")
