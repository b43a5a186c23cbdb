"""Peak finding, and the proposals of the bundled rotation network."""

import cmath
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eyepoint.detection.proposal_network import ProposalNetwork, _find_peaks
from eyepoint.detection.scales import QUARTER_ROTATIONS
from eyepoint.imaging.geometry import AffineTransform
from eyepoint.imaging.pyramid import Pyramid
from tests.support import EYES, open_test_image

ASTRONAUT = Pyramid(np.asarray(open_test_image().convert("L")))


@given(st.integers(2, 12), st.integers(2, 12), st.integers(-5, 5), st.integers(0, 2**32))
def test_peaks_match_comparison_with_four_neighbors(row_count, column_count, min_logit, seed):
    # Integer logits make ties between neighbors, and with `min_logit`, common.
    logits = np.random.default_rng(seed).integers(-4, 5, (row_count, column_count))
    logits_by_cell = dict(np.ndenumerate(logits))
    expected = []
    for (row, column), logit in logits_by_cell.items():
        neighbors = [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
        is_maximum = all(logit >= logits_by_cell.get(cell, -math.inf) for cell in neighbors)
        if is_maximum and logit >= min_logit:
            expected.append((row, column))
    assert _find_peaks(logits.astype(np.float32), min_logit) == expected


@pytest.mark.parametrize(
    ("logits", "expected"),
    [
        pytest.param([[3, 2], [0, 0]], [(0, 0)], id="adjacent cell is suppressed"),
        pytest.param([[3, 0], [0, 2]], [(0, 0), (1, 1)], id="diagonal cell is a peak"),
        pytest.param([[2, 2], [0, 0]], [(0, 0), (0, 1)], id="tied cells are both peaks"),
        pytest.param([[0, 1], [0, 0]], [(0, 1)], id="min_logit is inclusive"),
        pytest.param([[0, 0.5], [0, 0]], [], id="maximum is below min_logit"),
    ],
)
def test_peak_edge_cases(logits, expected):
    assert _find_peaks(np.array(logits, np.float32), min_logit=1) == expected


@pytest.mark.parametrize("eye_distance", [32, 54, 76, 98, 120])
@pytest.mark.parametrize("roll_degrees", [-20, -10, 0, 10, 20])
@pytest.mark.parametrize("rotation", QUARTER_ROTATIONS)
def test_rotation_network_proposes_face_at_any_quarter_rotation(
    request, pipeline, rotation, roll_degrees, eye_distance
):
    if (rotation, roll_degrees, eye_distance) in ((1, -10, 32), (1, 20, 32)):
        reason = "The bundled network's best proposal has the wrong size or rotation here."
        request.applymarker(pytest.mark.xfail(reason=reason))
    expected_midpoint = 290 + 230j
    expected_eye_vector = cmath.rect(eye_distance, math.radians(roll_degrees)) * rotation
    x_basis = EYES.eye_vector / expected_eye_vector
    transform = AffineTransform(EYES.midpoint - expected_midpoint * x_basis, x_basis, x_basis * 1j)
    pyramid = Pyramid(ASTRONAUT.warp_patch(transform, 640, 480))

    network: ProposalNetwork = pipeline.detector.rotation_proposal_network
    tiles = network.scale_config.get_tiles(pyramid, min_eye_distance=20)
    best_proposal = next(
        network.propose_per_rotation(pyramid, tiles, min_logit=-1, rotations=QUARTER_ROTATIONS)
    )

    assert best_proposal.rotation == rotation
    assert abs(best_proposal.midpoint - expected_midpoint) < 0.5 * eye_distance
    assert abs(best_proposal.eye_vector / expected_eye_vector - 1) < 0.35
