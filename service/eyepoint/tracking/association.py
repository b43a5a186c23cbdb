"""Greedy matching of observations to tracks, by position and motion. No face is recognized."""

import cmath
import math
from collections.abc import Sequence
from typing import NamedTuple

from eyepoint.detection.types import FaceDetection
from eyepoint.tracking.config import AssociationConfig, TrackerConfig
from eyepoint.tracking.scene_cuts import is_cut_between
from eyepoint.tracking.track import Observation, Track


class _Candidate(NamedTuple):
    """A possible match. The fields are in order of priority, and lower values win."""

    is_tentative: bool
    cost: float
    observation_index: int
    track_index: int


def associate_observations(
    tracks: Sequence[Track], observations: Sequence[Observation], time: float, config: TrackerConfig
) -> list[Track | None]:
    """Return each observation's track, or None. Confirmed tracks match first, by lowest cost."""
    candidates = []
    for track_index, track in enumerate(tracks):
        for observation_index, observation in enumerate(observations):
            cost = _compute_match_cost(track, observation.detection, time, config.association)
            if cost < math.inf and _can_continue_track(track, observation, time, config):
                is_tentative = not track.is_confirmed
                candidates.append(_Candidate(is_tentative, cost, observation_index, track_index))
    matches: list[Track | None] = [None] * len(observations)
    for _, _, observation_index, track_index in sorted(candidates):
        if matches[observation_index] is None and tracks[track_index] not in matches:
            matches[observation_index] = tracks[track_index]
    return matches


def _compute_match_cost(
    track: Track, detection: FaceDetection, time: float, config: AssociationConfig
) -> float:
    """Return the cost in eye distances, or infinity if `detection` is outside a gate.

    The face may have stopped anywhere between its last and its predicted position, so the gate
    applies to the distance from that line segment.
    """
    last_position, eye_distance = track.roi.midpoint, abs(track.roi.eye_vector)
    predicted_shift = track.predict_roi(time).midpoint - last_position
    observed_shift = detection.eyes.midpoint - last_position
    progress = min(max((observed_shift / predicted_shift).real, 0), 1) if predicted_shift else 0
    path_distance = abs(observed_shift - progress * predicted_shift) / eye_distance
    log_size_ratio = abs(math.log(detection.size / eye_distance))

    gate_growth = config.gate_growth_eye_distances_per_second * (time - track.last_seen_time)
    gate = min(config.base_gate_eye_distances + gate_growth, config.max_gate_eye_distances)
    if path_distance > gate or log_size_ratio > config.max_log_size_ratio:
        return math.inf

    roll_change_radians = abs(cmath.phase(detection.eyes.eye_vector / track.roi.eye_vector))
    prediction_error = abs(observed_shift - predicted_shift) / eye_distance
    return (
        path_distance
        + log_size_ratio
        + roll_change_radians
        + config.prediction_error_cost_ratio * prediction_error
        + (0 if track.is_visible else config.lost_penalty_eye_distances)
    )


def _can_continue_track(
    track: Track, observation: Observation, time: float, config: TrackerConfig
) -> bool:
    accepts_low_confidence = (
        track.is_confirmed
        and track.is_visible
        and time - track.last_confident_time < config.lifecycle.low_confidence_timeout_seconds
    )
    if not (observation.is_confident or accepts_low_confidence):
        return False
    return not is_cut_between(track.appearance, observation.appearance, config.scene_cuts)
