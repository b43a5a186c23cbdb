"""Runs an eye localizer on corrupted faces, to fit and to validate its confidence model."""

from collections.abc import Iterator
from random import Random
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from eyepoint.datasets import corruptions, metrics
from eyepoint.datasets.dataset import Dataset
from eyepoint.detection.detector import FaceDetector
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.localization.base import EyeLocalizer, EyeRoi, RawEyePrediction
from eyepoint.localization.confidence import compute_point_confidence
from eyepoint.localization.eye_state import classify_eye_state
from eyepoint.results import EyeState

_IMAGES_PER_FACE = 10
_MAX_IMAGE_COUNT = 6000


class CalibrationSample(NamedTuple):
    """A localizer's prediction for one eye or landmark, and the error of that prediction."""

    roi: EyeRoi
    prediction: RawEyePrediction
    error: float
    """The distance from the label, in ground-truth eye distances."""
    state: EyeState | None


def iter_calibration_samples(
    dataset: Dataset,
    detector: FaceDetector,
    localizer: EyeLocalizer,
    seed: int,
    landmark: str | None = None,
    label_noise_std: float = 0,
) -> Iterator[CalibrationSample]:
    """Yield a sample for each eye, or for `landmark`, of randomly drawn and corrupted faces.

    Each of `corruptions.QUALITY_CORRUPTIONS` is applied equally often. Faces that `detector`
    misses are skipped. The ground truth is the label as read, not the blended `FaceSample.eyes`.

    To simulate a human annotator, model-labelled points receive Gaussian noise with a standard
    deviation of `label_noise_std` eye distances on each axis.
    """
    corruption_rng = Random(seed)
    noise_rng = Random(seed + 1)
    image_count = min(_IMAGES_PER_FACE * len(dataset.faces), _MAX_IMAGE_COUNT)
    faces = dataset.sample_faces(image_count, np.random.default_rng(seed))
    for index, face in enumerate(tqdm(faces, "calibration samples", disable=None)):
        corrupt_image = corruptions.QUALITY_CORRUPTIONS[
            index % len(corruptions.QUALITY_CORRUPTIONS)
        ]
        corrupted = corrupt_image(face.pyramid, face.label.eyes, corruption_rng)
        pyramid = Pyramid(corrupted.gray)
        detections = detector.detect_faces(pyramid)
        match_index = metrics.find_match_index(
            [detection.eyes for detection in detections], corrupted.eyes
        )
        if match_index is None:
            continue
        expected_points = list(corrupted.eyes)
        if landmark:
            if (landmark_point := face.label.get_point(landmark)) is None:
                continue
            expected_points = [corrupted.transform.to_patch(landmark_point)]
        rois = localizer.build_rois(detections[match_index])
        predictions = localizer(pyramid, rois)
        for roi, prediction, expected in zip(rois, predictions, expected_points, strict=True):
            label_noise = complex(
                noise_rng.gauss(0, label_noise_std), noise_rng.gauss(0, label_noise_std)
            )
            offset = (prediction.point - expected) / corrupted.eyes.eye_vector
            if not face.label.is_human_labeled:
                offset -= label_noise
            yield CalibrationSample(
                roi, prediction, abs(offset), classify_eye_state(localizer, prediction, pyramid)
            )


def compute_localizer_calibration_error(
    localizer: EyeLocalizer, samples: list[CalibrationSample]
) -> float:
    """Return the expected calibration error of the confidence that `localizer` gives `samples`."""
    confidences = [
        compute_point_confidence(localizer, sample.roi, sample.prediction, sample.state)
        for sample in samples
    ]
    hits = [sample.error <= metrics.MAX_HIT_ERROR_EYE_DISTANCES for sample in samples]
    return metrics.compute_calibration_error(confidences, hits)
