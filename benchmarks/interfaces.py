"""Times each interface: request and image formats, the client, the library and the commands."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import clips, inputs
from benchmarks.clients import HttpConnection
from benchmarks.processes import run_service
from benchmarks.timing import measure_median_ms
from eyepoint import Locator, align
from eyepoint.client import Client

type _Cases = Iterator[tuple[str, Callable[[], object]]]
"""Each row's label and the function to time, which is valid until the next case is requested."""

_IMAGE_SIZES = ((800, 600), (3264, 2448))
# The image's size, its face's eye distance, and the `min_eye_distance` to compare with the default.
_SMALL_FACE_CASES = (((4000, 3000), 120, 100), ((4000, 3000), 240, 200))
# Pillow's format name and options for each row label.
_ENCODINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "WebP": ("WEBP", {"method": 0}),
    "AVIF": ("AVIF", {"quality": 50, "speed": 8}),
    "TIFF": ("TIFF", {}),
    "HEIC": ("HEIF", {"quality": 45, "enc_params": {"preset": "ultrafast"}}),
}
_FILE_COUNT = 1000
_VIDEO_FRAME_COUNTS = {(640, 480): 600, (1920, 1080): 300, (3840, 2160): 120}
_DECODE_SCRIPT = """import sys, av
with av.open(sys.argv[1]) as file:
    file.streams.video[0].cctx.thread_type = "AUTO"
    for _ in file.decode(video=0):
        pass"""


def measure_interfaces() -> Iterator[tuple[str, str]]:
    """Yield each row's label and its median time in milliseconds."""
    cases = chain(_generate_service_cases(), _generate_array_cases(), _generate_video_cases())
    for label, function in cases:
        yield label, f"{measure_median_ms(function):.1f}"


def _generate_service_cases() -> _Cases:
    with run_service(workers=2) as server, Client(server.url) as client:
        connection = HttpConnection(server)
        for width, height in _IMAGE_SIZES:
            yield from _generate_format_cases(connection, client, width, height)
        yield from _generate_small_face_cases(connection)
        yield from _generate_command_cases(server.url)


def _generate_format_cases(
    connection: HttpConnection, client: Client, width: int, height: int
) -> _Cases:
    post = connection.time_request
    size = f"{width}x{height}"
    image = inputs.load_test_image("grace_hopper", width, height)
    jpeg = inputs.encode_image(image)
    multipart_body, multipart_type = inputs.build_multipart_body([jpeg])
    json_body = inputs.build_json_body(jpeg)
    yield f"{size} JPEG, raw body", partial(post, jpeg)
    yield f"{size} JPEG, multipart", partial(post, multipart_body, content_type=multipart_type)
    yield f"{size} JPEG, base64", partial(post, json_body, content_type="application/json")
    yield f"{size} JPEG, Client.locate", partial(client.locate, jpeg)
    for path in ("/align", "/align?preset=arcface", "/align?preset=ffhq"):
        yield f"{size} JPEG, POST {path}", partial(post, jpeg, path)
    face = client.locate(jpeg).faces[0]
    yield f"{size} array, eyepoint.align", partial(align, np.asarray(image), face)
    png = inputs.encode_image(image, "PNG", compress_level=3)
    yield f"{size} PNG", partial(post, png)
    yield f"{size} PNG, POST /align", partial(post, png, "/align")
    for label, (image_format, options) in _ENCODINGS.items():
        yield f"{size} {label}", partial(post, inputs.encode_image(image, image_format, **options))


def _generate_small_face_cases(connection: HttpConnection) -> _Cases:
    post = connection.time_request
    for (width, height), eye_distance, min_eye_distance in _SMALL_FACE_CASES:
        jpeg = inputs.encode_image(inputs.create_small_face_image(width, height, eye_distance))
        label = f"{width}x{height} JPEG, eye distance {eye_distance} px"
        query = f"min_eye_distance={min_eye_distance}"
        yield label, partial(post, jpeg)
        yield f"{label}, {query}", partial(post, jpeg, f"/locate?{query}")
    yield (
        "960x640 JPEG, 24 faces",
        partial(post, inputs.encode_image(inputs.create_face_grid(6, 4))),
    )


def _generate_command_cases(service_url: str) -> _Cases:
    with tempfile.TemporaryDirectory() as directory:
        for index, jpeg in enumerate(inputs.create_jpegs(640, 480) * (_FILE_COUNT // 2)):
            Path(directory, f"{index}.jpg").write_bytes(jpeg)
        locate = partial(_run_python, "-m", "eyepoint", "locate")
        files = f"{_FILE_COUNT:,} 640x480 JPEGs"
        yield "eyepoint locate, one 640x480 JPEG", partial(locate, f"{directory}/0.jpg")
        yield f"eyepoint locate, {files}", partial(locate, directory)
        yield f"eyepoint locate --url, {files}", partial(locate, directory, "--url", service_url)
        yield f"eyepoint align, {files}", partial(_run_with_output, "align", directory, "--out")
        yield (
            f"eyepoint locate --draw, {files}",
            partial(_run_with_output, "locate", directory, "--draw"),
        )


def _generate_array_cases() -> _Cases:
    """Time the library on the memory layouts in which programs commonly hold a video frame."""
    image = inputs.load_test_image("astronaut", 1920, 1080)
    rgb = np.asarray(image)
    bgr = rgb[..., ::-1].copy()
    layouts = {
        "RGB": rgb,
        "RGBA": np.asarray(image.convert("RGBA")),
        "channel-reversed view": bgr[..., ::-1],
        "mirrored view": rgb[:, ::-1],
    }
    with Locator() as locator:
        for label, array in layouts.items():
            yield f"1920x1080 array, {label}", partial(locator.locate, array, channels="rgb")


def _generate_video_cases() -> _Cases:
    """Time the whole `eyepoint track` command, and as a baseline a program that only decodes."""
    run_quietly = partial(_run_python, stderr=subprocess.DEVNULL)
    for (width, height), frame_count in _VIDEO_FRAME_COUNTS.items():
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "video.mp4")
            clips.write_swaying_video(path, "grace_hopper", width, height, frame_count)
            label = f"{frame_count} frames of {width}x{height} H.264"
            yield f"eyepoint track, {label}", partial(run_quietly, "-m", "eyepoint", "track", path)
            yield f"Decoding only, {label}", partial(run_quietly, "-c", _DECODE_SCRIPT, path)


def _run_python(*arguments: str | Path, stderr: int | None = None) -> None:
    command = [sys.executable, *arguments]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=stderr, check=True)


def _run_with_output(*arguments: str) -> None:
    """Run `eyepoint` with `arguments`, followed by the path of a temporary output directory."""
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "eyepoint", *arguments, output_directory]
        subprocess.run(command, capture_output=True, check=True)
