"""The assignment and lifetime of track ids, tested through `Tracker`."""

import numpy as np
import pytest

from benchmarks import clips
from benchmarks.inputs import create_face_grid, encode_image
from eyepoint import Tracker
from eyepoint.datasets.metrics import get_eye_pair
from eyepoint.detection.proposal_network import ProposalNetwork
from eyepoint.errors import DamagedImageError, InvalidParameterError
from tests.helpers.videos import FRAME_RATE, paste_head, render_background
from tests.support import JPEG, assert_eyes, require_dataset

NO_FACE = render_background()
ONE_FACE = paste_head(NO_FACE, 200 + 200j)
TWO_FACES = paste_head(ONE_FACE, 480 + 240j, "grace_hopper")
MAX_POSITION_ERROR_PIXELS = 12


def track_frames(locator, frames, frame_rate=FRAME_RATE, **options):
    tracker = Tracker(locator, **options)
    return [tracker.update(frame, index / frame_rate) for index, frame in enumerate(frames)]


def list_ids(results):
    """Return the sorted track ids of each result."""
    return [sorted(face.id for face in result.faces) for result in results]


def collect_ids(locator, frames, frame_rate=FRAME_RATE, **options):
    """Run a new tracker on `frames`, and return the sorted track ids in each frame."""
    return list_ids(track_frames(locator, frames, frame_rate, **options))


def find_id_at(result, midpoint):
    for face in result.faces:
        if abs(get_eye_pair(face).midpoint - midpoint) < MAX_POSITION_ERROR_PIXELS:
            return face.id
    return None


@pytest.mark.parametrize("method", ["net", "ipd", "zep"])
def test_result_matches_locate_and_adds_an_id(locator, method):
    first, second = track_frames(locator, [JPEG] * 2, method=method)
    (expected,) = locator.locate(JPEG, method=method).faces
    assert expected.id is None
    assert (first.faces[0].id, first.faces[0].nose) == (0, expected.nose)
    assert_eyes(first, get_eye_pair(expected), 0.0002)
    assert (second.frame, second.time, second.method, second.blinks) == (
        1,
        1 / FRAME_RATE,
        method,
        [],
    )
    assert_eyes(second, get_eye_pair(expected), 0.015)


@pytest.mark.parametrize("frame_rate", [10, 30, 120])
@pytest.mark.parametrize(
    ("before", "after"), [(NO_FACE, ONE_FACE), (ONE_FACE, TWO_FACES)], ids=["first", "second"]
)
def test_new_face_is_reported_within_half_a_second(locator, frame_rate, before, after):
    for arrival_index in range(1, frame_rate // 2, max(frame_rate // 15, 1)):
        frames = [before] * arrival_index + [after] * (frame_rate // 2)
        ids = collect_ids(locator, frames, frame_rate)
        assert ids[-1] == [*ids[0], len(ids[0])], arrival_index


def test_new_face_is_detected_when_timestamps_do_not_advance(locator):
    tracker = Tracker(locator)
    results = [tracker.update(frame, 0) for frame in [ONE_FACE] + [TWO_FACES] * 60]
    assert list_ids(results)[-1] == [0, 1]


def test_new_rotated_face_is_detected(locator):
    frames = [NO_FACE] + [ONE_FACE] * 15 + [TWO_FACES] * 15
    ids = collect_ids(locator, map(np.rot90, frames))
    assert (ids[15], ids[-1]) == ([0], [0, 1])


def test_small_face_in_a_rotated_group_is_detected(locator):
    group = paste_head(TWO_FACES, 330 + 390j, eye_distance=12)
    for quarter_rotations in range(4):
        frames = [np.rot90(frame, quarter_rotations) for frame in [TWO_FACES] + [group] * 30]
        assert collect_ids(locator, frames)[-1] == [0, 1, 2], quarter_rotations


def test_only_the_first_frame_is_scanned_whole(locator, monkeypatch):
    tracker, scan = Tracker(locator, min_eye_distance=12), ProposalNetwork.scan_tile
    scanned_pixel_counts = [0]

    def count_pixels(self, pyramid, tile, min_logit):
        scanned_pixel_counts[-1] += tile.width * tile.height
        return scan(self, pyramid, tile, min_logit)

    monkeypatch.setattr(ProposalNetwork, scan.__name__, count_pixels)
    frame = paste_head(render_background(1920, 1080), 900 + 500j, eye_distance=90)
    for index in range(FRAME_RATE):
        tracker.update(frame, index / FRAME_RATE)
        scanned_pixel_counts.append(0)
    assert 0 < max(scanned_pixel_counts[1:]) < scanned_pixel_counts[0] / 3


def test_face_in_a_single_frame_gets_no_id(locator):
    for arrival_index in range(1, 4):
        frames = [NO_FACE] * arrival_index + [ONE_FACE] + [NO_FACE] * 3 + [TWO_FACES] * 3
        # At this frame rate, every frame completes a scan cycle.
        ids = collect_ids(locator, frames, frame_rate=3)
        assert ids == [[]] * (arrival_index + 5) + [[0, 1]] * 2


@pytest.mark.parametrize("cause", ["absent", "black frame", "occluded"])
def test_id_survives_one_second_out_of_view(locator, cause):
    occluded = np.where(abs(np.arange(640) - 200) < 150, 190, ONE_FACE).astype(np.uint8)
    gap_frame = {"absent": NO_FACE, "black frame": NO_FACE * 0, "occluded": occluded}[cause]
    returned = paste_head(NO_FACE, 230 + 210j)
    ids = collect_ids(locator, [ONE_FACE] * 5 + [gap_frame] * FRAME_RATE + [returned] * 12)
    assert (ids[20], ids[-1]) == ([], [0])


def test_id_is_not_reused_for_a_distant_or_late_face(locator):
    distant_face = paste_head(NO_FACE, 480 + 240j, "grace_hopper")
    late_face = paste_head(NO_FACE, 200 + 200j, "grace_hopper")
    assert collect_ids(locator, [ONE_FACE] * 5 + [distant_face] * 15)[-1] == [1]
    assert collect_ids(locator, [ONE_FACE] * 5 + [NO_FACE] * 2 * FRAME_RATE + [late_face] * 15)[
        -1
    ] == [1]


def iter_crossing_cases():
    """Yield fixed draws, because Hypothesis's examples change with any edit to the source."""
    rng = np.random.default_rng(0)
    for _ in range(25):
        yield (
            int(rng.choice([10, 15, 30])),
            rng.uniform(120, 330),
            rng.uniform(-1, 0.3),
            rng.uniform(-30, 30),
            str(rng.choice(["astronaut", "grace_hopper"])),
        )
    # In the second frame, the ROI of the fast face covers only half of it.
    yield 10, 330, 0, 0, "astronaut"
    yield 10, 325, -1, 0, "grace_hopper"


@pytest.mark.parametrize(
    ("frame_rate", "pixels_per_second", "rear_speed_ratio", "rear_y_offset", "rear_name"),
    list(iter_crossing_cases()),
)
def test_ids_do_not_swap_when_faces_cross(
    locator, frame_rate, pixels_per_second, rear_speed_ratio, rear_y_offset, rear_name
):
    times = np.arange(-220 / pixels_per_second, 220 / pixels_per_second, 1 / frame_rate)
    front_path = 320 + pixels_per_second * times + 220j
    rear_path = 320 + rear_speed_ratio * pixels_per_second * times + (220 + rear_y_offset) * 1j
    frames = (
        paste_head(paste_head(NO_FACE, rear_midpoint, rear_name), front_midpoint)
        for front_midpoint, rear_midpoint in zip(front_path, rear_path, strict=True)
    )
    results = track_frames(locator, frames, frame_rate)
    front_ids = {find_id_at(results[index], front_path[index]) for index in (0, -1)}
    rear_ids = {find_id_at(results[index], rear_path[index]) for index in (0, -1)}
    assert len(front_ids) == len(rear_ids) == 1
    assert front_ids | rear_ids == {0, 1}


def test_fast_face_keeps_its_id(locator):
    # The peak speed is over one eye distance per frame.
    path = 320 + 200 * np.sin(np.arange(30) / 4) + 220j
    frames = [paste_head(NO_FACE, midpoint) for midpoint in path]
    assert collect_ids(locator, frames, frame_rate=10) == [[0]] * 30


@pytest.mark.slow
def test_scene_cut_assigns_a_new_id(locator):
    """The clips show different people in the same room, with their heads in the same position."""
    shots = [
        clips.read_frames(path)[:16] for path in sorted(require_dataset("zju").glob("*_FNN.mp4"))
    ]
    ids = collect_ids(locator, [frame for shot in shots for frame in shot])
    assert ids[15::16] == [[shot_index] for shot_index in range(10)]
    for frame_index, frame_ids in enumerate(ids):
        assert all(track_id == frame_index // 16 for track_id in frame_ids)


def test_lighting_change_and_pan_are_not_scene_cuts(locator):
    pan = [np.roll(ONE_FACE, 25 * index, axis=1) for index in range(6)]
    assert collect_ids(locator, [ONE_FACE] * 3 + [ONE_FACE // 3] * 3 + pan) == [[0]] * 12


def test_new_frame_size_or_earlier_time_resets_tracks(locator):
    tracker, cropped = Tracker(locator), ONE_FACE[:400]
    timed_frames = [(ONE_FACE, 5), (ONE_FACE, 5), (ONE_FACE, 4), (cropped, 4.1), (cropped, 4.2)]
    results = [tracker.update(frame, time) for frame, time in timed_frames]
    assert list_ids(results) == [[0], [0], [1], [2], [2]]
    assert [result.frame for result in results] == [0, 1, 2, 3, 4]


def test_rejected_frame_changes_no_state(locator):
    tracker = Tracker(locator)
    tracker.update(JPEG, 0)
    with pytest.raises(DamagedImageError):
        tracker.update(JPEG[:9000], -1)
    for time in (float("nan"), "1"):
        with pytest.raises(InvalidParameterError, match="time"):
            tracker.update(JPEG, time)
    result = tracker.update(JPEG, np.float32(0.1))
    assert (result.frame, result.faces[0].id) == (1, 0)


def test_max_faces_does_not_alternate_between_equal_faces(locator):
    frames = clips.add_sensor_noise(
        [np.asarray(create_face_grid(3, 1).convert("L"))] * 20, noise_std=6
    )
    assert len({tuple(frame_ids) for frame_ids in collect_ids(locator, frames, max_faces=1)}) == 1


def test_faces_below_min_eye_distance_are_not_reported(locator):
    assert collect_ids(
        locator, [encode_image(create_face_grid(3, 1))] * 2, min_eye_distance=60
    ) == [[], []]


@pytest.mark.slow
@pytest.mark.parametrize(("clip_name", "face_count"), [("five_turning", 3), ("passing_hand", 1)])
def test_ids_are_stable_in_real_clips(locator, clip_name, face_count):
    ids = collect_ids(
        locator, clips.read_frames(require_dataset("clips") / f"{clip_name}.mp4"), frame_rate=25
    )
    reference_ids, later_ids = set(ids[40]), ids[40:]
    assert len(reference_ids) >= face_count
    assert sum(reference_ids <= set(frame_ids) for frame_ids in later_ids) > 0.97 * len(later_ids)
    assert max(track_id for frame_ids in ids for track_id in frame_ids) <= face_count + 1
