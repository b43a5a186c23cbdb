"""The method `net`: a small CNN that regresses the pupil, eyelids and corners from one patch."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from eyepoint.detection.types import EyeStateLogits
from eyepoint.imaging.geometry import AffineTransform, Side
from eyepoint.imaging.pyramid import GrayImage, Pyramid
from eyepoint.localization.base import EyeLocalizer, EyeRoi, EyeShape, RawEyePrediction
from eyepoint.localization.confidence import compute_sigmoid
from eyepoint.models.manifest import ModelEntry
from eyepoint.models.onnx_model import OnnxModel
from eyepoint.models.output_layout import OutputRow


class CnnLocalizer(EyeLocalizer):
    runs_in_parallel = False

    def __init__(self, model: OnnxModel, entry: ModelEntry) -> None:
        super().__init__(model, entry)
        layout = model.output_layout
        self._read_points = layout.create_point_reader("point", "inner_corner", "outer_corner")
        self._read_scalars = layout.create_value_reader("openness", "iris_radius", "log_error")
        self._read_state_logits = layout.create_value_reader("covered", "sunglasses", "closed")

    def __call__(self, pyramid: Pyramid, rois: Sequence[EyeRoi]) -> list[RawEyePrediction]:
        """Return one prediction for each of `rois`, in order.

        An eye with a high predicted error is predicted again from a patch that is centered on the
        first prediction, and the two predictions are fused.
        """
        # The predicted log error above which an eye is refined. Calibration changes it after the
        # localizer is loaded, so it is read on every call.
        refine_log_error = self.entry.thresholds["unsure"]
        predictions = super().__call__(pyramid, rois)
        refine_indices = [
            index
            for index, prediction in enumerate(predictions)
            if prediction.confidence_features["log_error"] > refine_log_error
        ]
        if refine_indices:
            centered_rois = [
                self._center_roi(rois[index], predictions[index].point) for index in refine_indices
            ]
            second_predictions = super().__call__(pyramid, centered_rois)
            for index, second_prediction in zip(refine_indices, second_predictions, strict=True):
                predictions[index] = _fuse_predictions(predictions[index], second_prediction)
        return predictions

    def _center_roi(self, roi: EyeRoi, point: complex) -> EyeRoi:
        """Return `roi` centered on `point`, and roll-aligned to the eye line through that point."""
        side = Side.LEFT if roi.mirrored else Side.RIGHT
        detection = replace(roi.detection, eyes=roi.detection.eyes.with_eye(side, point))
        right_roi, left_roi = self.build_rois(detection)
        return left_roi if roi.mirrored else right_roi

    def _predict_batch(
        self, patches: GrayImage, transforms: list[AffineTransform], rois: Sequence[EyeRoi]
    ) -> Iterable[RawEyePrediction]:
        rows = self._model.run_rows(patches)
        return map(self._decode_prediction, rows, transforms, rois, strict=True)

    def _decode_prediction(
        self, row: OutputRow, transform: AffineTransform, roi: EyeRoi
    ) -> RawEyePrediction:
        point, inner_corner, outer_corner = self._read_points(row, transform)
        openness, iris_radius, log_error = self._read_scalars(row)
        if openness is not None:
            openness = max(openness, 0)
        if iris_radius is not None:  # Convert it from patch pixels to image pixels.
            iris_radius = max(iris_radius, 0) * abs(transform.x_basis)
        shape = EyeShape(openness, iris_radius, inner_corner, outer_corner)
        state_logits = _fuse_state_logits(
            roi.coarse_estimate.state_logits, *self._read_state_logits(row)
        )
        return RawEyePrediction(point, {"log_error": log_error}, state_logits, shape)


def _fuse_state_logits(
    detector_logits: EyeStateLogits, occluded: float, sunglasses: float | None, closed: float | None
) -> EyeStateLogits:
    """Combine the face detector's logits with those from the eye patch.

    An occluder shows in both patches, so those logits are averaged. The eyelids need the resolution
    of the eye patch, so its `closed` logit takes precedence.
    """
    return EyeStateLogits(
        (detector_logits.occluded + occluded) / 2,
        _average_optional(detector_logits.sunglasses, sunglasses),
        detector_logits.closed if closed is None else closed,
    )


def _fuse_predictions(first: RawEyePrediction, second: RawEyePrediction) -> RawEyePrediction:
    """Average two predictions of one eye, weighting each point by its inverse variance."""
    first_log_error = first.confidence_features["log_error"]
    second_log_error = second.confidence_features["log_error"]
    # This is first_variance / (first_variance + second_variance), as variance = exp(2 * log_error).
    second_weight = compute_sigmoid(2 * (first_log_error - second_log_error))
    point = first.point + second_weight * (second.point - first.point)
    log_error = (first_log_error + second_log_error) / 2
    state_logits = EyeStateLogits(
        (first.state_logits.occluded + second.state_logits.occluded) / 2,
        _average_optional(first.state_logits.sunglasses, second.state_logits.sunglasses),
        _average_optional(first.state_logits.closed, second.state_logits.closed),
    )
    return RawEyePrediction(point, {"log_error": log_error}, state_logits, second.shape)


def _average_optional(first: float | None, second: float | None) -> float | None:
    """Return the mean of the values that are not None, or None if both are."""
    if first is None:
        return second
    if second is None:
        return first
    return (first + second) / 2
