"""The eye cache skips localization while the eyes are still, and follows them when they move."""

import numpy as np
import pytest

from benchmarks import clips, video
from eyepoint import Tracker
from eyepoint.datasets.metrics import get_eye_pair
from eyepoint.pipeline.image_pipeline import Pipeline
from tests.helpers.videos import FRAME_RATE


@pytest.fixture(scope="module")
def swaying_frames():
    return list(clips.generate_swaying_frames("grace_hopper", 640, 480, seconds=2))


@pytest.fixture
def localized_faces(monkeypatch):
    """A list that receives each face that is passed to the eye localizer."""
    faces, localize_eyes = [], Pipeline.localize_eyes

    def record_faces(pipeline, pyramid, detections, method):
        faces.extend(detections)
        return localize_eyes(pipeline, pyramid, detections, method)

    monkeypatch.setattr(Pipeline, "localize_eyes", record_faces)
    return faces


def test_cached_eyes_follow_a_swaying_head(locator, swaying_frames, localized_faces):
    tracker = Tracker(locator)
    tracked_faces = [
        tracker.update(frame, index / FRAME_RATE, channels="rgb").faces[0]
        for index, frame in enumerate(swaying_frames)
    ]
    assert len(localized_faces) < len(swaying_frames) / 2
    for actual, frame in zip(tracked_faces, swaying_frames, strict=True):
        expected = locator.locate(frame, channels="rgb").faces[0]
        assert get_eye_pair(actual) == pytest.approx(
            get_eye_pair(expected), abs=0.02 * expected.eye_distance
        )
        assert actual.left_eye.outer_corner.x == pytest.approx(
            expected.left_eye.outer_corner.x, abs=0.04 * expected.eye_distance
        )


@pytest.mark.parametrize(
    ("channels", "convert_layout"),
    [
        ("rgb", lambda rgb: np.dstack((rgb, np.full_like(rgb[..., 0], 255)))),
        ("bgr", lambda rgb: rgb[..., ::-1]),
        ("rgb", lambda rgb: rgb[:, ::-1].copy()[:, ::-1]),
    ],
    ids=["with alpha", "reversed channels", "negative column stride"],
)
def test_memory_layout_does_not_change_results(locator, swaying_frames, channels, convert_layout):
    reference_tracker, tracker = Tracker(locator), Tracker(locator)
    for index, rgb in enumerate(swaying_frames[:FRAME_RATE]):
        (expected,) = reference_tracker.update(rgb, index / FRAME_RATE, channels="rgb").faces
        result = tracker.update(convert_layout(rgb), index / FRAME_RATE, channels=channels)
        assert result.faces == [expected]


@pytest.mark.parametrize("portrait_index", range(2))
def test_slow_gaze_shift_is_followed(locator, portrait_index):
    portrait = video.load_portraits()[portrait_index]
    eyes = get_eye_pair(locator.locate(portrait).faces[0])
    shifted = [clips.shift_irises(portrait, eyes, shift) for shift in np.linspace(0, 0.06, 20)]
    frames = clips.add_sensor_noise([portrait] * 10 + shifted)
    actual_x = video.extract_pupils(video.track_clip(locator, frames)).real.mean(axis=1)
    expected_x = video.extract_pupils(video.locate_each_frame(locator, frames)).real.mean(axis=1)
    assert abs((actual_x - actual_x[0]) - (expected_x - expected_x[0])).max() < 0.015
