"""Blinks and winks, from synthetic openness signals and from rendered frames."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.video import score_blinks
from eyepoint import Locator, Tracker
from eyepoint.evaluation.blinks import BlinkCounts, BlinkInterval, match_blinks
from eyepoint.tracking.blinks import BlinkDetector, EyelidPair, EyelidSample
from eyepoint.tracking.config import BlinkConfig
from tests.helpers.videos import FRAME_RATE, paste_head, render_background, render_two_people
from tests.models.test_migrations import FORMAT_1_STORE
from tests.support import require_dataset

FRAME_RATES = st.integers(10, 120)
BASELINES = st.floats(0.17, 0.45)
TRACK_ID = 7
SIGNAL_SECONDS = 4
OPENNESS_NOISE_STD = 0.004
MAX_CLOSED_RATIO = 0.3
MAX_RAMP_SECONDS = 0.08


def detect_blinks(frame_rate, baseline, right_signal, left_signal):
    """Each signal maps a time to the eye's openness over `baseline`, or to None if occluded."""
    detector, rng = BlinkDetector(TRACK_ID, BlinkConfig()), np.random.default_rng(frame_rate)

    def create_sample(ratio):
        if ratio is None:
            return None
        openness = ratio * baseline + rng.normal(0, OPENNESS_NOISE_STD)
        return EyelidSample(openness, is_closed=ratio < MAX_CLOSED_RATIO)

    blinks = []
    for time in np.arange(0, SIGNAL_SECONDS, 1 / frame_rate).tolist():
        eyelids = EyelidPair(create_sample(right_signal(time)), create_sample(left_signal(time)))
        if blink := detector.update(eyelids, time):
            blinks.append(blink)
    return blinks


def create_closure(min_ratio, seconds, start_time=1.5):
    """Return a trapezoidal signal that falls from 1 to `min_ratio` and rises again."""
    ramp_seconds = min(MAX_RAMP_SECONDS, seconds / 2)
    times = 0, ramp_seconds, seconds - ramp_seconds, seconds
    return lambda time: np.interp(time - start_time, times, (1, min_ratio, min_ratio, 1))


def get_open_ratio(time):
    return 1


@given(FRAME_RATES, BASELINES, st.floats(0.22, 0.45))
def test_blink_is_detected_at_any_frame_rate_and_baseline(frame_rate, baseline, seconds):
    closure = create_closure(0.1, seconds)
    (blink,) = detect_blinks(frame_rate, baseline, closure, closure)
    assert (blink.id, blink.eye) == (TRACK_ID, "both")
    assert (blink.start, blink.end) == pytest.approx(
        (1.5, 1.5 + seconds), abs=0.05 + 1 / frame_rate
    )


@given(FRAME_RATES, BASELINES, st.floats(0.3, 1), st.floats(0.75, 1))
def test_wink_names_the_closed_eye(frame_rate, baseline, seconds, open_eye_ratio):
    closed_eye, open_eye = create_closure(0.1, seconds), create_closure(open_eye_ratio, seconds)
    right_winks = detect_blinks(frame_rate, baseline, closed_eye, open_eye)
    left_winks = detect_blinks(frame_rate, baseline, open_eye, closed_eye)
    assert [wink.eye for wink in right_winks] == ["right"]
    assert [wink.eye for wink in left_winks] == ["left"]


@given(FRAME_RATES, BASELINES, st.floats(0.4, 0.8), st.floats(0.6, 2))
def test_downward_gaze_is_not_a_blink(frame_rate, baseline, min_ratio, seconds):
    lowered = create_closure(min_ratio, seconds)
    assert detect_blinks(frame_rate, baseline, lowered, lowered) == []


@given(FRAME_RATES, BASELINES)
def test_long_closure_and_occlusion_are_not_blinks(frame_rate, baseline):
    def get_occluded_ratio(time):
        return None if 1.6 <= time < 1.75 else create_closure(0.1, 0.35)(time)

    long_closure = create_closure(0.1, 1.5)
    assert detect_blinks(frame_rate, baseline, long_closure, long_closure) == []
    assert detect_blinks(frame_rate, baseline, get_occluded_ratio, get_open_ratio) == []
    assert detect_blinks(frame_rate, baseline, get_occluded_ratio, get_occluded_ratio) == []


@given(FRAME_RATES)
def test_blink_is_detected_during_downward_gaze(frame_rate):
    lowered = create_closure(0.6, 9, start_time=0.5)
    closure = create_closure(0.1, 0.3, start_time=2.5)

    def get_ratio(time):
        return lowered(time) * closure(time)

    blinks = detect_blinks(frame_rate, 0.33, get_ratio, get_ratio)
    assert [round(blink.start) for blink in blinks] == [3]


@pytest.mark.parametrize("method", ["net", "ipd", "zep"])
def test_blinks_belong_to_the_track_that_blinked(locator, method):
    tracker = Tracker(locator, method=method)
    results = [
        tracker.update(frame, index / FRAME_RATE)
        for index, frame in enumerate(render_two_people(2))
    ]
    blinks = [
        (result.frame, blink.id, blink.eye, blink.start, blink.end)
        for result in results
        for blink in result.blinks
    ]
    assert blinks == [(18, 1, "both", 0.4, 0.6), (48, 1, "both", 1.4, 1.6)]
    states = [result.faces[1].left_eye.state for result in results[11:19]]
    assert method != "net" or states == ["open", *["closed"] * 6, "open"]


@pytest.mark.parametrize("side", ["right", "left"])
def test_wink_side_is_the_subjects_own(locator, side):
    eyes_open = paste_head(render_background(), 300 + 200j, eye_distance=60)
    winking = paste_head(
        render_background(), 300 + 200j, eye_distance=60, **{f"{side}_openness": 0}
    )
    tracker, frames = Tracker(locator), [eyes_open] * 10 + [winking] * 10 + [eyes_open] * 5
    results = [tracker.update(frame, index / FRAME_RATE) for index, frame in enumerate(frames)]
    assert [blink.eye for result in results for blink in result.blinks] == [side]


def test_tracker_works_with_a_format_1_store():
    tracker = Tracker(Locator(FORMAT_1_STORE))
    results = [
        tracker.update(frame, index / FRAME_RATE) for index, frame in enumerate(render_two_people())
    ]
    first_ids = {face.id for face in results[0].faces}
    assert {face.id for face in results[-1].faces} == first_ids != set()


@pytest.mark.slow
@pytest.mark.parametrize(("frame_stride", "min_f1"), [(1, 99), (3, 97)])
def test_blink_f1_on_zju_meets_its_minimum(locator, frame_stride, min_f1):
    counts = score_blinks(locator, require_dataset("zju"), lambda index: index % frame_stride == 0)
    assert counts.matched > 130
    assert counts.f1 >= min_f1


def test_blink_scoring_matches_one_to_one_and_ignores_clip_ends():
    labeled = [
        BlinkInterval(0.1, 0.2),
        BlinkInterval(1, 1.2),
        BlinkInterval(2, 2.2),
        BlinkInterval(3, 3.2),
    ]
    detected = [
        BlinkInterval(1.35, 1.5),
        BlinkInterval(1.1, 1.2),
        BlinkInterval(3.5, 3.6),
        BlinkInterval(4.8, 4.9),
    ]
    assert match_blinks(detected, labeled, duration_seconds=5) == BlinkCounts(
        matched=1, false=2, missed=2
    )
