"""Output of annotated frames as H.264, which common players and browsers can open."""

from fractions import Fraction
from pathlib import Path

import av
from PIL import Image

from eyepoint.errors import VideoError
from eyepoint.inputs import format_path

_SUFFIXES = (".mp4", ".mov", ".mkv")
_TIME_BASE_SECONDS = Fraction(1, 12_000)
# This rate gives the duration of the last frame, and of a frame whose time does not increase.
_DEFAULT_FRAMES_PER_SECOND = 30
_DEFAULT_FRAME_DURATION_TICKS = round(1 / (_DEFAULT_FRAMES_PER_SECOND * _TIME_BASE_SECONDS))
# This metadata comment identifies the files that may be overwritten.
_OUTPUT_COMMENT = "Drawn by eyepoint"


class VideoWriter:
    """A variable-frame-rate writer. It overwrites only an empty file or its own earlier output."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in _SUFFIXES:
            raise VideoError(f"--draw needs a name that ends in {', '.join(_SUFFIXES)}.")
        if path.exists() and not _can_overwrite(path):
            raise VideoError(
                f"{format_path(path)} exists and was not written by --draw. Move it first."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        self._container = av.open(f"file:{path}", "w", container_options={"movflags": "+faststart"})
        self._container.metadata["comment"] = _OUTPUT_COMMENT
        self._stream = self._container.add_stream(
            "libx264", options={"preset": "veryfast", "crf": "20", "bf": "0"}
        )
        self._stream.time_base = _TIME_BASE_SECONDS
        self._stream.cctx.time_base = _TIME_BASE_SECONDS
        self._stream.cctx.pix_fmt = "yuv420p"
        self._stream.cctx.framerate = Fraction(_DEFAULT_FRAMES_PER_SECOND)
        self._previous_time: float | None = None
        self._timestamp_ticks = 0

    def write_frame(self, image: Image.Image, time: float) -> None:
        """Encode `image` at `time` seconds. Every frame is scaled to the size of the first."""
        if self._previous_time is None:
            # 4:2:0 chroma subsampling needs an even width and height.
            self._stream.cctx.width = image.width + image.width % 2
            self._stream.cctx.height = image.height + image.height % 2
        else:
            elapsed_ticks = round((time - self._previous_time) / _TIME_BASE_SECONDS)
            self._timestamp_ticks += (
                elapsed_ticks if elapsed_ticks > 0 else _DEFAULT_FRAME_DURATION_TICKS
            )
        av_frame = av.VideoFrame.from_image(image)
        av_frame.pts = self._timestamp_ticks
        av_frame.time_base = _TIME_BASE_SECONDS
        self._previous_time = time
        self._container.mux(self._stream.encode(av_frame))

    def close(self) -> None:
        with self._container:
            if self._previous_time is not None:
                self._container.mux(self._stream.encode(None))  # None flushes the encoder.


def _can_overwrite(path: Path) -> bool:
    try:
        with av.open(f"file:{path}", options={"format_whitelist": "mov,matroska"}) as container:
            return _OUTPUT_COMMENT in container.metadata.values()
    except av.FFmpegError:
        return path.is_file() and path.stat().st_size == 0
