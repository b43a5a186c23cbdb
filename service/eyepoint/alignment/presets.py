"""The alignment presets, which compute the square to crop from the landmarks of a face.

Points and vectors are complex numbers x + yj, in pixels of the upright image with y pointing down.
"""

from collections.abc import Callable
from typing import NamedTuple

from eyepoint.alignment.crops import Padding
from eyepoint.errors import MethodUnavailableError
from eyepoint.imaging.geometry import AffineTransform, EyePair
from eyepoint.options import PresetName
from eyepoint.results import Eye, Face, Point

_EYES_PRESET_SIZE = 256
_EYES_TEMPLATE = EyePair((88 + 104j) / _EYES_PRESET_SIZE, (168 + 104j) / _EYES_PRESET_SIZE)
"""The target positions of the eyes in the `eyes` preset, as fractions of the crop size."""
_CORNER_GAZE_BIAS = 0.28
"""The predicted eye corners shift by this fraction of the pupils' horizontal offset from them."""

_ARCFACE_SIZE = 112
_ARCFACE_TEMPLATE = (
    38.2946 + 51.6963j,
    73.5318 + 51.5014j,
    56.0252 + 71.7366j,
    41.5493 + 92.3655j,
    70.7299 + 92.2041j,
)
"""InsightFace's positions of the eyes, nose and mouth corners, with pixel centers at integers."""

# FFHQ's alignment (Karras, Laine and Aila, 2019). Half of the crop's side is the larger of two
# multiples: of the eye distance, and of the distance from the eyes to the mouth.
_FFHQ_SIZE = 1024
_FFHQ_HALF_SIDE_EYE_DISTANCES = 2.0
_FFHQ_HALF_SIDE_MOUTH_DISTANCES = 1.8
_FFHQ_CENTER_OFFSET_MOUTH_DISTANCES = 0.1  # From the midpoint of the eyes toward the mouth.


class CropSquare(NamedTuple):
    """The outline of a crop in the image."""

    top_left: complex
    top_edge: complex
    """The vector from the crop's top-left corner to its top-right corner."""

    def to_transform(self, size: int) -> AffineTransform:
        """Return the transform from a crop of `size` x `size` pixels to the image."""
        x_basis = self.top_edge / size
        return AffineTransform(self.top_left, x_basis, x_basis * 1j)


class Preset(NamedTuple):
    compute_square: Callable[[Face], CropSquare]
    default_size: int
    """The width and height of the crop, in pixels."""
    padding: Padding


def _compute_eyes_square(face: Face) -> CropSquare:
    eyes = _estimate_eye_centers(face)
    top_edge = eyes.eye_vector / _EYES_TEMPLATE.eye_vector
    return CropSquare(eyes.right - _EYES_TEMPLATE.right * top_edge, top_edge)


def _compute_arcface_square(face: Face) -> CropSquare:
    """Fit the least-squares similarity transform from the five landmarks to the template."""
    landmarks = face.right_eye, face.left_eye, face.nose, face.mouth_right, face.mouth_left
    points = [_require_point(landmark, "the nose and mouth") for landmark in landmarks]
    # The offset converts to eyepoint's coordinates, where pixel centers are at half-integers.
    targets = [(point + 0.5 + 0.5j) / _ARCFACE_SIZE for point in _ARCFACE_TEMPLATE]
    point_centroid = sum(points) / len(points)
    target_centroid = sum(targets) / len(targets)
    centered_pairs = [
        (point - point_centroid, target - target_centroid)
        for point, target in zip(points, targets, strict=True)
    ]
    squared_norm = sum(abs(point) ** 2 for point, _ in centered_pairs)
    inner_product = sum(point.conjugate() * target for point, target in centered_pairs)
    top_edge = squared_norm / inner_product  # The inverse of the fitted rotation and scale.
    return CropSquare(point_centroid - target_centroid * top_edge, top_edge)


def _compute_ffhq_square(face: Face) -> CropSquare:
    eyes = _estimate_eye_centers(face)
    mouth = _compute_midpoint(face.mouth_right, face.mouth_left, "the mouth corners")
    eyes_to_mouth = mouth - eyes.midpoint
    # The crop's x axis is the eye vector plus the mouth vector rotated by 90 degrees onto it.
    x_direction = eyes.eye_vector - eyes_to_mouth * 1j
    half_side = max(
        _FFHQ_HALF_SIDE_EYE_DISTANCES * abs(eyes.eye_vector),
        _FFHQ_HALF_SIDE_MOUTH_DISTANCES * abs(eyes_to_mouth),
    )
    half_top_edge = half_side * x_direction / abs(x_direction)
    center = eyes.midpoint + _FFHQ_CENTER_OFFSET_MOUTH_DISTANCES * eyes_to_mouth
    return CropSquare(center - half_top_edge * (1 + 1j), 2 * half_top_edge)


def _estimate_eye_centers(face: Face) -> EyePair:
    """Return the midpoints of each eye's corners, corrected to be independent of the gaze."""

    def compute_corner_midpoint(eye: Eye) -> complex:
        return _compute_midpoint(eye.inner_corner, eye.outer_corner, "the eye corners")

    eyes = EyePair(compute_corner_midpoint(face.right_eye), compute_corner_midpoint(face.left_eye))
    pupil_midpoint = _compute_midpoint(face.right_eye, face.left_eye, "the pupils")
    gaze_offset_eye_distances = ((pupil_midpoint - eyes.midpoint) / eyes.eye_vector).real
    return EyePair.from_midpoint(
        eyes.get_point_at(-_CORNER_GAZE_BIAS * gaze_offset_eye_distances), eyes.eye_vector
    )


def _compute_midpoint(first: Point | None, second: Point | None, description: str) -> complex:
    return (_require_point(first, description) + _require_point(second, description)) / 2


def _require_point(point: Point | None, description: str) -> complex:
    """Return `point` as a complex number. If it is None, raise an error with `description`."""
    if point is None:
        raise MethodUnavailableError(
            f"The preset requires {description}, which are null in this face. "
            "Locate the face with method=net and models that were trained on these landmarks."
        )
    return complex(point.x, point.y)


PRESETS: dict[PresetName, Preset] = {
    "eyes": Preset(_compute_eyes_square, _EYES_PRESET_SIZE, "black"),
    "arcface": Preset(_compute_arcface_square, _ARCFACE_SIZE, "black"),
    "ffhq": Preset(_compute_ffhq_square, _FFHQ_SIZE, "blurred"),
}
