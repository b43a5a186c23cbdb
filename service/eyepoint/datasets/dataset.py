"""A dataset of decoded images in memory, with a denoised pupil label for each face."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from eyepoint.datasets.eye_states import CLOSED_LID_GAP_EYE_WIDTHS
from eyepoint.datasets.labels import ImageRecord, LabeledFace
from eyepoint.errors import DatasetError
from eyepoint.imaging.geometry import EyePair, Side
from eyepoint.imaging.pyramid import Pyramid

# A rough label whose eye distance is below this fraction of its frontal eye distance is a profile
# view. Its eyes are too close together to define a roll angle, so it is not used.
_MIN_ROUGH_EYE_DISTANCE_RATIO = 0.4

# A source is precise if this percentile of its labels' distances from the model-labelled iris
# centers is below the limit. The labels of an imprecise source do not follow the gaze direction.
_RESIDUAL_PERCENTILE = 90
_MAX_PRECISE_RESIDUAL_EYE_DISTANCES = 0.04
# These are the weights of a human label in its average with the model-labelled iris center.
_PRECISE_HUMAN_BLEND_WEIGHT = 0.65
_IMPRECISE_HUMAN_BLEND_WEIGHT = 0.35
# An iris center that is farther than this from the human label is ignored as an outlier.
_MAX_IRIS_OFFSET_EYE_DISTANCES = 0.15
# An eye counts as fully closed when its lid gap is this far below `CLOSED_LID_GAP_EYE_WIDTHS`.
_CLOSURE_RAMP_EYE_WIDTHS = 0.06

_UNRELIABLE_SAMPLING_WEIGHT = 0.01
_CLOSED_EYE_SAMPLING_FACTOR = 2.0
_PRECISE_HUMAN_SAMPLING_FACTOR = 3.0


@dataclass
class FaceSample:
    """A labeled face and the decoded image that contains it."""

    pyramid: Pyramid
    label: LabeledFace
    eyes: EyePair
    """The labeled pupils, blended with the model-labelled iris centers if the face has both."""
    sampling_weight: float
    """The relative probability that `Dataset.sample_faces` returns this face."""

    @property
    def roi(self) -> EyePair:
        """`eyes` with the same midpoint and roll, separated by the frontal eye distance."""
        return self.eyes.with_eye_distance(self.label.frontal_eye_distance)


@dataclass
class ImageSample:
    """A decoded image, its labels as read, and its faces that have pupil labels."""

    pyramid: Pyramid
    record: ImageRecord
    faces: list[FaceSample]


class Dataset:
    """Decodes the images of `records` and indexes their faces.

    Attributes:
        images: One sample for each record.
        faces: The faces that have pupil labels.
        background_images: The images that contain no face.
        rough_faces: The faces that have only a box and approximate eye positions.
    """

    def __init__(self, records: Sequence[ImageRecord]) -> None:
        blenders_by_source = {
            source: _LabelBlender(
                label for record in records if record.source == source for label in record.faces
            )
            for source in {record.source for record in records}
        }
        self.images: list[ImageSample] = []
        for record in tqdm(records, desc="reading", unit="image", disable=None):
            pyramid = record.load_pyramid()
            blender = blenders_by_source[record.source]
            faces = [
                FaceSample(
                    pyramid,
                    label,
                    blender.blend_eyes(label),
                    blender.compute_sampling_weight(label),
                )
                for label in record.faces
            ]
            self.images.append(ImageSample(pyramid, record, faces))
        self.faces = [face for image in self.images for face in image.faces]
        self.background_images = [image for image in self.images if image.record.is_background]
        self.rough_faces = [
            FaceSample(image.pyramid, label, label.eyes, sampling_weight=1)
            for image in self.images
            for label in (face.rough_label for face in image.record.box_only_faces)
            if label
            and abs(label.eyes.eye_vector)
            > _MIN_ROUGH_EYE_DISTANCE_RATIO * label.frontal_eye_distance
        ]
        if not self.faces:
            raise DatasetError("The dataset has no labeled face in the split that this step uses.")

    def sample_faces(self, count: int, rng: np.random.Generator) -> list[FaceSample]:
        """Draw `count` faces with replacement, in proportion to their `sampling_weight`."""
        cumulative_weights = np.cumsum([face.sampling_weight for face in self.faces])
        indices = np.searchsorted(cumulative_weights, rng.random(count) * cumulative_weights[-1])
        return [self.faces[index] for index in indices]


class _LabelBlender:
    """Averages the pupil labels of one source dataset with its model-labelled iris centers.

    The average of two noisy labels is more accurate than either, provided that the annotator bias
    is removed first. That bias is the median offset of the human labels from the iris centers.
    """

    def __init__(self, faces: Iterable[LabeledFace]) -> None:
        offsets_by_face = [
            [
                (pupil - iris) / face.eyes.eye_vector
                for pupil, iris in zip(face.eyes, irises, strict=True)
            ]
            for face in faces
            if face.is_human_labeled and (irises := _get_iris_centers(face))
        ]
        # The offsets are (faces, 2) complex, in eye distances on the roll-aligned face.
        offsets = np.array(offsets_by_face or [[0j, 0j]])
        bias = np.median(offsets.real, axis=0) + 1j * np.median(offsets.imag, axis=0)
        residual = np.percentile(abs(offsets - bias), _RESIDUAL_PERCENTILE)
        self._annotator_bias = bias
        self._is_precise = residual < _MAX_PRECISE_RESIDUAL_EYE_DISTANCES

    def blend_eyes(self, face: LabeledFace) -> EyePair:
        """Return the denoised pupils of `face`, in image pixels."""
        irises = _get_iris_centers(face)
        if irises is None:
            return face.eyes
        if not face.is_human_labeled:
            human_weight = 0.0
        elif self._is_precise:
            human_weight = _PRECISE_HUMAN_BLEND_WEIGHT
        else:
            human_weight = _IMPRECISE_HUMAN_BLEND_WEIGHT
        max_offset_pixels = _MAX_IRIS_OFFSET_EYE_DISTANCES * abs(face.eyes.eye_vector)
        blended_pupils = []
        for side, pupil, iris, bias in zip(
            Side, face.eyes, irises, self._annotator_bias, strict=True
        ):
            debiased = pupil - complex(bias) * face.eyes.eye_vector
            if face.is_human_labeled and abs(debiased - iris) > max_offset_pixels:
                blended = debiased
            else:
                blended = human_weight * debiased + (1 - human_weight) * iris
            blended_pupils.append(_adjust_for_closed_eye(face, side, blended))
        return EyePair(*blended_pupils)

    def compute_sampling_weight(self, face: LabeledFace) -> float:
        """Return a weight that favors closed eyes, which are rare, and precise human labels."""
        if not face.has_reliable_pupils:
            return _UNRELIABLE_SAMPLING_WEIGHT
        weight = 1.0
        min_lid_gap = min(face.numeric_cells.get(f"mp_{side}_lid_gap", math.inf) for side in Side)
        if min_lid_gap < CLOSED_LID_GAP_EYE_WIDTHS:
            weight *= _CLOSED_EYE_SAMPLING_FACTOR
        if face.is_human_labeled and self._is_precise:
            weight *= _PRECISE_HUMAN_SAMPLING_FACTOR
        return weight


def _get_iris_centers(face: LabeledFace) -> EyePair | None:
    right, left = face.get_point("mp_right"), face.get_point("mp_left")
    return None if right is None or left is None else EyePair(right, left)


def _adjust_for_closed_eye(face: LabeledFace, side: Side, pupil: complex) -> complex:
    """Move `pupil` toward the midpoint of the eyelids, in proportion to the eye's closure.

    The iris of a closed eye is not visible, so the eye's center is defined as that midpoint.
    Without eyelid labels, `pupil` moves only parallel to the line between the eye corners.
    """
    inner, outer = face.get_point(f"mp_{side}_inner"), face.get_point(f"mp_{side}_outer")
    lid_gap = face.numeric_cells.get(f"mp_{side}_lid_gap")
    if inner is None or outer is None or lid_gap is None or inner == outer:
        return pupil
    closure = min(max((CLOSED_LID_GAP_EYE_WIDTHS - lid_gap) / _CLOSURE_RAMP_EYE_WIDTHS, 0.0), 1.0)
    upper, lower = face.get_point(f"mp_{side}_upper"), face.get_point(f"mp_{side}_lower")
    if upper is not None and lower is not None:
        return pupil + closure * ((upper + lower) / 2 - pupil)
    fraction_from_outer = ((pupil - outer) / (inner - outer)).real
    return pupil + closure * (0.5 - fraction_from_outer) * (inner - outer)
