"""Tracking a face by its template, and damaged frames that arrive while it is tracked."""

import cmath

import cv2
import numpy as np
import pytest
from PIL import Image

from benchmarks import clips
from benchmarks.inputs import encode_image
from eyepoint import Tracker
from eyepoint.datasets.metrics import get_eye_pair
from eyepoint.errors import DamagedImageError
from eyepoint.imaging.geometry import EyePair
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.tracking.config import TemplateConfig
from eyepoint.tracking.template_matching import FaceTemplate
from tests.helpers.videos import FRAME_RATE, render_portrait
from tests.support import EYES

# Fixed draws, because Hypothesis's examples change with any edit to the source.
SMALL_MOTIONS = np.random.default_rng(0).uniform(-0.015, 0.015, (60, 4))
KNOWN_FAILURES = {
    2: pytest.mark.xfail(reason="One Lucas-Kanade step leaves an error just over the bound."),
    55: pytest.mark.xfail(reason="The template rejects this motion, so the network would run."),
}
DAMAGED_FRAME_INDEX = 5
MISSING_BYTE_COUNT = 700


@pytest.fixture(scope="module")
def template():
    return FaceTemplate(Pyramid(render_portrait()), EYES, TemplateConfig())


@pytest.mark.parametrize(
    ("x", "y", "log_scale", "roll_radians"),
    [
        pytest.param(*motion, id=str(index), marks=KNOWN_FAILURES.get(index, ()))
        for index, motion in enumerate(SMALL_MOTIONS)
    ],
)
def test_template_measures_small_motion(template, x, y, log_scale, roll_radians):
    gain = cmath.exp(complex(log_scale, roll_radians))
    shift = EYES.get_point_at(complex(x, y)) - EYES.midpoint * gain
    # OpenCV puts pixel centers at integer coordinates.
    opencv_shift = shift + (gain - 1) * (0.5 + 0.5j)
    matrix = np.array(
        [[gain.real, -gain.imag, opencv_shift.real], [gain.imag, gain.real, opencv_shift.imag]]
    )
    moved_image = cv2.warpAffine(render_portrait(), matrix, (512, 512), flags=cv2.INTER_CUBIC)
    roi = template.find_roi(Pyramid(moved_image), EYES)
    for actual, original in zip(roi, EYES, strict=True):
        expected = original * gain + shift
        error = abs(actual - expected) / abs(EYES.eye_vector)
        assert error < 0.003 + 0.5 * abs(expected - original) / abs(EYES.eye_vector)


def test_template_rejects_a_different_or_distant_face(template):
    distant_roi = EyePair(EYES.right + 8, EYES.left + 8)
    assert template.find_roi(Pyramid(render_portrait("grace_hopper")), EYES) is None
    assert template.find_roi(Pyramid(render_portrait()), distant_roi) is None
    assert template.find_roi(Pyramid(np.zeros((512, 512), np.uint8)), EYES) is None


@pytest.fixture(scope="module")
def jpegs():
    frames = clips.generate_swaying_frames("astronaut", 640, 480, seconds=2)
    return [encode_image(Image.fromarray(rgb)) for rgb in frames]


def test_nose_follows_a_swaying_head(locator, jpegs):
    tracker, errors = Tracker(locator), []
    for index, jpeg in enumerate(jpegs):
        actual = tracker.update(jpeg, index / FRAME_RATE).faces[0]
        expected = locator.locate(jpeg).faces[0]
        errors.append(
            abs(complex(actual.nose.x - expected.nose.x, actual.nose.y - expected.nose.y))
        )
    assert max(errors) < 0.06 * expected.eye_distance


def start_tracker(locator, jpegs):
    """Return a tracker that has processed every frame before `DAMAGED_FRAME_INDEX`."""
    tracker = Tracker(locator)
    for index in range(DAMAGED_FRAME_INDEX):
        tracker.update(jpegs[index], index / FRAME_RATE)
    return tracker


@pytest.fixture(scope="module")
def undamaged_result(locator, jpegs):
    tracker = start_tracker(locator, jpegs)
    return tracker.update(jpegs[DAMAGED_FRAME_INDEX], DAMAGED_FRAME_INDEX / FRAME_RATE)


@pytest.mark.parametrize("relative_offset", np.linspace(0.02, 0.98, 25))
def test_frame_with_missing_bytes_is_rejected_or_gives_the_undamaged_result(
    locator, jpegs, undamaged_result, relative_offset
):
    tracker = start_tracker(locator, jpegs)
    jpeg, time = jpegs[DAMAGED_FRAME_INDEX], DAMAGED_FRAME_INDEX / FRAME_RATE
    offset = round(relative_offset * len(jpeg))
    with pytest.raises(DamagedImageError):
        tracker.update(jpeg[:offset], time)
    try:
        result = tracker.update(jpeg[:offset] + jpeg[offset + MISSING_BYTE_COUNT :], time)
    except DamagedImageError:
        result = tracker.update(jpeg, time)
    assert get_eye_pair(result.faces[0]) == pytest.approx(
        get_eye_pair(undamaged_result.faces[0]), abs=0.1
    )
