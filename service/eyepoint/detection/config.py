"""The face detector's thresholds, and the manifest key under which each one is stored."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Self


@dataclass(frozen=True)
class Thresholds:
    """The thresholds in the manifest entry `verifier`. `training.threshold_search` chooses them.

    Each field's `key` is its name in released manifests. The keys and their order are hashed into
    `model_version`, so neither may change. Counts are floats because the manifest stores floats.
    `FaceDetector` describes the passes that are named here.
    """

    min_proposal_logit: float = field(metadata={"key": "proposed"})
    """The minimum logit of a proposal in the primary pass."""

    min_fallback_proposal_logit: float = field(metadata={"key": "proposed_in_harder_pass"})
    """The minimum logit of a proposal in the fallback passes and the group pass."""

    strong_proposal_logit: float = field(metadata={"key": "likely"})
    """A proposal above this logit is strong, and is verified unless a detected face overlaps it.
    Any other proposal is weak."""

    max_weak_size_ratio: float = field(metadata={"key": "largest_weak"})
    """Beside other faces, a weak proposal is verified only if its eye distance is below this
    multiple of `min_eye_distance`."""

    min_refine_logit: float = field(metadata={"key": "worth_a_second_look"})
    """A candidate needs this logit to go from the first refinement iteration to the second.
    An output of the refinement network at or below it is discarded in every iteration."""

    early_accept_logit: float = field(metadata={"key": "sure"})
    """A converged face above this logit is accepted after the first refinement iteration."""

    min_face_logit: float = field(metadata={"key": "accepted"})
    """The logit that a face must exceed in the second or third refinement iteration."""

    min_fallback_face_logit: float = field(metadata={"key": "accepted_in_harder_pass"})
    """Replaces `min_face_logit` in the fallback passes. It is higher, because they run on every
    image without a face and so have more chances of a false positive."""

    high_confidence_logit: float = field(metadata={"key": "convincing"})
    """If no upright face reaches this logit, the rotation pass runs too, and a rotated face above
    it replaces the upright faces. A fallback detection that does not exceed it is reverified."""

    max_converged_shift: float = field(metadata={"key": "settled"})
    """Refinement has converged if `FaceDetection.roi_shift` is below this many eye distances."""

    underexposure_level: float = field(metadata={"key": "dim"})
    """After the first refinement iteration, a patch whose center is entirely darker than this
    gray level has its exposure normalized. 0 disables that."""

    weak_top_k: float = field(metadata={"key": "long_shots"})
    """The number of weak proposals to verify if the first batch of proposals yields no face."""

    rotation_top_k: float = field(metadata={"key": "turned_tries"})
    """The number of proposals that the rotation pass verifies."""

    upscale_top_k: float = field(metadata={"key": "closer_tries"})
    """The number of proposals that the upscaled pass or the intermediate-scale pass verifies."""

    min_weak_size_ratio: float = field(metadata={"key": "companion_size"})
    """Beside other faces, a weak proposal is verified only if its eye distance exceeds this
    fraction of that of the smallest detection or strong proposal."""

    small_face_ratio: float = field(metadata={"key": "small"})
    """Among several faces, one below this multiple of `min_eye_distance` starts the group pass."""

    single_small_face_ratio: float = field(metadata={"key": "small_alone"})
    """Replaces `small_face_ratio` for a single face, which is more often a portrait than a member
    of a group."""

    group_upscale_factor: float = field(metadata={"key": "group_zoom"})
    """The magnification of the group pass, relative to the primary pass."""

    upscale_factor: float = field(metadata={"key": "closer_zoom"})
    """The magnification of the upscaled pass, relative to the primary pass. The intermediate-scale
    pass uses its reciprocal."""

    rotation_scale_factor: float = field(metadata={"key": "turned_zoom"})
    """The magnification of the rotation pass on a large image, relative to the primary pass."""

    rotation_scan_size: float = field(metadata={"key": "cheap_side"})
    """A small image is cheap to scan, so the rotation pass magnifies it until its side is this
    many minimum eye distances long, but by no more than `upscale_factor`."""

    max_prior_area: float = field(metadata={"key": "usual_area"})
    """An image area in squared eye distances of a face. A larger image has more chances of a false
    positive than the thresholds allow for, so the face's odds are divided by the area ratio."""

    min_prior_area: float = field(metadata={"key": "filling_area"})
    """An image area in squared eye distances of a face. The face nearly fills a smaller image, so
    its odds are multiplied by the area ratio."""

    min_second_refine_logit: float = field(metadata={"key": "worth_a_third_look"})
    """A candidate needs this logit to go from the second refinement iteration to the third.
    The ROI of an occluded face may improve only a little in each iteration."""

    min_redetect_logit: float = field(default=1, metadata={"key": "worth_reframing"})
    """If the rotation pass verifies no face but its best proposal exceeds this logit, the upright
    network proposes new ROIs. A store that was trained without the model `turned` lacks the key."""

    @classmethod
    def from_manifest(cls, values: Mapping[str, float]) -> Self:
        """Build the thresholds from a mapping of manifest keys. Unrelated keys are ignored.

        Raises ValueError if `values` lacks the key of a field that has no default.
        """
        arguments, missing_keys = {}, []
        for threshold in fields(cls):
            key = threshold.metadata["key"]
            if key in values:
                arguments[threshold.name] = values[key]
            elif threshold.default is MISSING:
                missing_keys.append(key)
        if missing_keys:
            raise ValueError(f"The detector's thresholds lack the required keys {missing_keys}.")
        return cls(**arguments)

    def to_manifest(self) -> dict[str, float]:
        """Return the thresholds by manifest key."""
        return {
            threshold.metadata["key"]: getattr(self, threshold.name) for threshold in fields(self)
        }
