"""`VideoFile` reads videos as phones, webcams and screen recorders write them."""

from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from benchmarks import clips
from eyepoint.errors import DamagedVideoError, VideoError
from eyepoint.video.frames import VideoFrame
from eyepoint.video.reader import VideoFile
from tests.helpers.videos import FRAME_RATE, render_two_people, write_video
from tests.support import JPEG

SCENE = cv2.resize(render_two_people()[0], (320, 240), interpolation=cv2.INTER_AREA)
GRAY_FRAMES = clips.add_sensor_noise([np.roll(SCENE, index, 1) for index in range(40)], noise_std=1)
FRAGMENTED_MP4_OPTIONS = {"movflags": "+frag_keyframe+empty_moov", "frag_duration": "200000"}
VIDEO_FORMATS = [
    ("mp4", "libx264", {"movflags": "+faststart"}),
    ("mp4", "libx264", FRAGMENTED_MP4_OPTIONS),
    ("mov", "libx265", {"movflags": "+faststart"}),
    ("webm", "libvpx", {}),
    ("webm", "libvpx", {"live": "1"}),
    ("mkv", "libx264", {}),
    ("avi", "mjpeg", {}),
    ("avi", "libx264", {}),
]


def compute_mean_error(actual, expected):
    return abs(np.asarray(actual, float) - expected).mean()


def compute_frame_error(frame: VideoFrame, expected_gray):
    return compute_mean_error(frame.to_pyramid().get_upright_pixels(), expected_gray)


def read_truncated_video(path):
    """Assert that the video is reported as truncated, and return the frames before the error."""
    frames = []
    with pytest.raises(DamagedVideoError, match="cut off"):
        frames.extend(VideoFile(path).iter_frames())
    return frames


@pytest.mark.parametrize(("suffix", "codec", "options"), VIDEO_FORMATS)
def test_complete_and_truncated_files_yield_their_intact_frames(tmp_path, suffix, codec, options):
    path = write_video(tmp_path / f"a:é.{suffix}", GRAY_FRAMES, codec, **options)
    frames = list(VideoFile(path).iter_frames())
    start_time = frames[0].time
    times = [frame.time - start_time for frame in frames]
    assert times == pytest.approx(np.arange(40) / FRAME_RATE, abs=1e-3)
    assert max(map(compute_frame_error, frames, GRAY_FRAMES, strict=True)) < 6
    data = path.read_bytes()
    frame_counts = []
    for fraction in np.linspace(0.4, 0.95, 12):
        path.write_bytes(data[: int(fraction * len(data))])
        intact_frames = read_truncated_video(path)
        # In AVI, the last frames get wrong times if frames that are displayed earlier were lost.
        for frame in intact_frames[:-2]:
            frame_index = round((frame.time - start_time) * FRAME_RATE)
            assert compute_frame_error(frame, GRAY_FRAMES[frame_index]) < 6
        frame_counts.append(len(intact_frames))
    assert frame_counts == sorted(frame_counts)
    assert frame_counts[-1] > 30


def test_mp4_truncated_anywhere_in_a_moof_box_yields_the_earlier_fragments(tmp_path):
    path = write_video(tmp_path / "a,é.mp4", GRAY_FRAMES, "libx264", **FRAGMENTED_MP4_OPTIONS)
    data = path.read_bytes()
    frame_counts = set()
    for length in range(data.rindex(b"moof") - 1, data.rindex(b"mdat"), 5):
        path.write_bytes(data[:length])
        frame_counts.add(len(read_truncated_video(path)))
    assert len(frame_counts) == 1
    assert frame_counts.pop() > 30


@pytest.mark.parametrize("offset_from_box_type", [-2, 4, 30, 80])
def test_mp4_truncated_in_a_moof_box_is_reported(tmp_path, offset_from_box_type):
    path = write_video(tmp_path / "a.mp4", GRAY_FRAMES, **FRAGMENTED_MP4_OPTIONS)
    data = path.read_bytes()
    path.write_bytes(data[: data.rindex(b"moof") + offset_from_box_type])
    read_truncated_video(path)


@pytest.mark.parametrize("suffix", ["avi", "mkv"])
def test_non_utf8_title_is_accepted(tmp_path, suffix):
    def set_title(stream):
        stream.metadata["title"] = stream.container.metadata["title"] = "Cafe noir"

    path = write_video(tmp_path / f"a.{suffix}", GRAY_FRAMES[:5], configure_stream=set_title)
    assert path.read_bytes().count(b"Cafe noir") == 2
    path.write_bytes(path.read_bytes().replace(b"Cafe noir", "Café noir".encode("latin-1")))
    assert len(list(VideoFile(path).iter_frames())) == 5


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_variable_frame_rate_timestamps_are_preserved(tmp_path, suffix):
    times_ms = [0, 20, 53, 400, 417, 2000, 2100]
    path = write_video(tmp_path / f"a.{suffix}", GRAY_FRAMES[:7], timestamps_ms=times_ms)
    assert [round(1000 * frame.time) for frame in VideoFile(path).iter_frames()] == times_ms


@pytest.mark.parametrize("quarter_rotations", [0, 1, 2, 3])
@pytest.mark.parametrize("mirrored", [False, True])
def test_display_matrix_is_applied(tmp_path, quarter_rotations, mirrored):
    """FFmpeg documents the matrix as a counterclockwise rotation, followed by a flip."""

    def set_display_matrix(stream):
        stream.set_display_rotation(90 * quarter_rotations, hflip=mirrored)

    path = write_video(tmp_path / "a.mov", [SCENE], configure_stream=set_display_matrix)
    (frame,) = VideoFile(path).iter_frames()
    expected = np.rot90(SCENE, quarter_rotations)[:, :: -1 if mirrored else 1]
    assert compute_frame_error(frame, expected) < 3
    assert compute_mean_error(frame.to_rgb_image().convert("L"), expected) < 3
    if not mirrored:  # OpenCV's reader is an independent reference for the rotations.
        _, bgr = cv2.VideoCapture(str(path)).read()
        assert compute_mean_error(bgr[..., 1], expected) < 3


def test_anamorphic_10_bit_video_is_converted(tmp_path):
    def configure_stream(stream):
        stream.cctx.sample_aspect_ratio = Fraction(4, 3)
        stream.cctx.pix_fmt = "yuv420p10le"

    anamorphic = cv2.resize(SCENE, (240, 240), interpolation=cv2.INTER_AREA)
    (frame,) = VideoFile(
        write_video(tmp_path / "a.mp4", [anamorphic], configure_stream=configure_stream)
    ).iter_frames()
    assert compute_frame_error(frame, SCENE) < 4


def test_unreadable_file_error_names_the_cause(tmp_path):
    video_path = write_video(tmp_path / "a.mp4", GRAY_FRAMES)
    cases = {
        "photo.jpg": (JPEG, "not a video"),
        "empty.mp4": (b"", "empty"),
        "list.mp4": (b"ffconcat version 1.0\nfile a.mp4\n", "not a video"),
        "no-index.mp4": (video_path.read_bytes()[:-3000], "before its index"),
    }
    for name, (content, cause) in cases.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(VideoError, match=f"{name} .*{cause}"):
            VideoFile(tmp_path / name)
    with pytest.raises(VideoError, match="No such file"):
        VideoFile(tmp_path / "absent.mp4")


@pytest.mark.parametrize("suffix", ["mov", "mkv"])
def test_audio_longer_than_the_video_is_not_damage(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    with av.open(path, "w") as container:
        audio_stream = container.add_stream("aac", 8000, layout="mono")
        video_stream = container.add_stream("libx264", FRAME_RATE, width=320, height=240)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 40_000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        video_frames = [av.VideoFrame.from_ndarray(gray, "gray") for gray in GRAY_FRAMES]
        for stream, frames in ((video_stream, video_frames), (audio_stream, [silence])):
            container.mux([packet for frame in (*frames, None) for packet in stream.encode(frame)])
    assert len(list(VideoFile(path).iter_frames())) == 40
