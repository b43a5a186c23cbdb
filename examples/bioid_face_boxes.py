"""Write DIRECTORY/labels.csv for BioID, with the Viola-Jones boxes that `eyepoint reproduce` needs.

Usage: python bioid_face_boxes.py DIRECTORY

OpenCV 5 has no Viola-Jones detector, so run this in a separate environment that has
opencv-python-headless<5.
"""

import csv
import sys
from pathlib import Path

import cv2

EYE_COLUMNS = "left_x", "left_y", "right_x", "right_y"  # In the order of BioID's .eye files.

directory = Path(sys.argv[1])
cascade_path = cv2.data.haarcascades + "haarcascade_frontalface_default.xml"  # type: ignore[attr-defined]
detector = cv2.CascadeClassifier(cascade_path)  # type: ignore[attr-defined]
with (directory / "labels.csv").open("x", newline="") as file:
    writer = csv.writer(file)
    writer.writerow(["image", *EYE_COLUMNS, "box_x", "box_y", "box_w", "box_h"])
    for image_path in sorted(directory.glob("*.pgm")):
        eye_coordinates = image_path.with_suffix(".eye").read_text().splitlines()[1].split()
        gray = cv2.imread(str(image_path), cv2.IMREAD_GRAYSCALE)
        boxes = detector.detectMultiScale(gray, scaleFactor=1.1, minNeighbors=5)
        largest_box = max(boxes, key=lambda box: box[2], default=())  # (x, y, width, height)
        writer.writerow([image_path.name, *eye_coordinates, *largest_box])
