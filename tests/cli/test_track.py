"""Tests of `eyepoint track`."""

import csv
import io
import json

import av
import numpy as np
import pytest
from typer.testing import CliRunner

from eyepoint import FrameResult
from eyepoint.cli import app
from eyepoint.video.reader import VideoFile
from tests.cli.in_process import run_in_process
from tests.helpers.videos import render_two_people, write_video
from tests.support import run_eyepoint


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    """A 2 s video of two people, stored rotated by 90 degrees with a rotation tag, as phones do."""
    return write_video(
        tmp_path_factory.mktemp("videos") / "two.mp4",
        [np.ascontiguousarray(np.rot90(frame)) for frame in render_two_people(2)],
        configure_stream=lambda stream: stream.set_display_rotation(-90),
        movflags="+faststart",
    )


@pytest.mark.parametrize("is_remote", [False, True])
def test_output_has_a_result_for_each_frame_and_a_summary(video_path, server, is_remote):
    url_options = ["--url", server.url] if is_remote else []
    process = run_eyepoint("track", video_path, *url_options)
    results = [FrameResult.model_validate_json(line) for line in process.stdout.splitlines()]
    assert process.returncode == 0
    assert [result.frame for result in results] == list(range(60))
    assert (results[0].width, round(results[0].faces[1].right_eye.x / 10)) == (640, 13)
    blinks = [blink for result in results for blink in result.blinks]
    assert [(blink.id, round(blink.end, 2)) for blink in blinks] == [(1, 0.6), (1, 1.6)]
    assert "id 0: 2.0 s in view; blinks: 0," in process.stderr
    assert "id 1: 2.0 s in view; blinks: 2, or 61.0 per minute" in process.stderr


def test_csv_has_each_blink_on_the_row_of_its_face(video_path):
    process = run_in_process("track", video_path, "--format", "csv")
    rows = list(csv.DictReader(io.StringIO(process.stdout)))
    assert len(rows) == 120
    blinks = [
        (row["frame"], row["id"], row["blink_eye"], row["left_state"])
        for row in rows
        if row["blink_end"]
    ]
    assert blinks == [("18", "1", "both", "open"), ("48", "1", "both", "open")]


def test_annotated_video_keeps_timestamps_and_overwrites_only_annotated_videos(tmp_path):
    timestamps_ms = [0, 40, 500, 533]
    output_path = tmp_path / "new" / "out.mp4"
    odd_sized_frames = [
        np.ascontiguousarray(frame[:401, :601]) for frame in render_two_people()[:4]
    ]
    source_path = write_video(tmp_path / "odd.webm", odd_sized_frames, "libvpx", timestamps_ms)
    for _ in range(2):
        assert run_in_process("track", source_path, "--draw", output_path).returncode == 0
    with av.open(output_path) as container:
        codec = container.streams.video[0].cctx
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    annotated_frames = list(VideoFile(output_path).iter_frames())
    assert [round(1000 * frame.time) for frame in annotated_frames] == timestamps_ms
    red, green, _ = np.asarray(annotated_frames[-1].to_rgb_image(), int).T
    assert (green - red > 60).sum() > 200

    unrelated_path = write_video(tmp_path / "unrelated.mp4", render_two_people()[:1])
    for input_path, target_path in (
        (source_path, unrelated_path),
        (output_path, output_path),
        (source_path, tmp_path / "a.gif"),
    ):
        original_content = target_path.exists() and target_path.read_bytes()
        assert run_in_process("track", input_path, "--draw", target_path).returncode == 2
        assert (target_path.exists() and target_path.read_bytes()) == original_content


def test_truncated_video_yields_its_decodable_frames(video_path, tmp_path):
    truncated_path = tmp_path / "truncated.mp4"
    truncated_path.write_bytes(video_path.read_bytes()[:-600])
    process = run_in_process("track", truncated_path, "--draw", tmp_path / "out.mp4")
    assert process.returncode == 1
    assert "cut off" in process.stderr
    assert "id 1:" in process.stderr
    result_count = len(process.stdout.splitlines())
    assert 20 < result_count < 60
    assert len(list(VideoFile(tmp_path / "out.mp4").iter_frames())) == result_count


@pytest.mark.parametrize(("final_exception", "exit_status"), [(KeyboardInterrupt, 0), (None, 1)])
def test_camera_is_tracked_until_ctrl_c_or_disconnection(monkeypatch, final_exception, exit_status):
    class FakeVideoCapture:
        def __init__(self, camera_index):
            self.frames = [np.dstack([frame] * 3) for frame in render_two_people()[:3]]

        def isOpened(self):
            return True

        def read(self):
            if not self.frames and final_exception:
                raise final_exception
            return (True, self.frames.pop()) if self.frames else (False, None)

        def release(self):
            release_calls.append(True)

    release_calls = []
    monkeypatch.setattr("cv2.VideoCapture", FakeVideoCapture)
    invocation = CliRunner().invoke(app, ["track", "0"])
    assert (invocation.exit_code, release_calls) == (exit_status, [True])
    assert [len(json.loads(line)["faces"]) for line in invocation.stdout.splitlines()] == [2] * 3
    assert "People: 2" in invocation.stderr


def test_missing_camera_prints_one_error_line():
    process = run_eyepoint("track", 57)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert "Camera 57 cannot be opened" in process.stderr
