"""Runs MediaPipe's Face Landmarker, and prints its faces in the JSON format of eyepoint.

Usage: PEER_PYTHON -m benchmarks.landmarker MODEL

Standard input has one path on each line. An image gets one line of output, with its list of faces.
A `.npy` file is a grayscale video of shape (frames, height, width), and gets a line for each frame.
This module runs under Python 3.12 in .venv-peer, where eyepoint is not installed.
"""

import json
import math
import sys
from typing import Any

import cv2
import mediapipe
import numpy as np

_VISION = mediapipe.tasks.vision
_MAX_FACES = 20
_FRAMES_PER_SECOND = 30
_MAX_OPEN_BLINK_SCORE = 0.4  # About the lowest threshold that classifies 98% of open eyes as open.
# The landmark index of each iris center, and the name of its eye's blink blendshape.
_EYE_OUTPUTS = {"right_eye": (468, "eyeBlinkRight"), "left_eye": (473, "eyeBlinkLeft")}
_LANDMARK_INDICES = {"nose": 1, "mouth_right": 61, "mouth_left": 291}


def create_landmarker(model_path: str, *, is_video: bool, max_faces: int) -> Any:
    """Enable the pose and blink outputs. MediaPipe smooths a video only if `max_faces` is 1."""
    return _VISION.FaceLandmarker.create_from_options(
        _VISION.FaceLandmarkerOptions(
            mediapipe.tasks.BaseOptions(model_asset_path=model_path),
            running_mode=_VISION.RunningMode.VIDEO if is_video else _VISION.RunningMode.IMAGE,
            num_faces=max_faces,
            output_face_blendshapes=True,
            output_facial_transformation_matrixes=True,
        )
    )


def _convert_face(
    landmarks: Any, blendshapes: Any, pose_matrix: Any, width: int, height: int
) -> dict[str, Any]:
    """Return the fields of `eyepoint.Face`. The box and the confidences are placeholders."""

    def get_point(index: int) -> dict[str, float]:
        return {"x": landmarks[index].x * width, "y": landmarks[index].y * height}

    scores = {blendshape.category_name: blendshape.score for blendshape in blendshapes}
    face: dict[str, Any] = {name: get_point(index) for name, index in _LANDMARK_INDICES.items()}
    for name, (index, blendshape_name) in _EYE_OUTPUTS.items():
        state = "closed" if scores[blendshape_name] > _MAX_OPEN_BLINK_SCORE else "open"
        face[name] = {**get_point(index), "confidence": 1, "state": state}
    eye_dx = face["left_eye"]["x"] - face["right_eye"]["x"]
    eye_dy = face["left_eye"]["y"] - face["right_eye"]["y"]
    return face | {
        "box": dict.fromkeys(("x", "y", "width", "height"), 0),
        "confidence": 1,
        "roll": math.degrees(math.atan2(eye_dy, eye_dx)),
        "yaw": math.degrees(math.asin(max(-1, min(1, -pose_matrix[2, 0])))),
        "pitch": -math.degrees(math.atan2(pose_matrix[2, 1], pose_matrix[2, 2])),
        "eye_distance": math.hypot(eye_dx, eye_dy),
        "landmarks": {},
    }


def _print_faces(result: Any, image: Any) -> None:
    outputs = zip(
        result.face_landmarks,
        result.face_blendshapes,
        result.facial_transformation_matrixes,
        strict=True,
    )
    faces = [
        _convert_face(landmarks, blendshapes, pose_matrix, image.width, image.height)
        for landmarks, blendshapes, pose_matrix in outputs
    ]
    print(json.dumps(faces))


def wrap_image(rgb: Any) -> Any:
    """Return a MediaPipe image for a uint8 array of shape (height, width, 3)."""
    return mediapipe.Image(mediapipe.ImageFormat.SRGB, rgb)


def main(model_path: str) -> None:
    image_landmarker = create_landmarker(model_path, is_video=False, max_faces=_MAX_FACES)
    for path in sys.stdin.read().splitlines():
        if not path.endswith(".npy"):
            image = wrap_image(cv2.imread(path, cv2.IMREAD_COLOR_RGB))
            _print_faces(image_landmarker.detect(image), image)
            continue
        with create_landmarker(model_path, is_video=True, max_faces=1) as video_landmarker:
            for index, gray in enumerate(np.load(path)):
                image = wrap_image(cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB))
                timestamp_ms = round(index * 1000 / _FRAMES_PER_SECOND)
                _print_faces(video_landmarker.detect_for_video(image, timestamp_ms), image)


if __name__ == "__main__":
    main(*sys.argv[1:])
