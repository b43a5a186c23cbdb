"""Temporal filters that remove jitter from a face's points without delaying saccades."""

import math
from typing import NamedTuple

from eyepoint.detection.types import FaceDetection, HeadAttributes
from eyepoint.imaging.geometry import EyePair
from eyepoint.localization.analyzer import EyePrediction, FacePrediction
from eyepoint.localization.base import EyeShape, RawEyePrediction
from eyepoint.tracking.config import FilterConfig


class AdaptiveFilter:
    """The running mean of one point since it last moved. A scalar is a point on the real axis.

    A step above the reset threshold restarts the mean, so a saccade passes without delay. A slow
    drift raises the gain instead. The threshold adapts to the noise of the measurements.

    A One Euro filter that passes 90% of a small saccade has 8 times this filter's jitter on ZJU.
    """

    def __init__(self, measurement: complex, time: float, config: FilterConfig) -> None:
        self._config = config
        self._estimate = measurement
        self._sample_count = 1
        self._residual_drift = 0j
        self._threshold_eye_distances = config.initial_threshold_eye_distances
        self._previous_time = time
        self._previous_measurement = measurement
        self._previous_step = 0j

    def update(self, measurement: complex, time: float, eye_distance: float) -> complex:
        """Return the new estimate. `eye_distance` is in the same unit as `measurement`."""
        config = self._config
        threshold = self._threshold_eye_distances * eye_distance
        elapsed_seconds = time - self._previous_time
        step = measurement - self._previous_measurement
        # The second difference measures noise, because it is zero for motion at constant speed.
        acceleration = abs(step - self._previous_step)
        if acceleration > config.median_acceleration_thresholds * threshold:
            if self._threshold_eye_distances < config.max_threshold_eye_distances:
                self._threshold_eye_distances *= config.adaptation_ratio_per_frame
        elif self._threshold_eye_distances > config.min_threshold_eye_distances:
            self._threshold_eye_distances /= config.adaptation_ratio_per_frame
        self._previous_time = time
        self._previous_measurement = measurement
        self._previous_step = step

        innovation = measurement - self._estimate
        drift = innovation + config.drift_retention_fraction * self._residual_drift
        # The score is at most 0 for pure noise, and at least 1 for certain motion.
        motion_score = (abs(drift) / threshold - config.noise_drift_thresholds) / (
            config.motion_drift_thresholds - config.noise_drift_thresholds
        )
        if motion_score >= 1 or (abs(step) > threshold and abs(innovation) > threshold):
            self._estimate, self._sample_count, self._residual_drift = measurement, 1, 0j
            return measurement

        self._sample_count += 1
        min_gain = -math.expm1(-elapsed_seconds / config.time_constant_seconds)
        gain = max(1 / self._sample_count, min_gain)
        if motion_score > 0:
            gain += (1 - gain) * motion_score * motion_score
        self._estimate += gain * innovation
        self._residual_drift = (1 - gain) * drift
        return self._estimate


class _SampleContext(NamedTuple):
    time: float
    eye_distance: float
    """In the unit of the filtered value: pixels, or the equivalent in degrees."""


class FaceFilter:
    """One filter for each value of a face. Openness and eye states pass through undelayed."""

    def __init__(self, config: FilterConfig) -> None:
        self._config = config
        self._filters: dict[str, AdaptiveFilter] = {}

    def filter_detection(self, detection: FaceDetection, time: float) -> FaceDetection:
        """Return `detection` with its points, size and head pose filtered."""
        pixels = _SampleContext(time, detection.size)
        degrees = _SampleContext(time, self._config.degrees_per_eye_distance)
        head = detection.head
        filtered_head = HeadAttributes(
            self._filter_scalar("yaw", head.yaw, degrees),
            self._filter_scalar("pitch", head.pitch, degrees),
            head.nose and self._filter_point("nose", head.nose, pixels),
            head.mouth_right and self._filter_point("mouth_right", head.mouth_right, pixels),
            head.mouth_left and self._filter_point("mouth_left", head.mouth_left, pixels),
        )
        filtered_eyes = EyePair(
            self._filter_point("right", detection.eyes.right, pixels),
            self._filter_point("left", detection.eyes.left, pixels),
        )
        return FaceDetection(
            detection.logit,
            filtered_eyes,
            self._filter_scalar("frontal_eye_distance", detection.frontal_eye_distance, pixels),
            detection.right,
            detection.left,
            filtered_head,
            detection.initial_roi,
        )

    def filter_prediction(
        self, prediction: FacePrediction, time: float, eye_distance_pixels: float
    ) -> FacePrediction:
        """Return `prediction` with its pupils, corners, iris radii and landmarks filtered."""
        pixels = _SampleContext(time, eye_distance_pixels)
        right = self._filter_eye("right_eye", prediction.right, pixels)
        left = self._filter_eye("left_eye", prediction.left, pixels)
        landmarks = {
            name: self._filter_eye(f"landmarks.{name}", landmark, pixels)
            for name, landmark in prediction.landmarks.items()
        }
        return FacePrediction(prediction.detection, prediction.confidence, right, left, landmarks)

    def _filter_eye(self, key: str, eye: EyePrediction, context: _SampleContext) -> EyePrediction:
        raw, shape = eye.raw_prediction, eye.raw_prediction.shape
        filtered_shape = EyeShape(
            shape.openness,
            self._filter_scalar(key + ".iris_radius", shape.iris_radius, context),
            shape.inner_corner and self._filter_point(key + ".inner", shape.inner_corner, context),
            shape.outer_corner and self._filter_point(key + ".outer", shape.outer_corner, context),
        )
        point = self._filter_point(key, raw.point, context)
        filtered = RawEyePrediction(
            point, raw.confidence_features, raw.state_logits, filtered_shape
        )
        return EyePrediction(filtered, eye.confidence, eye.state)

    def _filter_scalar(
        self, key: str, measurement: float | None, context: _SampleContext
    ) -> float | None:
        return None if measurement is None else self._filter_point(key, measurement, context).real

    def _filter_point(self, key: str, measurement: complex, context: _SampleContext) -> complex:
        if point_filter := self._filters.get(key):
            return point_filter.update(measurement, context.time, context.eye_distance)
        self._filters[key] = AdaptiveFilter(measurement, context.time, self._config)
        return measurement
