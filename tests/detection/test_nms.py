"""NMS and overlap exclusion, against brute-force definitions that do not use OpenCV."""

import cmath

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eyepoint.detection import nms
from eyepoint.detection.proposal_network import Proposal
from eyepoint.imaging.geometry import FACE_CENTER_OFFSET, EyePair

MAX_IOU = 0.35
SEEDS = st.integers(0, 2**32)


def create_random_proposals(count, max_coordinate, seed):
    """Return proposals of any size and roll, with distinct logits of both signs."""
    rng = np.random.default_rng(seed)
    logits = (rng.permutation(count) - count / 2).tolist()
    midpoints = rng.uniform(-max_coordinate, max_coordinate, (count, 2))
    log_sizes = rng.normal(2.5, 0.8, count)
    rolls = rng.uniform(-np.pi, np.pi, count)
    return [
        Proposal(logit, complex(*midpoint), cmath.exp(complex(log_size, roll)))
        for logit, midpoint, log_size, roll in zip(logits, midpoints, log_sizes, rolls, strict=True)
    ]


def get_center_and_radius(face: Proposal):
    return face.roi.get_point_at(FACE_CENTER_OFFSET), abs(face.eye_vector)


def compute_iou(first, second):
    first_center, first_radius = get_center_and_radius(first)
    second_center, second_radius = get_center_and_radius(second)
    offset = first_center - second_center
    max_overlap = 2 * min(first_radius, second_radius)
    intersection = 1
    for distance in (abs(offset.real), abs(offset.imag)):
        intersection *= min(max(first_radius + second_radius - distance, 0), max_overlap)
    union = (2 * first_radius) ** 2 + (2 * second_radius) ** 2 - intersection
    return intersection / union


@given(st.integers(0, 200), SEEDS)
def test_nms_matches_greedy_pairwise_suppression(count, seed):
    faces = create_random_proposals(count, 80, seed)
    expected = []
    for face in sorted(faces, key=lambda face: face.logit, reverse=True):
        if all(compute_iou(face, stronger_face) <= MAX_IOU for stronger_face in expected):
            expected.append(face)
    assert nms.apply_nms(faces) == expected


@pytest.mark.parametrize(("shift", "expected_count"), [(9.5, 1), (9.8, 2)])
def test_nms_suppresses_only_above_iou_threshold(shift, expected_count):
    """Two squares of side 20 have an IoU of 0.356 at a shift of 9.5, and of 0.342 at 9.8."""
    stronger, weaker = Proposal(-1, 0j, 10 + 0j), Proposal(-2, complex(shift), 10 + 0j)
    assert nms.apply_nms([weaker, stronger]) == [stronger, weaker][:expected_count]


@given(st.integers(0, 200), SEEDS)
def test_overlap_exclusion_matches_pairwise_distances(count, seed):
    faces = create_random_proposals(count, 80, seed)
    circles = [get_center_and_radius(face) for face in faces]

    def is_outside_all_faces(roi: EyePair):
        return all(abs(roi.midpoint - center) > radius for center, radius in circles)

    rois = [proposal.roi for proposal in create_random_proposals(50, 200, seed + 1)]
    assert nms.exclude_overlapping(faces, rois) == [
        roi for roi in rois if is_outside_all_faces(roi)
    ]
