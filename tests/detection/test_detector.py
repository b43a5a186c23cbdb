"""The face detector's scale pyramid, fallback passes and verification of proposals."""

import math
from itertools import pairwise
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import inputs
from eyepoint.datasets import corruptions
from eyepoint.datasets.metrics import compute_eye_errors, find_match_index
from eyepoint.detection.detector import FaceDetector
from eyepoint.detection.proposal_network import Proposal
from eyepoint.imaging.geometry import EyePair
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.models.store import ModelStore, get_bundled_store_path
from tests.support import EYES, open_test_image

ASTRONAUT = Pyramid(np.asarray(open_test_image().convert("L")))
ASTRONAUT_CENTER = 256 + 256j


@pytest.fixture(scope="module")
def detector(pipeline):
    return pipeline.detector


@pytest.fixture(scope="module")
def detector_without_rotation_network():
    store = ModelStore.read(get_bundled_store_path())
    del store.weights["turned"], store.manifest.models["turned"]
    return FaceDetector.load(store)


def detect_eye_pairs(detector: FaceDetector, gray):
    return [face.eyes for face in detector.detect_faces(Pyramid(gray))]


def disable_nearby_proposals(monkeypatch):
    monkeypatch.setattr(FaceDetector, FaceDetector.propose_nearby_rois.__name__, lambda *_: [])


@given(st.integers(30, 9000), st.floats(8, 200))
def test_levels_cover_every_face_size_with_no_redundant_level(
    detector: FaceDetector, shorter_side, min_eye_distance
):
    config = detector.proposal_network.scale_config
    max_eye_distance = 0.75 * shorter_side
    scales = config.compute_level_scales(shorter_side, min_eye_distance)
    sizes = [scale * config.patch_spec.eye_distance for scale in scales]
    if min_eye_distance > max_eye_distance:
        assert sizes == []
        return
    # The bundled model's levels are 3 to 4 times apart, and each covers a size ratio of 4.6.
    assert sizes[0] == pytest.approx(min_eye_distance)
    assert all(2.99 < coarser / finer < 4.01 for finer, coarser in pairwise(sizes))
    assert sizes[-1] * 4.6 > max_eye_distance * 0.999
    max_size_with_one_level_fewer = min_eye_distance * 4 ** (len(sizes) - 2) * 4.6
    assert len(sizes) == 1 or max_size_with_one_level_fewer <= max_eye_distance * 1.001


@pytest.mark.parametrize("size", [(384, 286), (640, 480), (1280, 720)])
def test_detector_rejects_fur_texture(locator, size):
    """The benchmark relies on these images to time the case with no face."""
    assert [
        locator.locate(jpeg).faces for jpeg in inputs.create_jpegs(*size, inputs.NO_FACE_NAMES)
    ] == [[], []]


@pytest.mark.parametrize("quarter_count", [1, 2, 3])
def test_rotated_face_is_detected_with_or_without_rotation_network(
    detector, detector_without_rotation_network, quarter_count
):
    gray = np.ascontiguousarray(np.rot90(ASTRONAUT.stored_pixels, -quarter_count))
    rotation = 1j**quarter_count
    expected = EyePair(*((eye - ASTRONAUT_CENTER) * rotation + ASTRONAUT_CENTER for eye in EYES))
    for tested_detector in (detector, detector_without_rotation_network):
        assert max(compute_eye_errors(detect_eye_pairs(tested_detector, gray), expected)) < 0.1


def test_fallback_passes_scan_only_upright_tiles(detector: FaceDetector):
    passes = detector.iter_fallback_passes(ASTRONAUT, 20)
    assert {tile.rotation for fallback_pass in passes for tile in fallback_pass.tiles} == {1}


def test_rotation_pass_keeps_low_confidence_upright_faces(detector: FaceDetector):
    """The rotation network also proposes upright faces, which must not replace the primary ones."""
    pyramid = Pyramid(np.asarray(inputs.create_face_grid(3, 2).convert("L")))
    faces = detector.detect_faces(pyramid)
    low_logit = detector.thresholds.high_confidence_logit - 1
    low_confidence_faces = [face.with_logit(low_logit) for face in faces]

    class LowConfidenceDetector(FaceDetector):
        def _verify_proposals(self, pyramid, proposals, known_faces, min_eye_distance=math.inf):
            if not known_faces:  # This is the primary pass.
                return low_confidence_faces
            return super()._verify_proposals(pyramid, proposals, known_faces, min_eye_distance)

    assert len(faces) == 6
    assert LowConfidenceDetector(**vars(detector)).detect_faces(pyramid) == low_confidence_faces


@pytest.mark.parametrize("has_rotation_network", [True, False])
def test_face_missed_at_primary_scales_is_detected_at_intermediate_scales(
    detector, detector_without_rotation_network, monkeypatch, has_rotation_network
):
    if not has_rotation_network:
        detector = detector_without_rotation_network
    rng = Random(127)
    sample = corruptions.occlude_eye(ASTRONAUT, EYES, rng)
    sample = corruptions.occlude_eye(Pyramid(sample.gray), sample.eyes, rng)
    assert find_match_index(detect_eye_pairs(detector, sample.gray), sample.eyes) == 0
    disable_nearby_proposals(monkeypatch)
    assert find_match_index(detect_eye_pairs(detector, sample.gray), sample.eyes) == 0
    monkeypatch.setattr(FaceDetector, "_get_intermediate_tiles", lambda *_: ())
    assert detect_eye_pairs(detector, sample.gray) == []


def test_rotated_occluded_face_is_detected_by_nearby_proposals(detector, monkeypatch):
    rng = Random(113)
    sample = corruptions.occlude_eye(ASTRONAUT, EYES, rng)
    for apply_corruption in (corruptions.occlude_eye, corruptions.rotate_image):
        sample = apply_corruption(Pyramid(sample.gray), sample.eyes, rng)
    assert find_match_index(detect_eye_pairs(detector, sample.gray), sample.eyes) == 0
    disable_nearby_proposals(monkeypatch)
    assert detect_eye_pairs(detector, sample.gray) == []


def test_upscaled_pass_top_k_grows_with_image_area(detector: FaceDetector):
    def get_top_k(image_size):
        blank = Pyramid(np.zeros((2, 2), np.uint8), image_size)
        _, upscaled_pass, *_ = detector.iter_fallback_passes(blank, 40)
        return upscaled_pass.top_k

    assert get_top_k((640, 480)) == detector.thresholds.upscale_top_k
    assert get_top_k((4000, 3000)) == pytest.approx(4 * get_top_k((2000, 1500)))


@pytest.mark.parametrize("logit", [1, -0.5])
def test_false_top_proposal_does_not_suppress_overlapped_face(detector, logit):
    false_positive = Proposal(5, EYES.midpoint + 60j, 5 * EYES.eye_vector)
    true_positive = Proposal(logit, EYES.midpoint, EYES.eye_vector)
    (face,) = detector._verify_proposals(  # noqa: SLF001
        ASTRONAUT, [false_positive, true_positive], known_faces=[], min_eye_distance=20
    )
    assert find_match_index([face.eyes], EYES) == 0


@pytest.mark.parametrize("frontal_eye_distance", [None, 60])
def test_detection_midpoint_and_eye_vector_match_its_roi(
    detector: FaceDetector, frontal_eye_distance
):
    (face,) = detector.detect_faces(ASTRONAUT)
    face.frontal_eye_distance = frontal_eye_distance
    assert (face.midpoint, face.eye_vector) == pytest.approx(
        (face.roi.midpoint, face.roi.eye_vector)
    )


@pytest.mark.parametrize("quarter_count", [1, 2, 3])
def test_group_pass_detects_small_faces_in_rotated_image(locator, quarter_count):
    group = inputs.load_test_image("coffee", 640, 480, 0)
    group.paste(inputs.create_face_grid(2, 1), (40, 40))
    group.paste(
        inputs.create_face_grid(3, 1).resize((144, 48)), (400, 300)
    )  # The eye distance is 13 px.
    upright = np.asarray(group.convert("L"))
    rotated = np.rot90(upright, quarter_count)
    assert len(locator.locate(rotated).faces) == len(locator.locate(upright).faces) == 5
