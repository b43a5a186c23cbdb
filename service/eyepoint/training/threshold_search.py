"""Searches for the face detector's thresholds, and fits its confidence, on the calibration split.

The search is coordinate descent over a grid. Its cost is a weighted sum of the miss rate, the false
positive rate and the computation per image. Thresholds are identified by their manifest keys.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from eyepoint.datasets import corruptions, metrics, mosaics
from eyepoint.datasets.dataset import Dataset, FaceSample
from eyepoint.detection.config import Thresholds
from eyepoint.detection.detector import FaceDetector
from eyepoint.detection.proposal_network import Proposal, ProposalNetwork
from eyepoint.detection.refinement_network import RefinementNetwork
from eyepoint.detection.scales import Tile
from eyepoint.detection.types import FaceDetection
from eyepoint.imaging.geometry import AffineTransform, EyePair
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.localization.confidence import compute_face_features
from eyepoint.models.store import ModelStore
from eyepoint.training.calibration import fit_logistic_regression

SEARCH_GRID: dict[str, tuple[float, ...]] = {
    "accepted": (3, 3.5, 5),  # A split has too few negative images to justify a lower logit.
    "accepted_in_harder_pass": (4, 4.5, 6),
    "sure": (4, 6, 8),
    "proposed": (-1.5, -1),  # A higher logit misses small faces next to large ones.
    "proposed_in_harder_pass": (-1.5, -0.75),
    "likely": (-0.5, 0, 0.5),
    "largest_weak": (1.6, 2.2, 3),
    "worth_a_second_look": (-4, -3, -2.25, -1.5, 0),
    "worth_a_third_look": (-1.5, 0, 2),
    "convincing": (7, 8, 10),
    "settled": (0.1, 0.15, 0.2, 0.3, 0.4),
    "dim": (35, 50, 65),
    "long_shots": (1, 2, 3, 6, 12),
    "turned_tries": (6, 8, 16),
    "worth_reframing": (0, 1, 2),
    "closer_tries": (1, 2, 3, 6, 12),
    "companion_size": (0, 0.1, 0.3),
    "small": (1.5, 2, 2.5, 3, 4),
    "small_alone": (1, 1.25, 1.5, 2),
    "group_zoom": (1.5, 2),
    # The lowest factor that detects faces of half the minimum size, as the API documents.
    "closer_zoom": (1.75,),
    "turned_zoom": (0.9, 1.05, 1.2),
    "cheap_side": (7, 10, 15),
    "usual_area": (250, 500, 1000, 2000, 4000),
    "filling_area": (10, 20, 40, 60, 90),
}
"""The candidate values for each manifest key. The search starts from the middle candidate.

`eyepoint.detection.config.Thresholds` documents what each threshold controls.
"""
_SWEEP_COUNT = 2
# A change must gain more than one face, so that a small split does not decide it by chance.
_MIN_IMPROVEMENT_FACES = 1.5
_MIN_FALLBACK_LOGIT_MARGIN = 1.5
_MIN_PROPOSAL_LOGIT = min(SEARCH_GRID["proposed"] + SEARCH_GRID["proposed_in_harder_pass"])
_CONFIDENCE_FIT_MIN_FACE_LOGIT = -1.0

# The cost is in units of the miss rate.
_FALSE_POSITIVE_RATE_WEIGHT = 3.0
_PROPOSAL_PIXELS_PER_UNIT_COST = 3_000_000
# The proposal network scans this many pixels in the time of one refinement patch.
_PROPOSAL_PIXELS_PER_REFINEMENT = 7000

_MAX_IMAGES_PER_CATEGORY = 400
_MIN_SOURCE_EYE_DISTANCE_PIXELS = 20
_CORRUPTION_PAIRS = (
    (corruptions.downscale_image, corruptions.copy_image),
    (corruptions.rotate_image, corruptions.copy_image),
    (corruptions.tilt_face, corruptions.rotate_image),
    (corruptions.occlude_eye, corruptions.darken_image),
)
_MOSAIC_FACE_COUNT = 12
_MOSAIC_COLUMN_COUNT = 4
_MOSAIC_CELL_PIXELS = 110
_EXIF_ORIENTATIONS = range(1, 9)
_FIRST_TRANSPOSED_ORIENTATION = 5


class _LabeledImage(NamedTuple):
    pyramid: Pyramid
    faces: list[EyePair]
    """Empty for a negative image, which is known to contain no face."""


def search_thresholds(store: ModelStore, dataset: Dataset, seed: int) -> dict[str, float]:
    """Return the values with the lowest cost found, by manifest key."""
    images = list(_iter_labeled_images(dataset, seed))
    objective = _Objective(store, images)
    min_improvement = _MIN_IMPROVEMENT_FACES / sum(len(image.faces) for image in images)
    best_values = {key: grid[len(grid) // 2] for key, grid in SEARCH_GRID.items()}
    best_cost = objective.compute_cost(best_values)
    for key in tqdm([*SEARCH_GRID] * _SWEEP_COUNT, "thresholds", disable=None):
        candidates = [_replace_threshold(best_values, key, value) for value in SEARCH_GRID[key]]
        costs = [objective.compute_cost(candidate) for candidate in candidates]
        if min(costs) < best_cost - min_improvement:
            best_values = candidates[int(np.argmin(costs))]
            best_cost = min(costs)
    # The round trip puts the keys in field order, which the manifest's version hash depends on.
    return Thresholds.from_manifest(best_values).to_manifest()


def _replace_threshold(values: dict[str, float], key: str, value: float) -> dict[str, float]:
    """Return a modified copy, in which the fallback pass stays stricter than the primary pass.

    The split has too few negative images to measure the cost of a permissive fallback pass.
    """
    updated = values | {key: value}
    updated["accepted_in_harder_pass"] = max(
        updated["accepted_in_harder_pass"], updated["accepted"] + _MIN_FALLBACK_LOGIT_MARGIN
    )
    return updated


def fit_face_confidence(store: ModelStore, dataset: Dataset, seed: int) -> dict[str, float]:
    """Return logistic regression weights for the probability that a detection is a face.

    The acceptance thresholds are lowered, so that the detections include false positives. The
    result is empty unless there are both true and false positives.
    """
    detector = FaceDetector.load(store)
    permissive_values = detector.thresholds.to_manifest() | {
        "accepted": _CONFIDENCE_FIT_MIN_FACE_LOGIT,
        "accepted_in_harder_pass": _CONFIDENCE_FIT_MIN_FACE_LOGIT,
    }
    detector = dataclasses.replace(detector, thresholds=Thresholds.from_manifest(permissive_values))
    feature_rows, outcomes = [], []
    for image in _iter_labeled_images(dataset, seed):
        for detection in detector.detect_faces(image.pyramid):
            is_match = any(
                metrics.find_match_index([detection.eyes], eyes) == 0 for eyes in image.faces
            )
            # An unmatched detection in an image of people may be an unlabeled face, so skip it.
            if is_match or not image.faces:
                feature_rows.append(compute_face_features(detection))
                outcomes.append(is_match)
    has_both_classes = any(outcomes) and not all(outcomes)
    return fit_logistic_regression(feature_rows, outcomes) if has_both_classes else {}


class _Objective:
    """Evaluates thresholds on fixed images, with network outputs cached between evaluations."""

    def __init__(self, store: ModelStore, images: Sequence[_LabeledImage]) -> None:
        self._images = images
        self._proposal_network = _CachedProposalNetwork(store, "proposals")
        self._refinement_network = _CachedRefinementNetwork(store)
        self._rotation_network = None
        if "turned" in store.weights:
            self._rotation_network = _CachedProposalNetwork(store, "turned")

    def compute_cost(self, values: dict[str, float]) -> float:
        detector = FaceDetector(
            self._proposal_network,
            self._rotation_network,
            self._refinement_network,
            Thresholds.from_manifest(values),
        )
        initial_pixel_count = self._count_equivalent_pixels()
        error_cost = _compute_error_cost(detector, self._images)
        pixel_count = self._count_equivalent_pixels() - initial_pixel_count
        return error_cost + pixel_count / len(self._images) / _PROPOSAL_PIXELS_PER_UNIT_COST

    def _count_equivalent_pixels(self) -> int:
        """Return the computation requested so far in proposal pixels, a deterministic timer."""
        pixel_count = self._proposal_network.pixel_count
        if self._rotation_network:
            pixel_count += self._rotation_network.pixel_count
        return pixel_count + self._refinement_network.patch_count * _PROPOSAL_PIXELS_PER_REFINEMENT


def _compute_error_cost(detector: FaceDetector, images: Sequence[_LabeledImage]) -> float:
    """Return the miss rate over faces plus the weighted false positive rate over negatives."""
    is_missed, has_false_positive = [], []
    for image in images:
        detected_eyes = [detection.eyes for detection in detector.detect_faces(image.pyramid)]
        is_missed += [metrics.find_match_index(detected_eyes, eyes) is None for eyes in image.faces]
        if not image.faces:
            has_false_positive.append(bool(detected_eyes))
    false_positive_rate = np.mean(has_false_positive) if has_false_positive else 0
    return float(np.mean(is_missed) + _FALSE_POSITIVE_RATE_WEIGHT * false_positive_rate)


def _iter_labeled_images(dataset: Dataset, seed: int) -> Iterator[_LabeledImage]:
    """Yield unmodified images, corrupted faces, mosaics of faces, and negative images."""
    rng = Random(seed)
    yield from _select_unmodified_images(dataset, rng)
    source_faces = _select_source_faces(dataset, rng)
    yield from _iter_corrupted_images(source_faces, rng)
    yield from _iter_mosaics(source_faces, rng)
    yield from _iter_negative_images(dataset)


def _select_unmodified_images(dataset: Dataset, rng: Random) -> list[_LabeledImage]:
    images = [image for image in dataset.images if image.faces]
    rng.shuffle(images)
    images.sort(key=lambda image: len(image.faces) == 1)  # Group images are rare, so come first.
    return [
        _LabeledImage(image.pyramid, [face.eyes for face in image.faces])
        for image in images[:_MAX_IMAGES_PER_CATEGORY]
    ]


def _select_source_faces(dataset: Dataset, rng: Random) -> list[FaceSample]:
    """Prefer faces with much background, because a tight crop is easy at any rotation."""
    faces = [
        face
        for face in dataset.faces
        if abs(face.eyes.eye_vector) >= _MIN_SOURCE_EYE_DISTANCE_PIXELS
    ]
    faces.sort(
        key=lambda face: -face.pyramid.width / face.label.frontal_eye_distance * rng.random()
    )
    return faces[:_MAX_IMAGES_PER_CATEGORY]


def _iter_corrupted_images(faces: list[FaceSample], rng: Random) -> Iterator[_LabeledImage]:
    """Apply the even-numbered and odd-numbered `_CORRUPTION_PAIRS` to alternate faces."""
    for index, face in enumerate(faces):
        for first_corruption, second_corruption in _CORRUPTION_PAIRS[index % 2 :: 2]:
            sample = first_corruption(face.pyramid, face.eyes, rng)
            sample = second_corruption(Pyramid(sample.gray), sample.eyes, rng)
            yield _LabeledImage(Pyramid(sample.gray), [sample.eyes])


def _iter_mosaics(faces: list[FaceSample], rng: Random) -> Iterator[_LabeledImage]:
    for start in range(0, len(faces), _MOSAIC_FACE_COUNT):
        sources = [(face.pyramid, face.eyes) for face in faces[start : start + _MOSAIC_FACE_COUNT]]
        mosaic, eye_pairs = mosaics.build_mosaic(
            sources, _MOSAIC_COLUMN_COUNT, _MOSAIC_CELL_PIXELS, rng
        )
        yield _LabeledImage(Pyramid(mosaic), eye_pairs)


def _iter_negative_images(dataset: Dataset) -> Iterator[_LabeledImage]:
    """Negative images are scarce, so each is reused in up to eight rotations and reflections."""
    variants = [
        (image.pyramid, orientation)
        for orientation in _EXIF_ORIENTATIONS
        for image in dataset.background_images
    ]
    for pyramid, orientation in variants[:_MAX_IMAGES_PER_CATEGORY]:
        width, height = pyramid.width, pyramid.height
        transform = AffineTransform.from_exif_orientation(orientation, width, height)
        if orientation >= _FIRST_TRANSPOSED_ORIENTATION:
            width, height = height, width
        yield _LabeledImage(Pyramid(pyramid.warp_patch(transform, width, height)), faces=[])


class _CachedProposalNetwork(ProposalNetwork):
    """Scans each tile once. `pixel_count` includes cache hits, as inference would run them."""

    def __init__(self, store: ModelStore, model_name: str) -> None:
        super().__init__(store, model_name)
        self._proposal_cache: dict[tuple[Pyramid, Tile], list[Proposal]] = {}
        self.pixel_count = 0

    def scan_tile(self, pyramid: Pyramid, tile: Tile, min_logit: float) -> list[Proposal]:
        self.pixel_count += tile.width * tile.height
        key = (pyramid, tile)
        if key not in self._proposal_cache:
            self._proposal_cache[key] = super().scan_tile(pyramid, tile, _MIN_PROPOSAL_LOGIT)
        return [proposal for proposal in self._proposal_cache[key] if proposal.logit > min_logit]


class _CachedRefinementNetwork(RefinementNetwork):
    """Refines each ROI once. `patch_count` includes cache hits, as inference would run them."""

    def __init__(self, store: ModelStore) -> None:
        super().__init__(store)
        self._detection_cache: dict[tuple[Pyramid, float], dict[EyePair, FaceDetection]] = {}
        self.patch_count = 0

    def predict_faces(
        self,
        pyramid: Pyramid,
        rois: Sequence[EyePair],
        min_logit: float = -math.inf,
        underexposure_level: float = 0,
    ) -> list[FaceDetection]:
        self.patch_count += len(rois)
        detections = self._detection_cache.setdefault((pyramid, underexposure_level), {})
        uncached_rois = [roi for roi in rois if roi not in detections]
        new_detections = super().predict_faces(
            pyramid, uncached_rois, underexposure_level=underexposure_level
        )
        detections.update(zip(uncached_rois, new_detections, strict=True))
        return [detections[roi] for roi in rois if detections[roi].logit > min_logit]
