"""Detects blinks and winks from the depth and duration of each eye's drop in openness."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from eyepoint.localization.analyzer import EyePrediction, FacePrediction
from eyepoint.localization.base import EyeLocalizer
from eyepoint.localization.eye_state import is_occluded
from eyepoint.results import Blink
from eyepoint.tracking.config import BlinkConfig


class EyelidSample(NamedTuple):
    """One eye in one frame."""

    openness: float
    is_closed: bool
    """Whether the network classifies the eye as closed."""


class EyelidPair(NamedTuple):
    """Both eyes in one frame. An eye that cannot be observed is None."""

    right: EyelidSample | None
    left: EyelidSample | None


def extract_eyelids(
    prediction: FacePrediction, localizer: EyeLocalizer, config: BlinkConfig
) -> EyelidPair:
    """Return the reliable eyelid samples in a `prediction` that `localizer` made."""
    yaw = prediction.detection.head.yaw or 0
    is_right_in_view = yaw > -config.max_far_eye_yaw_degrees
    is_left_in_view = yaw < config.max_far_eye_yaw_degrees
    return EyelidPair(
        _extract_eyelid(prediction.right, localizer, config) if is_right_in_view else None,
        _extract_eyelid(prediction.left, localizer, config) if is_left_in_view else None,
    )


def _extract_eyelid(
    eye: EyePrediction, localizer: EyeLocalizer, config: BlinkConfig
) -> EyelidSample | None:
    is_unreadable = eye.state == "hidden" or is_occluded(localizer, eye.raw_prediction)
    if is_unreadable or eye.confidence < config.min_confidence_probability:
        return None
    openness = eye.raw_prediction.shape.openness
    assert openness is not None
    return EyelidSample(openness, is_closed=eye.state != "open")


@dataclass(slots=True)
class _EyelidState:
    baseline_openness: float | None = None
    """A moving average of the open eye's openness. None until the eye is observed open."""
    ratio: float = 1.0
    """The latest openness divided by the baseline."""
    # The remaining fields summarize the closure in progress.
    min_ratio: float = 1.0
    was_closed: bool = False
    was_unobserved: bool = False

    @property
    def drop(self) -> float:
        """The closure's depth, as a fraction of the baseline."""
        return 1 - self.min_ratio

    def reset_closure(self) -> None:
        self.min_ratio, self.was_closed, self.was_unobserved = 1.0, False, False

    def add_sample(self, sample: EyelidSample | None, config: BlinkConfig) -> None:
        if sample is None:
            self.baseline_openness = None
        elif self.baseline_openness is None and sample.openness >= config.min_baseline_openness:
            self.baseline_openness = sample.openness
        if sample is None or self.baseline_openness is None:
            self.ratio, self.was_unobserved = 1.0, True
            return
        self.ratio = sample.openness / self.baseline_openness
        self.min_ratio = min(self.min_ratio, self.ratio)
        self.was_closed = self.was_closed or sample.is_closed

    def adapt_baseline(self, elapsed_seconds: float, config: BlinkConfig) -> None:
        is_rising = self.ratio > 1
        time_constant = config.baseline_rise_seconds if is_rising else config.baseline_fall_seconds
        gain = -math.expm1(-elapsed_seconds / time_constant)
        self.scale_baseline(1 + gain * (self.ratio - 1), config)

    def scale_baseline(self, factor: float, config: BlinkConfig) -> None:
        if self.baseline_openness is not None:
            scaled_openness = self.baseline_openness * factor
            self.baseline_openness = max(scaled_openness, config.min_baseline_openness)


class BlinkDetector:
    """Finds one track's closures, and classifies each as a blink, a wink or neither.

    A downward gaze is neither, because the eyelids do not meet and they stay lowered.
    """

    def __init__(self, track_id: int, config: BlinkConfig) -> None:
        self._track_id, self._config = track_id, config
        self._right, self._left = _EyelidState(), _EyelidState()
        self._previous_time = -math.inf
        self._closure_start_time: float | None = None

    def update(self, eyelids: EyelidPair, time: float) -> Blink | None:
        """Add one frame's samples, and return the blink or wink that ends at this frame."""
        config, right, left = self._config, self._right, self._left
        elapsed_seconds = time - self._previous_time
        self._previous_time = time
        if self._closure_start_time is None or elapsed_seconds > config.max_frame_gap_seconds:
            self._closure_start_time = None
            right.reset_closure()
            left.reset_closure()
        right.add_sample(eyelids.right, config)
        left.add_sample(eyelids.left, config)

        if self._closure_start_time is not None:
            return self._update_closure(self._closure_start_time, time)
        if min(right.ratio, left.ratio) < config.onset_baseline_ratio:
            self._closure_start_time = time
        else:
            right.adapt_baseline(elapsed_seconds, config)
            left.adapt_baseline(elapsed_seconds, config)
        return None

    def _update_closure(self, start_time: float, time: float) -> Blink | None:
        """End the closure if the eye has reopened, or has stayed half open for too long."""
        config, duration_seconds = self._config, time - start_time
        deeper = min(self._right, self._left, key=lambda eye: (eye.was_unobserved, eye.min_ratio))
        if deeper.ratio - deeper.min_ratio >= config.recovery_drop_fraction * deeper.drop:
            eye = self._classify_closure(deeper, duration_seconds)
            self._end_closure()
            return eye and Blink(id=self._track_id, eye=eye, start=start_time, end=time)
        was_fully_closed = deeper.min_ratio < config.closed_baseline_ratio
        timeout_seconds = config.max_wink_seconds if was_fully_closed else config.max_blink_seconds
        if duration_seconds >= timeout_seconds and deeper.ratio >= config.closed_baseline_ratio:
            self._end_closure()
        return None

    def _end_closure(self) -> None:
        self._closure_start_time = None
        for eye in (self._right, self._left):
            # With the old baseline, an eye that is still lowered would start another closure.
            if eye.ratio < self._config.onset_baseline_ratio:
                eye.scale_baseline(eye.ratio, self._config)

    def _classify_closure(
        self, deeper: _EyelidState, duration_seconds: float
    ) -> Literal["both", "right", "left"] | None:
        """Return the `Blink.eye` of a finished closure, in which `deeper` closed furthest."""
        config = self._config
        if deeper.was_unobserved or deeper.baseline_openness is None:
            return None
        drop_openness = deeper.baseline_openness * deeper.drop
        if (
            duration_seconds < config.min_duration_seconds
            or drop_openness < config.min_drop_openness
        ):
            return None
        shallower = self._left if deeper is self._right else self._right
        if shallower.was_unobserved or shallower.drop < config.max_wink_drop_ratio * deeper.drop:
            is_wink = (
                deeper.was_closed
                and deeper.min_ratio < config.closed_baseline_ratio
                and duration_seconds <= config.max_wink_seconds
            )
            if not is_wink:
                return None
            return "right" if deeper is self._right else "left"
        # A shorter blink may be shallower, because the frames may have missed its lowest point.
        if deeper.min_ratio < config.partial_baseline_ratio:
            max_seconds = (
                config.max_blink_seconds if deeper.was_closed else config.max_partial_seconds
            )
        elif (deeper.min_ratio + shallower.min_ratio) / 2 < config.shallow_baseline_ratio:
            max_seconds = config.max_shallow_seconds
        else:
            return None
        return "both" if duration_seconds <= max_seconds else None
