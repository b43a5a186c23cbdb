"""MediaPipe as a speed baseline: behind minimal FastAPI routes, or as a program that times itself.

It uses Face Mesh with the iris model, unless the variable LANDMARKER is the path of a Face
Landmarker model. This module runs under Python 3.12 in .venv-peer, where eyepoint is not installed.
"""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import cv2
import mediapipe
import numpy as np
from fastapi import FastAPI, Request, Response, WebSocket, WebSocketDisconnect

from benchmarks.landmarker import create_landmarker, wrap_image

_PUPIL_LANDMARK_INDICES = (468, 473)
_FRAME_INTERVAL_MS = 33
type _PupilLocator = Callable[[Any], list[float]]
"""Maps an RGB array to the x and y of the right and then the left pupil, or to an empty list."""


def _create_pupil_locator(*, is_video: bool) -> _PupilLocator:
    if model_path := os.environ.get("LANDMARKER"):
        landmarker = create_landmarker(model_path, is_video=is_video, max_faces=1)
        timestamps_ms = itertools.count(0, _FRAME_INTERVAL_MS)

        def detect_landmarks(rgb: Any) -> Any:
            image = wrap_image(rgb)
            if is_video:
                return landmarker.detect_for_video(image, next(timestamps_ms)).face_landmarks
            return landmarker.detect(image).face_landmarks
    else:
        face_mesh = mediapipe.solutions.face_mesh.FaceMesh(
            static_image_mode=not is_video, refine_landmarks=True
        )

        def detect_landmarks(rgb: Any) -> Any:
            return [face.landmark for face in face_mesh.process(rgb).multi_face_landmarks or []]

    def locate_pupils(rgb: Any) -> list[float]:
        height, width = rgb.shape[:2]
        coordinates = []
        for landmarks in detect_landmarks(rgb):
            for index in _PUPIL_LANDMARK_INDICES:
                coordinates += [landmarks[index].x * width, landmarks[index].y * height]
        return coordinates

    return locate_pupils


def _decode_image(data: bytes) -> Any:
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)


_locate_in_image = _create_pupil_locator(is_video=False)
app = FastAPI()


@app.post("/locate")
async def serve_request(request: Request) -> Response:
    coordinates = _locate_in_image(_decode_image(await request.body()))
    return Response(str(coordinates), media_type="application/json")


@app.websocket("/stream")
async def serve_stream(websocket: WebSocket) -> None:
    locate_in_frame = _create_pupil_locator(is_video=True)
    await websocket.accept()
    with contextlib.suppress(WebSocketDisconnect):
        while True:
            if image := (await websocket.receive()).get("bytes"):
                await websocket.send_text(str(locate_in_frame(_decode_image(image))))
            elif websocket.client_state.name != "CONNECTED":
                return


def main(mode: str = "image") -> None:
    """Time each round of images on standard input. `mode` is "image" or "video".

    A round is a line with the size of each file in bytes, followed by the files. Its output is one
    line of JSON, with a list for each image: the seconds after decoding, and the pupil coordinates.
    """
    locate_pupils = _create_pupil_locator(is_video=True) if mode == "video" else _locate_in_image
    while line := sys.stdin.buffer.readline():
        images = [_decode_image(sys.stdin.buffer.read(int(size))) for size in line.split()]
        results = []
        for image in images:
            start_time = time.perf_counter()
            coordinates = locate_pupils(image)
            results.append([time.perf_counter() - start_time, *coordinates])
        print(results, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
