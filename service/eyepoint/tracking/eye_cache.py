"""Reuses a face's eye prediction while the pixels of its eyes do not change.

Without the cache, a frame takes about 1.2 times as long on ZJU, and 1.6 times with a fixed gaze.
"""

import cv2

from eyepoint.detection.types import FaceDetection
from eyepoint.imaging.geometry import EyePair, PatchSpec, SimilarityTransform
from eyepoint.imaging.pyramid import GrayImage, Pyramid
from eyepoint.localization.analyzer import EyePrediction, FacePrediction
from eyepoint.localization.base import EyeShape, RawEyePrediction
from eyepoint.tracking.config import EyeCacheConfig


def extract_eye_patch(pyramid: Pyramid, roi: EyePair, config: EyeCacheConfig) -> GrayImage:
    """Return a small roll-aligned patch that contains both eyes of the face at `roi`."""
    spec = PatchSpec(config.width_pixels, config.height_pixels, config.eye_distance_pixels)
    return pyramid.warp_patch_fast(spec.build_transform(roi, 0), spec.width, spec.height)


class EyeCacheEntry:
    """A prediction without landmarks, and the ROI and eye patch of the frame that it is from."""

    def __init__(
        self, prediction: FacePrediction, roi: EyePair, eye_patch: GrayImage, config: EyeCacheConfig
    ) -> None:
        self._prediction, self._roi, self._eye_patch = prediction, roi, eye_patch
        min_gray, max_gray, _, _ = cv2.minMaxLoc(eye_patch)
        self._max_change_gray_levels = config.max_change_contrast_ratio * (max_gray - min_gray)

    def is_valid_for(self, eye_patch: GrayImage) -> bool:
        """Return True if no pixel of `eye_patch` differs from the cached one by more than noise."""
        return cv2.norm(self._eye_patch, eye_patch, cv2.NORM_INF) < self._max_change_gray_levels

    def transform_prediction(self, detection: FaceDetection, roi: EyePair) -> FacePrediction:
        """Return the cached prediction, moved to a later frame's `detection` and `roi`."""
        transform, cached = SimilarityTransform.from_eye_pairs(self._roi, roi), self._prediction
        right = _transform_eye(cached.right, transform)
        left = _transform_eye(cached.left, transform)
        return FacePrediction(detection, cached.confidence, right, left, {})


def _transform_eye(eye: EyePrediction, transform: SimilarityTransform) -> EyePrediction:
    raw, shape = eye.raw_prediction, eye.raw_prediction.shape
    transformed_shape = EyeShape(
        shape.openness,
        shape.iris_radius and shape.iris_radius * abs(transform.multiplier),
        shape.inner_corner and transform.transform_point(shape.inner_corner),
        shape.outer_corner and transform.transform_point(shape.outer_corner),
    )
    transformed = RawEyePrediction(
        transform.transform_point(raw.point),
        raw.confidence_features,
        raw.state_logits,
        transformed_shape,
    )
    return EyePrediction(transformed, eye.confidence, eye.state)
