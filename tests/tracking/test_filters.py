"""The filters remove jitter from a still head, and do not hide real motion."""

from functools import partial

import pytest

from benchmarks import video
from eyepoint import Locator
from tests.helpers.videos import paste_head, render_background


@pytest.mark.parametrize(("method", "min_reduction"), [("net", 20), ("ipd", 10), ("zep", 10)])
def test_filter_reduces_jitter_of_a_still_head(method, min_reduction):
    with Locator(default_method=method) as locator:
        unfiltered_jitter = video.measure_photo_jitter(partial(video.locate_each_frame, locator))
        filtered_jitter = video.measure_photo_jitter(partial(video.track_clip, locator))
    assert filtered_jitter < unfiltered_jitter / min_reduction


@pytest.mark.parametrize("size_eye_distances", [0.02, 0.08])
def test_saccade_passes_without_delay(locator, size_eye_distances):
    track_clip = partial(video.track_clip, locator)
    assert min(video.measure_saccade_response(track_clip, locator, size_eye_distances)) > 90


@pytest.mark.parametrize("pixels_per_frame", [0.05, 0.3, 4])
def test_constant_motion_is_followed_with_little_lag(locator, pixels_per_frame):
    frames = [
        paste_head(render_background(), 200 + index * pixels_per_frame + 200j, eye_distance=60)
        for index in range(60)
    ]
    filtered_x = video.extract_pupils(video.track_clip(locator, frames)).real.mean(axis=1)
    unfiltered_x = video.extract_pupils(video.locate_each_frame(locator, frames)).real.mean(axis=1)
    # Each series is in units of its own median eye distance, and the first frame is unfiltered.
    unfiltered_x *= filtered_x[0] / unfiltered_x[0]
    assert abs(unfiltered_x - filtered_x).max() < 0.012
