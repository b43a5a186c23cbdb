"""The tracker's tuned parameters. `make accuracy` and tests/tracking measure their effect."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class LifecycleConfig:
    """When a track is kept and reported."""

    lost_timeout_seconds: float = 1.8
    """A track that is not seen for this long is deleted. A longer frame gap resets the tracker."""
    low_confidence_timeout_seconds: float = 3.0
    """For this long, detections below the detector's threshold may continue a visible track."""
    replacement_size_ratio: float = 1.3
    """Under `max_faces`, a face must be this much larger than a reported face to replace it."""


@dataclass(frozen=True, slots=True)
class MotionConfig:
    """The constant-velocity motion model."""

    velocity_time_constant_seconds: float = 0.15
    """The time constant of the velocity's exponential moving average."""
    max_extrapolation_seconds: float = 1.0
    """A lost track's predicted position stops moving after this long."""
    max_damped_shift_eye_distances: float = 0.05
    """A correction by the refinement network up to this size is halved in the next ROI."""


@dataclass(frozen=True, slots=True)
class AssociationConfig:
    """The gates and the cost of matching a detection to a track."""

    base_gate_eye_distances: float = 0.8
    """The maximum distance from a track's predicted path when no time has passed."""
    gate_growth_eye_distances_per_second: float = 5.0
    """The rate at which that gate widens while the track is not seen."""
    max_gate_eye_distances: float = 2.0
    """The widest gate, which is less than the distance between two adjacent heads."""
    max_log_size_ratio: float = 0.45
    """The maximum change of face size, as the natural logarithm of the ratio."""
    lost_penalty_eye_distances: float = 0.5
    """The cost that is added for a track that was not visible in the previous frame."""
    prediction_error_cost_ratio: float = 0.3
    """The cost of distance from the predicted position, relative to distance from the path."""


@dataclass(frozen=True, slots=True)
class ScanConfig:
    """The incremental scan for new faces."""

    max_latency_seconds: float = 0.44
    """The target time from a face's appearance to its first report."""
    min_cycle_seconds: float = 0.1
    """The shortest scan cycle, which applies at low frame rates."""
    min_frame_interval_seconds: float = 1 / 120
    """Each frame advances the scan by at least this much, even if the timestamps are equal."""
    tile_side_pixels: int = 256
    """The maximum side of a tile, in the proposal network's input pixels."""
    small_tile_area_pixels: int = 4096
    """A tile up to this area joins the previous tile's frame, which is already grayscale."""


@dataclass(frozen=True, slots=True)
class TemplateConfig:
    """The face templates, which replace the refinement network while a face looks the same."""

    side_pixels: int = 20
    """The side of the square template."""
    eye_distance_pixels: float = 10
    """The eye distance in the template."""
    max_age_seconds: float = 0.95
    """The longest time between two verifications of a track by the refinement network."""
    max_age_while_lost_seconds: float = 0.08
    """The same limit while any track is lost, since only verification searches for that track."""
    max_residual_contrast_ratio: float = 0.03
    """The maximum RMS residual over the gray range. A shift of 0.02 eye distances adds as much."""
    max_motion_eye_distances: float = 0.06
    """The largest motion for which the linear approximation of Lucas-Kanade holds."""
    half_penalty_correlation: float = 0.14
    """Subtracted from a half template's correlation, since halves of different faces match more."""


@dataclass(frozen=True, slots=True)
class EyeCacheConfig:
    """The roll-aligned patch of both eyes that decides whether a cached prediction is valid."""

    width_pixels: int = 32
    """The patch's width."""
    height_pixels: int = 8
    """The patch's height."""
    eye_distance_pixels: float = 20
    """The eye distance in the patch."""
    max_change_contrast_ratio: float = 0.05
    """A pixel's maximum change over the gray range: an iris shift of about 0.005 eye distances."""


@dataclass(frozen=True, slots=True)
class SceneCutConfig:
    """The detection of abrupt scene changes, and the appearance test that follows one."""

    thumbnail_width_pixels: int = 16
    """The width of the thumbnail that represents a frame."""
    thumbnail_height_pixels: int = 12
    """The height of that thumbnail."""
    noise_gray_levels: float = 1
    """Two thumbnails whose mean absolute difference is below this are equal."""
    min_change_log_intensity: float = 0.1
    """A pixel has changed if it differs by more than this, after exposure compensation."""
    min_changed_fraction: float = 0.1
    """More than this fraction of the pixels change in an abrupt scene change."""
    min_increase_ratio: float = 3.0
    """A change is abrupt if the changed fraction is this many times the previous one."""
    min_increase_fraction: float = 0.2
    """A change is also abrupt if the changed fraction exceeds the previous one by this much."""
    base_face_correlation: float = 0.55
    """After a scene change, a face must match its template by this plus the changed fraction."""
    sufficient_face_correlation: float = 0.82
    """A face that matches its template by more than this is the same face in any scene."""


@dataclass(frozen=True, slots=True)
class FilterConfig:
    """The adaptive filter. Its reset threshold is the smallest step that counts as motion."""

    time_constant_seconds: float = 0.8
    """The time over which a stationary point is averaged."""
    initial_threshold_eye_distances: float = 0.012
    """The reset threshold before it has adapted to the noise."""
    min_threshold_eye_distances: float = 0.008
    """The lowest reset threshold, which is a saccade of about 2.5 degrees."""
    max_threshold_eye_distances: float = 0.025
    """The highest reset threshold."""
    median_acceleration_thresholds: float = 0.3
    """The threshold adapts until the median second difference is this multiple of it."""
    adaptation_ratio_per_frame: float = 1.04
    """The factor by which the threshold rises or falls in each frame."""
    noise_drift_thresholds: float = 0.8
    """A drift below this multiple of the threshold is noise, and is averaged."""
    motion_drift_thresholds: float = 1.9
    """A drift above this multiple of the threshold is motion, and resets the filter."""
    drift_retention_fraction: float = 0.5
    """The part of the uncorrected drift that carries over, so that a small lasting one adds up."""
    degrees_per_eye_distance: float = 150.0
    """The head rotation that is about as noisy as a translation of one eye distance."""


@dataclass(frozen=True, slots=True)
class BlinkConfig:
    """The blink rule, tuned on ZJU Eyeblink. A `baseline_ratio` is openness over its baseline."""

    min_confidence_probability: float = 0.15
    """An eye with a lower confidence is ignored, since the localizer may not be on an eye."""
    max_far_eye_yaw_degrees: float = 50
    """Beyond this yaw the far eye is ignored, since its openness is unreliable."""
    baseline_rise_seconds: float = 0.25
    """The time constant of the baseline while the openness is above it."""
    baseline_fall_seconds: float = 0.6
    """The time constant of the baseline while the openness is below it."""
    min_baseline_openness: float = 0.1
    """The lowest baseline, so that a long closure does not become the baseline."""
    min_drop_openness: float = 0.06
    """The smallest drop in a blink. A lowered eyelid fluctuates by less."""
    onset_baseline_ratio: float = 0.8
    """A closure starts when either eye falls below this."""
    shallow_baseline_ratio: float = 0.74
    """In a shallow blink, the mean of both eyes falls below this."""
    partial_baseline_ratio: float = 0.62
    """In a partial blink, one eye falls below this."""
    closed_baseline_ratio: float = 0.36
    """An eye below this is fully closed."""
    recovery_drop_fraction: float = 0.55
    """A closure ends when the eye has regained this fraction of its drop."""
    max_wink_drop_ratio: float = 0.45
    """In a wink, the open eye's drop is less than this multiple of the closed eye's drop."""
    min_duration_seconds: float = 0.03
    """A shorter closure is noise."""
    max_shallow_seconds: float = 0.21
    """The longest shallow blink."""
    max_partial_seconds: float = 0.31
    """The longest partial blink."""
    max_blink_seconds: float = 0.51
    """The longest blink in which the network classifies an eye as closed."""
    max_wink_seconds: float = 1.2
    """The longest wink."""
    max_frame_gap_seconds: float = 0.35
    """A longer gap between two samples discards the closure in progress."""


@dataclass(frozen=True, slots=True)
class TrackerConfig:
    lifecycle: LifecycleConfig = LifecycleConfig()
    motion: MotionConfig = MotionConfig()
    association: AssociationConfig = AssociationConfig()
    scan: ScanConfig = ScanConfig()
    template: TemplateConfig = TemplateConfig()
    eye_cache: EyeCacheConfig = EyeCacheConfig()
    scene_cuts: SceneCutConfig = SceneCutConfig()
    filter: FilterConfig = FilterConfig()
    blinks: BlinkConfig = BlinkConfig()
