"""Draws results on images and video frames, for the `--draw` option.

Points and vectors are complex numbers x + yj, in pixels of the upright image. `eye_vector` points
from the right eye to the left eye, so multiplying an offset in eye distances by it gives the offset
in pixels, rotated by the face's roll.
"""

import cmath
import hashlib
import math
import tempfile
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from eyepoint.cli.output_paths import OutputPathAllocator
from eyepoint.cli.parallel import map_ordered
from eyepoint.decoding import ImageFile
from eyepoint.results import BatchEntry, Eye, Face, Result

_PRIMARY_COLOR = "#00e676"  # Green.
_LOW_CONFIDENCE_COLOR = "#ff9100"  # Orange.
_HEAD_COLOR = "#40c4ff"  # Blue.
_LOW_CONFIDENCE_THRESHOLD = 0.5

_LINE_WIDTHS_PER_EYE_DISTANCE = 70
_LINE_WIDTHS_PER_IMAGE_WIDTH = 700
_PUPIL_RADIUS_LINE_WIDTHS = 0.6
_LANDMARK_RADIUS_LINE_WIDTHS = 1.5
_IRIS_RADII_PER_EYE_DISTANCE = 10  # For methods that do not predict the iris radius.
# Each stroke of a marker extends from the eye by this offset in both directions.
_DASH_OFFSETS_EYE_DISTANCES = (0.16 + 0j,)
_CROSS_OFFSETS_EYE_DISTANCES = (0.1 + 0.1j, 0.1 - 0.1j)
_FONT_SIZE_BOX_WIDTHS = 0.25
_MIN_FONT_SIZE_PIXELS = 14
_LABEL_OFFSET_FONT_SIZES = 1.2
_LABEL_OUTLINE_PIXELS = 2

_JPEG_QUALITY = 92
_MAX_JPEG_SIDE_PIXELS = 65_000
_JPEG_HEADER_BYTES = 256  # The comment segment is within this many bytes of the start.
_DIGEST_HEX_DIGITS = 32
_MAX_SOURCE_NAME_LENGTH = 60


class _AnnotatedImage(NamedTuple):
    jpeg: bytes
    source_tag: bytes
    """The JPEG comment, which holds a digest of the source file."""


class AnnotatedImageWriter:
    """Saves annotated images as `<file name>.eyes.jpg`, with a number if that name is in use.

    An existing file is overwritten only if its JPEG comment holds the digest of the same source.
    """

    def __init__(self, output_directory: Path) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        self._output_directory = output_directory
        self._allocator = OutputPathAllocator()

    def write_images(
        self, source_paths: Sequence[Path], entries: Iterable[BatchEntry]
    ) -> Generator[BatchEntry]:
        """Save an annotated image for each of `entries` that has a result, and yield every entry.

        The images are rendered in parallel but saved in order, so their numbering is deterministic.
        """

        def render_entry(entry: BatchEntry) -> tuple[BatchEntry, _AnnotatedImage | None]:
            if not entry.result:
                return entry, None
            return entry, self._render_image(source_paths[entry.index], entry.result)

        with closing(map_ordered(render_entry, entries)) as rendered_entries:
            for entry, image in rendered_entries:
                if image:
                    self._save_image(source_paths[entry.index], image)
                yield entry

    def _render_image(self, source_path: Path, result: Result) -> _AnnotatedImage:
        content = source_path.read_bytes()
        digest = hashlib.sha256(content).hexdigest()[:_DIGEST_HEX_DIGITS]
        source_tag = f"eyepoint {digest}".encode()
        image = draw_result(ImageFile(content).decode_upright(), result)
        image.thumbnail((_MAX_JPEG_SIDE_PIXELS, _MAX_JPEG_SIDE_PIXELS))
        # Pillow releases the GIL when it encodes to a file descriptor, but not to a `BytesIO`.
        with tempfile.TemporaryFile(dir=self._output_directory) as file:
            image.save(file, "JPEG", quality=_JPEG_QUALITY, comment=source_tag)
            file.seek(0)
            return _AnnotatedImage(file.read(), source_tag)

    def _save_image(self, source_path: Path, image: _AnnotatedImage) -> None:
        path = self._allocator.reserve_unique_path(
            self._output_directory / source_path.name[:_MAX_SOURCE_NAME_LENGTH],
            ".eyes.jpg",
            can_reuse=lambda existing_path: image.source_tag in _read_header(existing_path),
        )
        path.write_bytes(image.jpeg)


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_JPEG_HEADER_BYTES)


def draw_result(image: Image.Image, result: Result) -> Image.Image:
    """Draw each face's box, eyes, landmarks, pose and track ID on `image`, and return `image`."""
    canvas = ImageDraw.Draw(image)
    for face in result.faces:
        line_width = max(
            round(face.eye_distance / _LINE_WIDTHS_PER_EYE_DISTANCE),
            round(image.width / _LINE_WIDTHS_PER_IMAGE_WIDTH),
            1,
        )
        box = face.box
        corners = box.x, box.y, box.x + box.width, box.y + box.height
        canvas.rectangle(corners, outline=_PRIMARY_COLOR, width=line_width)
        eye_vector = cmath.rect(face.eye_distance, math.radians(face.roll))
        for eye in (face.right_eye, face.left_eye):
            _draw_eye(canvas, eye, eye_vector, line_width)
        _draw_head_pose(canvas, face, eye_vector, line_width)
        if face.id is not None:
            _draw_track_id(canvas, face)
    return image


def _draw_eye(canvas: ImageDraw.ImageDraw, eye: Eye, eye_vector: complex, line_width: int) -> None:
    """Draw a circle and a gaze line on an open eye, a dash on a closed one, or else a cross."""
    is_confident = eye.confidence >= _LOW_CONFIDENCE_THRESHOLD
    color = _PRIMARY_COLOR if is_confident else _LOW_CONFIDENCE_COLOR
    center = complex(eye.x, eye.y)
    if eye.state in (None, "open"):
        iris_radius = eye.iris_radius or abs(eye_vector) / _IRIS_RADII_PER_EYE_DISTANCE
        canvas.circle((eye.x, eye.y), iris_radius, outline=color, width=line_width)
        canvas.circle((eye.x, eye.y), line_width * _PUPIL_RADIUS_LINE_WIDTHS, fill=color)
    else:
        is_closed = eye.state == "closed"
        for offset in _DASH_OFFSETS_EYE_DISTANCES if is_closed else _CROSS_OFFSETS_EYE_DISTANCES:
            half_stroke = offset * eye_vector
            _draw_line(canvas, center - half_stroke, center + half_stroke, color, line_width)
    if eye.gaze:
        gaze_vector = complex(eye.gaze.x, eye.gaze.y) * eye_vector
        _draw_line(canvas, center, center + gaze_vector, color, line_width)


def _draw_head_pose(
    canvas: ImageDraw.ImageDraw, face: Face, eye_vector: complex, line_width: int
) -> None:
    """Draw the nose and mouth corners, and the head's forward axis projected onto the image."""
    radius = line_width * _LANDMARK_RADIUS_LINE_WIDTHS
    for point in (face.nose, face.mouth_right, face.mouth_left):
        if point:
            canvas.circle((point.x, point.y), radius, fill=_HEAD_COLOR)
    if face.nose and face.yaw is not None and face.pitch is not None:
        nose = complex(face.nose.x, face.nose.y)
        yaw = math.radians(face.yaw)
        pitch = math.radians(face.pitch)
        forward_axis = complex(math.sin(yaw) * math.cos(pitch), -math.sin(pitch))
        _draw_line(canvas, nose, nose + forward_axis * eye_vector, _HEAD_COLOR, line_width)


def _draw_track_id(canvas: ImageDraw.ImageDraw, face: Face) -> None:
    font_size = round(max(face.box.width * _FONT_SIZE_BOX_WIDTHS, _MIN_FONT_SIZE_PIXELS))
    top_left = max(face.box.x, 0), max(face.box.y - _LABEL_OFFSET_FONT_SIZES * font_size, 0)
    canvas.text(
        top_left,
        str(face.id),
        fill=_PRIMARY_COLOR,
        font_size=font_size,
        stroke_width=_LABEL_OUTLINE_PIXELS,
        stroke_fill="black",
    )


def _draw_line(
    canvas: ImageDraw.ImageDraw, start: complex, end: complex, color: str, line_width: int
) -> None:
    canvas.line((start.real, start.imag, end.real, end.imag), fill=color, width=line_width)
