"""Detects abrupt scene changes, so that a track's id does not pass to another face at a cut."""

from typing import NamedTuple

import cv2
import numpy as np

from eyepoint.imaging.pyramid import GrayImage, Pyramid
from eyepoint.tracking.config import SceneCutConfig
from eyepoint.tracking.template_matching import FaceTemplate

_DARK_OFFSET_GRAY_LEVELS = 16  # Limits how much the logarithm amplifies noise in dark pixels.
_LOG_INTENSITY_TABLE = np.log(np.arange(256, dtype=np.float32) + _DARK_OFFSET_GRAY_LEVELS)


class Scene(NamedTuple):
    """The summary of a frame on which the refinement network ran."""

    thumbnail: GrayImage
    changed_fraction: float
    """The fraction of the thumbnail's pixels that differ from the previous scene."""
    abrupt_change_count: int
    """The number of abrupt changes since the first frame."""


class Appearance(NamedTuple):
    """A face and its scene in one frame."""

    scene: Scene
    template: FaceTemplate


def compute_scene(pyramid: Pyramid, previous: Scene | None, config: SceneCutConfig) -> Scene:
    """Summarize a frame and compare it with `previous`, which is None for the first frame."""
    thumbnail = pyramid.create_thumbnail(
        config.thumbnail_width_pixels, config.thumbnail_height_pixels
    )
    if previous is None:
        return Scene(thumbnail, changed_fraction=0.0, abrupt_change_count=0)
    changed_fraction = _compute_changed_fraction(previous.thumbnail, thumbnail, config)
    # A pan changes many pixels in every frame, so the fraction must also rise sharply.
    increase_threshold = min(
        previous.changed_fraction * config.min_increase_ratio,
        previous.changed_fraction + config.min_increase_fraction,
    )
    is_abrupt = changed_fraction > max(config.min_changed_fraction, increase_threshold)
    return Scene(thumbnail, changed_fraction, previous.abrupt_change_count + int(is_abrupt))


def is_cut_between(earlier: Appearance, later: Appearance, config: SceneCutConfig) -> bool:
    """Return True if the scene changed abruptly, and neither it nor the face looks as before.

    A passing hand, a lamp or a camera shake also changes the scene abruptly, but is not a cut.
    """
    if earlier.scene.abrupt_change_count == later.scene.abrupt_change_count:
        return False
    changed_fraction = _compute_changed_fraction(
        earlier.scene.thumbnail, later.scene.thumbnail, config
    )
    if changed_fraction < config.min_changed_fraction:
        return False
    min_correlation = min(
        config.base_face_correlation + changed_fraction, config.sufficient_face_correlation
    )
    return earlier.template.compute_correlation(later.template) <= min_correlation


def _compute_changed_fraction(first: GrayImage, second: GrayImage, config: SceneCutConfig) -> float:
    """Return the fraction of pixels that differ by more than a global change of exposure."""
    if cv2.norm(first, second, cv2.NORM_L1) < config.noise_gray_levels * first.size:
        return 0.0
    log_ratios = np.sort(_LOG_INTENSITY_TABLE[first] - _LOG_INTENSITY_TABLE[second], axis=None)
    median_log_ratio = log_ratios[log_ratios.size // 2]
    is_changed = abs(log_ratios - median_log_ratio) > config.min_change_log_intensity
    return int(np.count_nonzero(is_changed)) / log_ratios.size
