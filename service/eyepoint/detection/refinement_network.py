"""The face detector's second stage: a network that classifies an ROI and regresses landmarks."""

import math
from collections.abc import Sequence

import cv2

from eyepoint.detection.types import (
    CoarseEyeEstimate,
    EyeStateLogits,
    FaceDetection,
    HeadAttributes,
)
from eyepoint.imaging.geometry import AffineTransform, EyePair
from eyepoint.imaging.pyramid import GrayImage, Pyramid
from eyepoint.models.onnx_model import OnnxModel, get_patch_spec
from eyepoint.models.output_layout import OutputRow
from eyepoint.models.store import ModelStore

_BATCH_SIZE = 32
# Exposure is measured on the patch without this margin at each edge.
_METERING_MARGIN_PERCENT = 30
# A smaller range is sensor noise, so it gets no more gain than this one.
_MIN_RANGE_GRAY_LEVELS = 8

_EYE_OUTPUTS = ("covered", "sunglasses", "closed", "log_error")
"""Each of these has two values: the right eye's, and then the left eye's."""


class RefinementNetwork:
    """Runs the model `verifier` on a roll-aligned patch for each ROI."""

    def __init__(self, store: ModelStore) -> None:
        entry = store.get_entry("verifier")
        self._model = OnnxModel.load(store, "verifier")
        self._patch_spec = get_patch_spec(entry)
        # From the midpoint of the eyes to the patch's center, in eye distances.
        self._center_offset = complex(*entry.offset) if entry.offset else 0j
        self._stored_thresholds = entry.thresholds

        layout = self._model.output_layout
        self._logit_index = layout.get_start("face")
        self._read_pose = layout.create_value_reader("yaw", "pitch", "log_span")
        self._read_landmarks = layout.create_point_reader(
            "right_eye", "left_eye", "nose", "mouth_right", "mouth_left"
        )
        self._read_right_eye = layout.create_value_reader(*_EYE_OUTPUTS, index=0)
        self._read_left_eye = layout.create_value_reader(*_EYE_OUTPUTS, index=1)

    def predict_faces(
        self,
        pyramid: Pyramid,
        rois: Sequence[EyePair],
        min_logit: float = -math.inf,
        underexposure_level: float = 0,
    ) -> list[FaceDetection]:
        """Return the prediction for each of `rois` whose logit exceeds `min_logit`, in order.

        A patch whose center is entirely darker than the gray level `underexposure_level` has its
        exposure normalized first.
        """
        faces = []
        for batch_start in range(0, len(rois), _BATCH_SIZE):
            batch = rois[batch_start : batch_start + _BATCH_SIZE]
            transforms = [
                self._patch_spec.build_transform(roi, self._center_offset) for roi in batch
            ]
            patches = pyramid.warp_patches(transforms, self._patch_spec)
            if underexposure_level:
                for patch in patches[:, 0]:
                    self._normalize_exposure(patch, underexposure_level)
            rows = self._model.run_rows(patches)
            for row, transform, roi in zip(rows, transforms, batch, strict=True):
                if row[self._logit_index] > min_logit:
                    faces.append(self._decode_face(row, transform, roi))
        return faces

    def _decode_face(
        self, row: OutputRow, transform: AffineTransform, roi: EyePair
    ) -> FaceDetection:
        """Convert one patch's outputs to image pixels, which `transform` maps the patch to."""
        yaw, pitch, log_eye_distance = self._read_pose(row)
        right_eye, left_eye, nose, mouth_right, mouth_left = self._read_landmarks(row, transform)
        frontal_eye_distance = None
        if log_eye_distance is not None:
            frontal_eye_distance = math.exp(log_eye_distance) * abs(transform.x_basis)
        return FaceDetection(
            row[self._logit_index],
            EyePair(right_eye, left_eye),
            frontal_eye_distance,
            _build_eye_estimate(*self._read_right_eye(row)),
            _build_eye_estimate(*self._read_left_eye(row)),
            HeadAttributes(yaw, pitch, nose, mouth_right, mouth_left),
            roi,
        )

    def _normalize_exposure(self, patch: GrayImage, underexposure_level: float) -> None:
        """Stretch the gray levels of a square `patch` in place, if its center is underexposed.

        Only the center is measured, because the contrast of a bright background would otherwise
        dominate that of a backlit face.
        """
        margin = len(patch) * _METERING_MARGIN_PERCENT // 100
        min_level, max_level, _, _ = cv2.minMaxLoc(patch[margin:-margin, margin:-margin])
        if max_level < underexposure_level:
            # The range and the maximum of the center's gray levels after normalization.
            target_range = self._stored_thresholds["metered_range"]
            target_max_level = self._stored_thresholds["metered_lightest"]
            gain = target_range / max(max_level - min_level, _MIN_RANGE_GRAY_LEVELS)
            bias = target_max_level - gain * max_level
            cv2.addWeighted(patch, gain, patch, 0, bias, patch)  # This saturates at 0 and 255.


def _build_eye_estimate(
    occluded: float, sunglasses: float | None, closed: float | None, log_error: float
) -> CoarseEyeEstimate:
    return CoarseEyeEstimate(EyeStateLogits(occluded, sunglasses, closed), log_error)
