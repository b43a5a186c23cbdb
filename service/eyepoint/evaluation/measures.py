"""`eyepoint measure`: every metric that a dataset's labels support, with confidence intervals."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tqdm import tqdm

from eyepoint.datasets import metrics
from eyepoint.datasets.labels import Box, ImageRecord, LabeledFace
from eyepoint.detection.detector import compute_default_min_eye_distance
from eyepoint.evaluation.accuracy import predict_faces
from eyepoint.imaging.geometry import Side
from eyepoint.pipeline.image_pipeline import Pipeline
from eyepoint.results import Eye, EyeState, Face, Method
from eyepoint.runtime.cpus import count_usable_cpus

# A box that was drawn around a face's landmarks starts at the eyebrows, and can exclude the eyes.
_BOX_UPWARD_SHIFT_HEIGHTS = 0.2
_MAX_POSE_ERROR_DEGREES = 10
_MAX_UPRIGHT_ROLL_DEGREES = 90
_MAX_LANDMARK_ERROR_EYE_DISTANCES = 0.1
_PUPIL_THRESHOLDS_EYE_DISTANCES = (0.025, 0.05, 0.1)
_STATE_GROUPS = (("open",), ("closed",), ("sunglasses", "hidden"))

type _Outcome = tuple[str, bool]
"""The name of a metric, and whether one image, face or eye counts toward its percentage."""


class ImagePrediction(NamedTuple):
    record: ImageRecord
    min_eye_distance: float
    """The smallest eye distance that is searched for by default in this image, in pixels."""
    faces: list[Face]


class Measurement(NamedTuple):
    """One row of the printed table."""

    name: str
    sample_count: int
    value: float
    interval: str = ""
    """The 95% confidence interval of a percentage. A calibration error has none."""


def predict_images(
    pipeline: Pipeline, records: Sequence[ImageRecord], method: Method | None
) -> list[ImagePrediction]:
    """Decode each image and run the pipeline on it, in parallel."""

    def predict_image(record: ImageRecord) -> ImagePrediction:
        pyramid = record.load_pyramid()
        min_eye_distance = compute_default_min_eye_distance(pyramid.width, pyramid.height)
        return ImagePrediction(record, min_eye_distance, predict_faces(pipeline, pyramid, method))

    with ThreadPoolExecutor(count_usable_cpus()) as executor:
        predictions = executor.map(predict_image, records)
        return list(tqdm(predictions, "measuring", len(records), disable=None))


def compute_measurements(predictions: Sequence[ImagePrediction]) -> Iterator[Measurement]:
    """Compute the metrics of one dataset. A missed face fails every metric that applies to it.

    If the dataset has pupil labels, faces that have only a box are not scored.
    """
    has_pupil_labels = any(prediction.record.faces for prediction in predictions)
    check_labels = _check_pupil_labels if has_pupil_labels else _check_box_labels
    outcomes_by_name: dict[str, list[bool]] = defaultdict(list)
    for prediction in predictions:
        for name, passed in check_labels(prediction):
            outcomes_by_name[name].append(passed)
    for name, outcomes in outcomes_by_name.items():
        percentage = round(metrics.compute_percentage(outcomes), 1)
        lower_bound, upper_bound = metrics.compute_wilson_interval(outcomes)
        interval_text = f"{lower_bound:.1f} to {upper_bound:.1f}"
        yield Measurement(name, len(outcomes), percentage, interval_text)
    yield from _measure_calibration(predictions)


def _check_box_labels(prediction: ImagePrediction) -> Iterator[_Outcome]:
    """Check detection, and then the head pose where it is labeled, or else the eye states."""
    for label in prediction.record.box_only_faces:
        face = next((face for face in prediction.faces if _is_in_box(face, label.box)), None)
        if "yaw" in label.numeric_cells:
            yield "found", face is not None
            yield from _check_pose(face, label.numeric_cells)
            continue
        is_upright = face is not None and abs(face.roll) < _MAX_UPRIGHT_ROLL_DEGREES
        yield "found, the right way up", is_upright
        for state in _get_eye_states(face):
            for state_group in _STATE_GROUPS:
                yield f"eyes called {' or '.join(state_group)}", state in state_group


def _check_pose(face: Face | None, expected_degrees: dict[str, float]) -> Iterator[_Outcome]:
    for name in ("yaw", "pitch"):
        angle = getattr(face, name, None)
        is_hit = (
            angle is not None and abs(angle - expected_degrees[name]) <= _MAX_POSE_ERROR_DEGREES
        )
        yield f"{name} within {_MAX_POSE_ERROR_DEGREES} degrees", is_hit


def _check_pupil_labels(prediction: ImagePrediction) -> Iterator[_Outcome]:
    """Check false positives, detection in groups, and each face that people labeled."""
    record = prediction.record
    if record.is_background:
        yield "photos with no face, left empty", not prediction.faces
    for label in record.faces:
        face = metrics.find_matching_face(prediction.faces, label.eyes)
        if len(record.faces) > 1:
            eye_distance = abs(label.eyes.eye_vector)
            if eye_distance >= prediction.min_eye_distance:
                yield "faces in groups, found", face is not None
            if eye_distance >= prediction.min_eye_distance / 2:
                yield "faces in groups, down to half the default size", face is not None
        if label.is_human_labeled:
            yield from _check_eyes(face, label)
            yield from _check_landmarks(face, label)


def _check_eyes(face: Face | None, label: LabeledFace) -> Iterator[_Outcome]:
    worse_error = max(
        metrics.compute_eye_errors([metrics.get_eye_pair(face)] if face else [], label.eyes)
    )
    yield "found", face is not None
    for threshold in _PUPIL_THRESHOLDS_EYE_DISTANCES:
        yield f"e<={threshold:g}", worse_error <= threshold
    for state in _get_eye_states(face):
        yield "eyes called open", state == "open"


def _check_landmarks(face: Face | None, label: LabeledFace) -> Iterator[_Outcome]:
    """Check the nose and the mouth corners. Both corners count toward one metric."""
    max_error_pixels = _MAX_LANDMARK_ERROR_EYE_DISTANCES * abs(label.eyes.eye_vector)
    for name in ("nose", "mouth_right", "mouth_left"):
        if (expected := label.get_point(name)) is not None:
            point = getattr(face, name, None)
            is_hit = bool(point and abs(complex(point.x, point.y) - expected) <= max_error_pixels)
            yield f"{name.partition('_')[0]} within {_MAX_LANDMARK_ERROR_EYE_DISTANCES:g}", is_hit


def _measure_calibration(predictions: Sequence[ImagePrediction]) -> Iterator[Measurement]:
    """Compute the expected calibration error of the eye and the face confidences."""
    for subject, samples in (
        ("eyes", list(_iter_eye_confidences(predictions))),
        ("faces", list(_iter_face_confidences(predictions))),
    ):
        if samples:
            confidences, hits = zip(*samples, strict=True)
            error = round(metrics.compute_calibration_error(confidences, hits), 3)
            yield Measurement(f"calibration error of {subject}", len(samples), error)


def _iter_eye_confidences(predictions: Sequence[ImagePrediction]) -> Iterator[tuple[float, bool]]:
    """Yield the confidence of each detected eye that people labeled, and whether it is a hit."""
    for prediction in predictions:
        for label in prediction.record.faces:
            if label.is_human_labeled and (
                face := metrics.find_matching_face(prediction.faces, label.eyes)
            ):
                errors = metrics.compute_eye_errors([metrics.get_eye_pair(face)], label.eyes)
                for eye, error in zip(_get_eyes(face), errors, strict=True):
                    yield eye.confidence, error <= metrics.MAX_HIT_ERROR_EYE_DISTANCES


def _iter_face_confidences(predictions: Sequence[ImagePrediction]) -> Iterator[tuple[float, bool]]:
    """Yield the confidence of each detected face, and whether it matches a label.

    This yields nothing unless some images of the dataset have no face.
    """
    if any(prediction.record.is_background for prediction in predictions):
        for prediction in predictions:
            for face in prediction.faces:
                yield face.confidence, _has_label(face, prediction.record)


def _is_in_box(face: Face, box: Box) -> bool:
    """Return True if the eyes' midpoint is in `box`, or in a copy that is shifted upward."""
    midpoint = metrics.get_eye_pair(face).midpoint
    shifted_box = box._replace(y=box.y - _BOX_UPWARD_SHIFT_HEIGHTS * box.height)
    return box.contains_point(midpoint) or shifted_box.contains_point(midpoint)


def _has_label(face: Face, record: ImageRecord) -> bool:
    """Return True if `face` is near labeled eyes, or inside a labeled box."""
    midpoint = metrics.get_eye_pair(face).midpoint
    is_near_eyes = any(
        abs(midpoint - label.eyes.midpoint) < label.frontal_eye_distance for label in record.faces
    )
    return is_near_eyes or any(_is_in_box(face, label.box) for label in record.box_only_faces)


def _get_eyes(face: Face) -> list[Eye]:
    return [face.right_eye, face.left_eye]


def _get_eye_states(face: Face | None) -> list[EyeState | None]:
    """Return the state of each eye, or None for each eye of a missed face."""
    return [eye.state for eye in _get_eyes(face)] if face else [None] * len(Side)
