"""The face detector's outputs. A value that the loaded model does not predict is None."""

from dataclasses import dataclass

from eyepoint.imaging.geometry import EyePair, SimilarityTransform


@dataclass(slots=True)
class EyeStateLogits:
    """The logits from which an eye's state is classified."""

    occluded: float
    sunglasses: float | None = None
    """Meaningful only if the eye is occluded."""
    closed: float | None = None
    """Meaningful only if the eye is not occluded."""


@dataclass(slots=True)
class CoarseEyeEstimate:
    """What the refinement network predicts about one eye, apart from its position."""

    state_logits: EyeStateLogits
    log_error: float
    """The log of the expected position error, in tenths of the frontal eye distance."""


@dataclass(slots=True)
class HeadAttributes:
    """The head pose in degrees and the landmarks in image pixels, as in `results.Face`."""

    yaw: float | None
    pitch: float | None
    nose: complex | None
    mouth_right: complex | None
    mouth_left: complex | None


@dataclass(slots=True)
class FaceDetection:
    """The refinement network's prediction for one ROI. Positions are in image pixels."""

    logit: float
    eyes: EyePair
    frontal_eye_distance: float | None
    """The eye distance that the head would show from the front."""
    right: CoarseEyeEstimate
    left: CoarseEyeEstimate
    head: HeadAttributes
    initial_roi: EyePair
    """The ROI that the refinement network was run on."""

    @property
    def size(self) -> float:
        """The frontal eye distance, or the eye distance if the model does not predict that."""
        return self.frontal_eye_distance or abs(self.eyes.eye_vector)

    @property
    def roi(self) -> EyePair:
        """The ROI for further patches: the eyes, moved apart to the frontal eye distance.

        The foreshortened eye distance of a head with a large yaw would magnify the patches.
        """
        return (
            self.eyes.with_eye_distance(self.frontal_eye_distance)
            if self.frontal_eye_distance
            else self.eyes
        )

    @property
    def midpoint(self) -> complex:
        """The point halfway between the eyes."""
        return self.eyes.midpoint

    @property
    def eye_vector(self) -> complex:
        """The eye vector of `roi`, computed without building that."""
        eye_vector = self.eyes.left - self.eyes.right
        return (
            eye_vector * (self.frontal_eye_distance / abs(eye_vector))
            if self.frontal_eye_distance
            else eye_vector
        )

    @property
    def roi_shift(self) -> float:
        """The larger of the two eyes' shifts from `initial_roi` to `roi`, in eye distances."""
        right, left = self.roi
        shift_pixels = max(abs(right - self.initial_roi.right), abs(left - self.initial_roi.left))
        return shift_pixels / abs(left - right)

    def with_logit(self, logit: float) -> FaceDetection:
        """Return a copy with another `logit`. This is faster than `dataclasses.replace`."""
        return FaceDetection(
            logit,
            self.eyes,
            self.frontal_eye_distance,
            self.right,
            self.left,
            self.head,
            self.initial_roi,
        )

    def apply_transform(self, transform: SimilarityTransform) -> FaceDetection:
        """Return a copy with `transform` applied to every position and length."""
        map_point = transform.transform_point
        head = HeadAttributes(
            self.head.yaw,
            self.head.pitch,
            self.head.nose and map_point(self.head.nose),
            self.head.mouth_right and map_point(self.head.mouth_right),
            self.head.mouth_left and map_point(self.head.mouth_left),
        )
        eyes = EyePair(map_point(self.eyes.right), map_point(self.eyes.left))
        initial_roi = EyePair(map_point(self.initial_roi.right), map_point(self.initial_roi.left))
        frontal_eye_distance = self.frontal_eye_distance and self.frontal_eye_distance * abs(
            transform.multiplier
        )
        return FaceDetection(
            self.logit, eyes, frontal_eye_distance, self.right, self.left, head, initial_roi
        )
