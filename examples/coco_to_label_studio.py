"""Convert the output of `eyepoint locate --format coco` to Label Studio tasks.

Usage: python coco_to_label_studio.py COCO_FILE URL_PREFIX > tasks.json

Label Studio's own COCO converter labels every keypoint with its category's name, which loses the
keypoint names.
"""

import json
import sys
from pathlib import Path
from urllib.parse import quote

from eyepoint.coco import SEEN, Document

coco_path, url_prefix = sys.argv[1:]
document = Document.model_validate_json(Path(coco_path).read_bytes())
# Label Studio's COCO export holds one set of keypoints per image, so only one face is imported.
# eyepoint lists the largest face first, and in reversed order that one overwrites the others.
largest_faces = {face.image_id: face for face in reversed(document.annotations)}
tasks = []
for image in document.images:
    assert image.width and image.height
    keypoint_values = largest_faces[image.id].keypoints if image.id in largest_faces else []
    regions = []
    for index, name in enumerate(document.categories[0].keypoints if keypoint_values else []):
        x, y, visibility = keypoint_values[3 * index : 3 * index + 3]
        if visibility != SEEN:
            continue
        percentages = {"x": 100 * x / image.width, "y": 100 * y / image.height, "width": 0.5}
        regions.append(
            {
                "type": "keypointlabels",
                "from_name": "points",
                "to_name": "image",
                "original_width": image.width,
                "original_height": image.height,
                "value": {**percentages, "keypointlabels": [name]},
            }
        )
    image_url = url_prefix + quote(image.file_name)
    tasks.append({"data": {"image": image_url}, "predictions": [{"result": regions}]})
print(json.dumps(tasks))
