"""The state of one face across frames, and its constant-velocity motion model."""

import math
from functools import cached_property
from typing import NamedTuple

from eyepoint.detection.types import FaceDetection
from eyepoint.imaging.geometry import EyePair, SimilarityTransform
from eyepoint.tracking.blinks import BlinkDetector
from eyepoint.tracking.config import TrackerConfig
from eyepoint.tracking.eye_cache import EyeCacheEntry
from eyepoint.tracking.filters import FaceFilter
from eyepoint.tracking.scene_cuts import Appearance


class Observation(NamedTuple):
    """A face that the refinement network verified in the current frame."""

    detection: FaceDetection
    appearance: Appearance
    is_confident: bool
    """Whether it passes the detector's threshold. If not, it can only continue a track."""


class Track:
    """A track is tentative, and has no id, until it is seen in a second consecutive frame."""

    def __init__(self, observation: Observation, time: float, config: TrackerConfig) -> None:
        self._config = config
        self.id: int | None = None
        self.is_visible = True
        """False while the track is lost: it had no match in the latest frame."""
        self.was_reported = False
        """Whether the latest result included this track."""

        self.detection = observation.detection
        """The unfiltered face at `last_seen_time`."""
        self.roi = observation.detection.roi
        self._velocity_pixels_per_second = 0j
        self.appearance = observation.appearance
        """The face and the scene at `last_verified_time`."""

        self.last_seen_time = time
        self.last_verified_time = time
        self.last_confident_time = time

        self.eye_cache: EyeCacheEntry | None = None
        self.filter = FaceFilter(config.filter)

    @property
    def is_confirmed(self) -> bool:
        return self.id is not None

    @cached_property
    def blink_detector(self) -> BlinkDetector:
        """Only a confirmed track has one, because a blink carries the track's id."""
        assert self.id is not None
        return BlinkDetector(self.id, self._config.blinks)

    def predict_roi(self, time: float) -> EyePair:
        """Extrapolate the last ROI to `time`."""
        seconds = min(time - self.last_seen_time, self._config.motion.max_extrapolation_seconds)
        shift = self._velocity_pixels_per_second * seconds
        return EyePair(self.roi.right + shift, self.roi.left + shift)

    def predict_damped_roi(self, time: float) -> EyePair:
        """Like `predict_roi`, but undo half of a small correction by the refinement network.

        If each output is the next input, the network can oscillate between two ROIs indefinitely.
        """
        predicted_roi = self.predict_roi(time)
        if self.detection.roi_shift > self._config.motion.max_damped_shift_eye_distances:
            return predicted_roi
        input_roi, output_roi = self.detection.initial_roi, self.roi
        return EyePair(
            predicted_roi.right + (input_roi.right - output_roi.right) / 2,
            predicted_roi.left + (input_roi.left - output_roi.left) / 2,
        )

    def update_from_observation(self, observation: Observation, time: float) -> None:
        self._update_position(observation.detection, observation.detection.roi, time)
        self.is_visible = True
        self.appearance = observation.appearance
        self.last_verified_time = time
        if observation.is_confident:
            self.last_confident_time = time
        # The cached eyes are relative to the old template's ROI, which the new one may not match.
        self.eye_cache = None

    def update_from_template(self, roi: EyePair, time: float) -> None:
        """Move the last detection rigidly to `roi`, where the template was found."""
        self._update_position(
            self.detection.apply_transform(SimilarityTransform.from_eye_pairs(self.roi, roi)),
            roi,
            time,
        )

    def _update_position(self, detection: FaceDetection, roi: EyePair, time: float) -> None:
        elapsed_seconds = time - self.last_seen_time
        if elapsed_seconds > 0:
            velocity = (roi.midpoint - self.roi.midpoint) / elapsed_seconds
            time_constant = self._config.motion.velocity_time_constant_seconds
            gain = -math.expm1(-elapsed_seconds / time_constant)
            self._velocity_pixels_per_second += (velocity - self._velocity_pixels_per_second) * gain
        self.detection, self.roi, self.last_seen_time = detection, roi, time
