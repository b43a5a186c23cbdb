"""Scores a model store on held-out faces, so that a new model can be compared with the old one."""

import math
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

import numpy as np

from eyepoint.datasets import corruptions, metrics
from eyepoint.datasets.dataset import FaceSample, ImageSample
from eyepoint.detection.detector import FaceDetector
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.localization import load_localizer
from eyepoint.localization.base import EyeLocalizer
from eyepoint.models.manifest import LANDMARK_PREFIX
from eyepoint.models.store import ModelStore

_MIN_SAMPLE_COUNT = 600  # Fewer faces are repeated with a small jitter to reach this count.
_MAX_FACE_COUNT = 2000
_MAX_NEGATIVE_IMAGE_COUNT = 2000
_MAX_ERROR_EYE_DISTANCES = 0.25  # Larger errors are clipped, and an undetected face scores this.
_STRICT_HIT_EYE_DISTANCES = 0.025
_HIT_RATE_TOLERANCE_PERCENT = 1.0  # A smaller drop is attributed to sampling noise.


class ValidationScore(NamedTuple):
    """Statistics of the larger of a face's two pupil errors, in eye distances.

    `eyepoint train` prints the fields in this order.
    """

    strict_hit_percent: float
    """The percentage of faces with an error of at most 0.025."""
    hit_percent: float
    """The percentage of faces with an error of at most 0.05."""
    mean_error: float
    false_positive_count: int | None
    """The number of images without a face that have a detection. None for a localizer, which
    cannot affect it."""

    def is_worse_than(self, baseline: ValidationScore) -> bool:
        return (
            self.mean_error > baseline.mean_error
            or self.hit_percent < baseline.hit_percent - _HIT_RATE_TOLERANCE_PERCENT
            or (self.false_positive_count or 0) > (baseline.false_positive_count or 0)
        )


class HeldOutSet:
    """A fixed sample of faces and negative images, identical for every store that is scored."""

    def __init__(self, images: list[ImageSample]) -> None:
        rng = Random(0)
        faces = [face for image in images for face in image.faces]
        negatives = [image.pyramid for image in images if image.record.is_background]
        self.faces = rng.sample(faces, min(len(faces), _MAX_FACE_COUNT))
        self._negatives = rng.sample(negatives, min(len(negatives), _MAX_NEGATIVE_IMAGE_COUNT))

    def score_model(self, store: ModelStore, localizer_name: str | None) -> ValidationScore:
        """Score detection followed by that localizer, or for None the detector's own eye points."""
        detector = FaceDetector.load(store)
        localizer = load_localizer(store, localizer_name) if localizer_name else None
        landmark = None
        if localizer_name and localizer_name.startswith(LANDMARK_PREFIX):
            landmark = localizer_name.removeprefix(LANDMARK_PREFIX)
        unclipped_errors = [
            _measure_error(detector, localizer, landmark, face, sample)
            for face, sample in self._iter_samples()
        ]
        errors = np.minimum(unclipped_errors, _MAX_ERROR_EYE_DISTANCES)
        return ValidationScore(
            strict_hit_percent=metrics.compute_percentage(errors <= _STRICT_HIT_EYE_DISTANCES),
            hit_percent=metrics.compute_percentage(errors <= metrics.MAX_HIT_ERROR_EYE_DISTANCES),
            mean_error=round(float(errors.mean()), 4),
            false_positive_count=None if localizer else self._count_false_positives(detector),
        )

    def _count_false_positives(self, detector: FaceDetector) -> int:
        return sum(bool(detector.detect_faces(pyramid)) for pyramid in self._negatives)

    def _iter_samples(self) -> Iterator[tuple[FaceSample, corruptions.CorruptedSample]]:
        rng = Random(0)
        for repetition in range(math.ceil(_MIN_SAMPLE_COUNT / len(self.faces))):
            corrupt_image = corruptions.jitter_image if repetition else corruptions.copy_image
            for face in self.faces:
                yield face, corrupt_image(face.pyramid, face.label.eyes, rng)


def _measure_error(
    detector: FaceDetector,
    localizer: EyeLocalizer | None,
    landmark: str | None,
    face: FaceSample,
    sample: corruptions.CorruptedSample,
) -> float:
    """Return the largest point error on `sample`, a rendering of `face`, in eye distances."""
    pyramid = Pyramid(sample.gray)
    detections = detector.detect_faces(pyramid)
    index = metrics.find_match_index([detection.eyes for detection in detections], sample.eyes)
    if index is None:
        return _MAX_ERROR_EYE_DISTANCES
    predicted_points = list(detections[index].eyes)
    if localizer:
        predictions = localizer(pyramid, localizer.build_rois(detections[index]))
        predicted_points = [prediction.point for prediction in predictions]
    expected_points = list(sample.eyes)
    if landmark:
        expected_points = [sample.transform.to_patch(face.label.get_point(landmark) or 0)]
    max_error_pixels = max(
        abs(predicted - expected)
        for predicted, expected in zip(predicted_points, expected_points, strict=True)
    )
    return max_error_pixels / abs(sample.eyes.eye_vector)
