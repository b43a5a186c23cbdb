"""The method `ipd`: the inner product detector. The steps in `papers.ipd` run as one ONNX model."""

import math
from collections.abc import Iterable, Sequence

from eyepoint.detection.types import CoarseEyeEstimate, EyeStateLogits, FaceDetection
from eyepoint.imaging.geometry import AffineTransform
from eyepoint.imaging.pyramid import GrayImage
from eyepoint.localization.base import EyeLocalizer, EyeRoi, RawEyePrediction
from eyepoint.models.manifest import ModelEntry
from eyepoint.models.onnx_model import OnnxModel
from eyepoint.models.output_layout import OutputRow


class IpdLocalizer(EyeLocalizer):
    def __init__(self, model: OnnxModel, entry: ModelEntry) -> None:
        super().__init__(model, entry)
        self._read_point = model.output_layout.create_point_reader("point")
        self._read_scores = model.output_layout.create_value_reader("score", "lead")

    def _predict_batch(
        self, patches: GrayImage, transforms: list[AffineTransform], rois: Sequence[EyeRoi]
    ) -> Iterable[RawEyePrediction]:
        rows = self._model.run_rows(patches)
        return map(self._decode_prediction, rows, transforms, rois, strict=True)

    def _decode_prediction(
        self, row: OutputRow, transform: AffineTransform, roi: EyeRoi
    ) -> RawEyePrediction:
        (point,) = self._read_point(row, transform)
        # The margin is that of the peak's score over the best score outside its neighborhood.
        peak_score, peak_margin = self._read_scores(row)
        confidence_features = {"score": peak_score, "lead": peak_margin}
        return RawEyePrediction(point, confidence_features, roi.coarse_estimate.state_logits)


class LandmarkLocalizer(IpdLocalizer):
    """An inner product detector that was trained on a custom landmark instead of the pupil."""

    def build_rois(self, detection: FaceDetection) -> list[EyeRoi]:
        """Return the landmark's single ROI, at the manifest's `offset` from between the eyes."""
        offset = complex(*self.entry.offset) if self.entry.offset else 0j
        center = detection.eyes.get_point_at(offset)
        # An occluded eye says nothing about another landmark, which therefore counts as visible.
        never_occluded = EyeStateLogits(-math.inf)
        coarse_estimate = CoarseEyeEstimate(never_occluded, detection.right.log_error)
        return [EyeRoi(detection, center, detection.eye_vector, coarse_estimate, mirrored=False)]
