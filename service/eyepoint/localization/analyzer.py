"""The step after detection: localizes the eyes and custom landmarks of each face."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from eyepoint.detection.types import FaceDetection
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.localization import LOCALIZERS_BY_METHOD, load_localizer
from eyepoint.localization.base import EyeLocalizer, EyeRoi, RawEyePrediction
from eyepoint.localization.confidence import compute_face_confidence, compute_point_confidence
from eyepoint.localization.eye_state import classify_eye_state
from eyepoint.models.manifest import LANDMARK_PREFIX
from eyepoint.models.store import ModelStore
from eyepoint.results import EyeState
from eyepoint.runtime.thread_pool import SearchPool


@dataclass(slots=True)
class EyePrediction:
    """A localizer's output for one eye or custom landmark, with its confidence and eye state."""

    raw_prediction: RawEyePrediction
    confidence: float
    state: EyeState | None


@dataclass(slots=True)
class FacePrediction:
    """Everything that is predicted for one face, before it is rounded into a `results.Face`."""

    detection: FaceDetection
    confidence: float
    """The probability that the detection is a face."""
    right: EyePrediction
    left: EyePrediction
    landmarks: dict[str, EyePrediction]
    """The custom landmarks, by name."""


class FaceAnalyzer:
    """Holds a localizer for each method and each custom landmark in a model store."""

    def __init__(self, store: ModelStore) -> None:
        self._face_confidence_weights = store.get_entry("verifier").confidence
        model_names = store.manifest.models
        self.localizers = {
            name: load_localizer(store, name)
            for name in model_names
            if name in LOCALIZERS_BY_METHOD
        }
        self._landmark_localizers = {
            name.removeprefix(LANDMARK_PREFIX): load_localizer(store, name)
            for name in model_names
            if name.startswith(LANDMARK_PREFIX)
        }

    def analyze_faces(
        self, pyramid: Pyramid, detections: Sequence[FaceDetection], method: str, pool: SearchPool
    ) -> list[FacePrediction]:
        """Return one prediction for each of `detections`, in order."""
        if not detections:
            return []
        localizer = self.localizers[method]
        rois = [roi for detection in detections for roi in localizer.build_rois(detection)]
        if localizer.runs_in_parallel:
            eyes = pool.map_parallel(partial(_predict_points, pyramid, localizer), rois)
        else:
            eyes = _predict_points(pyramid, localizer, rois)
        right_eyes, left_eyes = eyes[::2], eyes[1::2]

        predictions = []
        for detection, right, left in zip(detections, right_eyes, left_eyes, strict=True):
            face_confidence = compute_face_confidence(self._face_confidence_weights, detection)
            landmarks = self._predict_landmarks(pyramid, detection)
            predictions.append(FacePrediction(detection, face_confidence, right, left, landmarks))
        return predictions

    def _predict_landmarks(
        self, pyramid: Pyramid, detection: FaceDetection
    ) -> dict[str, EyePrediction]:
        landmarks = {}
        for name, localizer in self._landmark_localizers.items():
            (landmarks[name],) = _predict_points(
                pyramid, localizer, localizer.build_rois(detection)
            )
        return landmarks


def _predict_points(
    pyramid: Pyramid, localizer: EyeLocalizer, rois: Sequence[EyeRoi]
) -> list[EyePrediction]:
    predictions = []
    for roi, raw_prediction in zip(rois, localizer(pyramid, rois), strict=True):
        state = classify_eye_state(localizer, raw_prediction, pyramid)
        point_confidence = compute_point_confidence(localizer, roi, raw_prediction, state)
        predictions.append(EyePrediction(raw_prediction, point_confidence, state))
    return predictions
