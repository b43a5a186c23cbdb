"""The method `zep`: zero-crossing based encoded projections, scored by a multilayer perceptron.

The sliding-window scan in `papers.zep` runs as one ONNX model, which outputs a map with one score
for each window. This module turns that map into a point.
"""

import math
from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from eyepoint.imaging.geometry import AffineTransform
from eyepoint.imaging.pyramid import GrayImage
from eyepoint.localization.base import EyeLocalizer, EyeRoi, RawEyePrediction

MIN_FRACTION_OF_PEAK = 0.6
"""A window is a candidate only if its score reaches this fraction of the maximum score."""


def find_largest_region(scores: NDArray[np.float32], threshold: float) -> NDArray[np.bool_]:
    """Return a mask of the largest connected region of candidates in a (rows, columns) score map.

    As in the paper, a candidate reaches both `threshold` and `MIN_FRACTION_OF_PEAK` of the maximum.
    If no score reaches `threshold`, only the maximum is a candidate.
    """
    max_score = float(scores.max())
    min_score = min(max(threshold, MIN_FRACTION_OF_PEAK * max_score), max_score)
    is_candidate = scores >= min_score
    label_count, labels = cv2.connectedComponents(is_candidate.view(np.uint8))
    if label_count == 2:  # The background and a single region.
        return is_candidate
    largest_label = np.bincount(labels[is_candidate].astype(np.intp)).argmax()
    region: NDArray[np.bool_] = labels == largest_label
    return region


def compute_centroid(weights: NDArray[np.float32] | NDArray[np.bool_], stride: int) -> complex:
    """Return the centroid of a (rows, columns) map of windows that are `stride` pixels apart.

    The result is in pixels from the center of the top-left window.
    """
    moments = cv2.moments(weights.astype(np.float32, copy=False))
    return complex(moments["m10"], moments["m01"]) / moments["m00"] * stride


class ZepLocalizer(EyeLocalizer):
    batch_size = 2  # The encodings of more patches would not fit in the CPU cache.

    def _predict_batch(
        self, patches: GrayImage, transforms: list[AffineTransform], rois: Sequence[EyeRoi]
    ) -> Iterable[RawEyePrediction]:
        score_maps = self._model(patches)["scores"]
        return map(self._decode_prediction, score_maps, transforms, rois, strict=True)

    def _decode_prediction(
        self, scores: NDArray[np.float32], transform: AffineTransform, roi: EyeRoi
    ) -> RawEyePrediction:
        """Take the score-weighted centroid of the largest region of `scores` as the pupil."""
        min_score = self.entry.thresholds["least_score"]  # The absolute threshold of a candidate.
        region_scores = scores * find_largest_region(scores, min_score)

        # The grid of windows is centered on the patch.
        stride = self.entry.window.stride
        row_count, column_count = scores.shape
        half_grid_size = complex(column_count - 1, row_count - 1) / 2 * stride
        first_window_center = self.patch_spec.center - half_grid_size
        point = transform.to_image(first_window_center + compute_centroid(region_scores, stride))

        region_sum = float(region_scores.sum())
        confidence_features = {
            "log_peak": math.log(float(region_scores.max())),
            "log_mass": math.log(region_sum),
            "share_of_mass": region_sum / float(scores.sum()),
        }
        return RawEyePrediction(point, confidence_features, roi.coarse_estimate.state_logits)
