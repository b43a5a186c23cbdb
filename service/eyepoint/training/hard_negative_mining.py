"""Collects the proposal network's false positives, which the refinement network must reject."""

import cmath
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from random import Random
from typing import NamedTuple

from tqdm import tqdm

from eyepoint.datasets.dataset import Dataset, ImageSample
from eyepoint.detection.proposal_network import ProposalNetwork
from eyepoint.detection.scales import QUARTER_ROTATIONS
from eyepoint.errors import DatasetError
from eyepoint.imaging.geometry import FACE_CENTER_OFFSET, EyePair
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.runtime.cpus import count_usable_cpus

_MIN_PROPOSAL_LOGIT = -2.2
_MAX_PROPOSALS_PER_SCAN = 12
_SCANS_PER_NEGATIVE_ROTATION = 6
_MAX_POSITIVE_IMAGE_COUNT = 4000
# A scan's minimum eye distance is log-uniform, from one of these to `_SCAN_SCALE_RANGE` times it.
_NEGATIVE_IMAGE_MIN_EYE_DISTANCE_PIXELS = 7.0
_POSITIVE_IMAGE_MIN_EYE_DISTANCE_PIXELS = 12.0
_SCAN_SCALE_RANGE = 4
_MAX_UPRIGHT_ROLL_RADIANS = 1.1

# A proposal within all of these tolerances of a labeled face is not used as a negative.
_MAX_MATCH_SHIFT_EYE_DISTANCES = 0.7
_MIN_MATCH_LOG_SCALE = -0.7
_MAX_MATCH_LOG_SCALE = 0.9
_MAX_MATCH_ROLL_RADIANS = 0.9
# Neither is one inside a face box without eye labels, up to this eye distance.
_MAX_MATCH_EYE_DISTANCE_BOX_HEIGHTS = 1.2


class HardNegative(NamedTuple):
    pyramid: Pyramid
    roi: EyePair
    is_certain: bool
    """False for an upright proposal in an image of people, which may be an unlabeled face."""


class _Scan(NamedTuple):
    image: ImageSample
    rotation: complex
    """A quarter rotation, as a unit complex number."""
    min_eye_distance: float


def mine_hard_negatives(
    dataset: Dataset, proposal_network: ProposalNetwork, rng: Random
) -> list[HardNegative]:
    """Return the proposals that match no labeled face, in random order."""
    scans = _build_scans(dataset, rng)
    with ThreadPoolExecutor(count_usable_cpus()) as executor:
        results = executor.map(partial(_run_scan, proposal_network), scans)
        negatives = list(chain.from_iterable(tqdm(results, "mining", len(scans), disable=None)))
    if not negatives:
        raise DatasetError(
            f"Hard negative mining found no false positives in {len(dataset.images)} images. "
            "Training the verifier needs images that include background."
        )
    rng.shuffle(negatives)
    return negatives


def _build_scans(dataset: Dataset, rng: Random) -> list[_Scan]:
    """Scan images without faces many times, and the others upright and at one other rotation."""
    positive_images = [image for image in dataset.images if not image.record.is_background]
    # Larger images have more background, so they are more likely to be selected.
    positive_images.sort(
        key=lambda image: -image.pyramid.width * image.pyramid.height * rng.random()
    )
    scans = [
        _Scan(image, rotation, _NEGATIVE_IMAGE_MIN_EYE_DISTANCE_PIXELS)
        for image in dataset.background_images
        for rotation in QUARTER_ROTATIONS * _SCANS_PER_NEGATIVE_ROTATION
    ]
    scans += [
        _Scan(image, rotation, _POSITIVE_IMAGE_MIN_EYE_DISTANCE_PIXELS)
        for image in positive_images[:_MAX_POSITIVE_IMAGE_COUNT]
        for rotation in (1, rng.choice(QUARTER_ROTATIONS[1:]))
    ]
    return [
        _Scan(image, rotation, min_eye_distance * _SCAN_SCALE_RANGE ** rng.random())
        for image, rotation, min_eye_distance in scans
    ]


def _run_scan(proposal_network: ProposalNetwork, scan: _Scan) -> list[HardNegative]:
    image = scan.image
    tiles = proposal_network.scale_config.get_tiles(
        image.pyramid, scan.min_eye_distance, scan.rotation
    )
    proposals = proposal_network.propose_faces(image.pyramid, tiles, _MIN_PROPOSAL_LOGIT)
    negatives = []
    for proposal in islice(proposals, _MAX_PROPOSALS_PER_SCAN):
        roi = proposal.roi
        if not _is_near_labeled_face(image, roi):
            is_upright = abs(cmath.phase(roi.eye_vector)) < _MAX_UPRIGHT_ROLL_RADIANS
            is_certain = image.record.is_background or not is_upright
            negatives.append(HardNegative(image.pyramid, roi, is_certain))
    return negatives


def _is_near_labeled_face(image: ImageSample, roi: EyePair) -> bool:
    center = roi.get_point_at(FACE_CENTER_OFFSET)
    eye_distance = abs(roi.eye_vector)
    for face in image.faces:
        shift = abs(center - face.roi.get_point_at(FACE_CENTER_OFFSET))
        log_ratio = cmath.log(roi.eye_vector / face.roi.eye_vector)  # log(scale) + i * roll
        if (
            shift
            < _MAX_MATCH_SHIFT_EYE_DISTANCES * max(eye_distance, face.label.frontal_eye_distance)
            and _MIN_MATCH_LOG_SCALE < log_ratio.real < _MAX_MATCH_LOG_SCALE
            and abs(log_ratio.imag) < _MAX_MATCH_ROLL_RADIANS
        ):
            return True
    boxes = (face.box for face in image.record.box_only_faces)
    return any(
        box.contains_point(center)
        and eye_distance < _MAX_MATCH_EYE_DISTANCE_BOX_HEIGHTS * box.height
        for box in boxes
    )
