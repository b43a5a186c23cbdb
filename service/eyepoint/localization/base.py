"""The interface of an eye localizer, which predicts one point for each ROI of a detected face."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from eyepoint.detection.types import CoarseEyeEstimate, EyeStateLogits, FaceDetection
from eyepoint.imaging.geometry import AffineTransform
from eyepoint.imaging.pyramid import GrayImage, Pyramid
from eyepoint.models.manifest import ModelEntry
from eyepoint.models.onnx_model import OnnxModel, get_patch_spec


@dataclass(slots=True)
class EyeRoi:
    """The region in which to localize one eye or custom landmark, in image pixels."""

    detection: FaceDetection
    center: complex
    """The initial estimate of the point, on which the patch is centered."""
    eye_vector: complex
    """Sets the patch's scale and roll. Its length is the face's frontal eye distance."""
    coarse_estimate: CoarseEyeEstimate
    mirrored: bool
    """True for a left eye, whose patch is mirrored so that one model serves both eyes."""


@dataclass(slots=True)
class EyeShape:
    """An eye's geometry, in image pixels. A value that the model does not predict is None."""

    openness: float | None = None
    """The gap between the eyelids, as a fraction of the eye's width."""
    iris_radius: float | None = None
    inner_corner: complex | None = None
    outer_corner: complex | None = None


@dataclass(slots=True)
class RawEyePrediction:
    """A localizer's output for one ROI, before its confidence and eye state are derived."""

    point: complex
    """The pupil center or landmark, in image pixels."""
    confidence_features: dict[str, float]
    """The method's own inputs to the confidence model, keyed like the manifest's `confidence`."""
    state_logits: EyeStateLogits
    shape: EyeShape = field(default_factory=EyeShape)


class EyeLocalizer(ABC):
    """Warps a roll-aligned patch for each ROI, and runs one model on the patches."""

    batch_size: ClassVar[int] = 16
    """The maximum number of patches in one call of the model."""
    runs_in_parallel: ClassVar[bool] = True
    """Whether half of the eyes go to the thread pool. If False, all run on the calling thread."""

    def __init__(self, model: OnnxModel, entry: ModelEntry) -> None:
        self._model = model
        self.entry = entry
        self.patch_spec = get_patch_spec(entry)

    def build_rois(self, detection: FaceDetection) -> list[EyeRoi]:
        """Return the ROIs of the right eye and the left eye, in that order."""
        right_eye, left_eye = detection.eyes
        eye_vector = detection.eye_vector
        return [
            EyeRoi(detection, right_eye, eye_vector, detection.right, mirrored=False),
            EyeRoi(detection, left_eye, eye_vector, detection.left, mirrored=True),
        ]

    def __call__(self, pyramid: Pyramid, rois: Sequence[EyeRoi]) -> list[RawEyePrediction]:
        """Return one prediction for each of `rois`, in order."""
        predictions: list[RawEyePrediction] = []
        for batch_start in range(0, len(rois), self.batch_size):
            batch = rois[batch_start : batch_start + self.batch_size]
            transforms = [
                self.patch_spec.build_transform_at(
                    roi.center, roi.eye_vector, mirrored=roi.mirrored
                )
                for roi in batch
            ]
            patches = pyramid.warp_patches(transforms, self.patch_spec)
            predictions += self._predict_batch(patches, transforms, batch)
        return predictions

    @abstractmethod
    def _predict_batch(
        self, patches: GrayImage, transforms: list[AffineTransform], rois: Sequence[EyeRoi]
    ) -> Iterable[RawEyePrediction]:
        """Run the model on `patches`, of shape (batch, 1, height, width), and decode its outputs.

        Each of `transforms` maps one patch's pixels to image pixels.
        """
