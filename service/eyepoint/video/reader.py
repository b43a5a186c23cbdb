"""Video input: files through PyAV (FFmpeg), and cameras through OpenCV."""

import contextlib
import itertools
import math
import os
import re
import struct
from collections import deque
from collections.abc import Generator, Iterator
from pathlib import Path
from time import monotonic
from typing import Any

import av
import av.logging
import cv2

from eyepoint.errors import DamagedVideoError, VideoError
from eyepoint.inputs import format_path
from eyepoint.options import MAX_PIXELS
from eyepoint.video.frames import VideoFrame

# A playlist could refer to other files or hosts, so only self-contained formats are allowed.
_OPEN_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif,yuv4mpegpipe"}
_TRUNCATION_LOG_PATTERN = re.compile("ended prematurely|partial file|reached eof")
_DEFAULT_FRAMES_PER_SECOND = 30
# An upper bound on the packets that a decoder buffers before it returns their frames.
_MAX_DECODER_DELAY_PACKETS = 64
_MP4_BOX_HEADER_BYTES = 8


class VideoFile:
    """A reader for the first video stream of a file."""

    def __init__(self, path: Path) -> None:
        self._display_name = format_path(path)
        end_offset = _find_truncated_fragment(path)
        # FFmpeg's subfile protocol hides the bytes from `end_offset` on.
        url = f"subfile,,start,0,end,{end_offset},,:file:{path}" if end_offset else f"file:{path}"
        with _capture_ffmpeg_errors() as log_records:
            try:
                self._container = av.open(url, options=_OPEN_OPTIONS)
            except av.FFmpegError as error:
                raise _translate_open_error(path, error) from None
        # Only truncation counts here, because many complete files have harmless header errors.
        self._is_damaged = bool(end_offset) or any(
            _TRUNCATION_LOG_PATTERN.search(message) for _, _, message in log_records
        )
        streams = [
            stream
            for stream in self._container.streams.video
            if not stream.disposition & av.stream.Disposition.attached_pic  # That is cover art.
        ]
        if not streams or streams[0].cctx is None:
            self._container.close()
            raise VideoError(f"{self._display_name} holds no video that we can decode.")
        self._stream = streams[0]
        self._stream.cctx.thread_type = "AUTO"
        self._stream.cctx.options["max_pixels"] = str(MAX_PIXELS)
        self._packet_timestamps: deque[int | None] = deque(maxlen=_MAX_DECODER_DELAY_PACKETS)
        duration = self._container.duration
        self.duration_seconds = duration / av.time_base if duration else None
        """The duration according to the header, or None if it is unknown."""

    def iter_frames(self) -> Generator[VideoFrame]:
        """Yield every intact frame with the file's own timestamp, and then close the file.

        If any data was damaged or missing, raise `DamagedVideoError` after the last frame.
        """
        pixel_aspect_ratio = float(self._stream.sample_aspect_ratio or 1)
        frame_interval = 1 / float(self._stream.guessed_rate or _DEFAULT_FRAMES_PER_SECOND)
        time_base = self._stream.time_base or 1
        # AVI stores no presentation timestamps, so the n-th frame takes the decoding timestamp of
        # the n-th packet.
        is_avi = self._container.format.name == "avi"
        time = -math.inf
        with self._container:
            for av_frame in self._decode_frames():
                if is_avi and self._packet_timestamps:
                    timestamp = self._packet_timestamps.popleft()
                else:
                    timestamp = av_frame.pts
                if timestamp is None:
                    time = max(time + frame_interval, 0)
                else:
                    time = float(timestamp * time_base)
                if av_frame.is_corrupt:
                    self._is_damaged = True
                else:
                    yield VideoFrame(av_frame, time, pixel_aspect_ratio)
        has_frames = time != -math.inf
        if self._is_damaged or not has_frames:
            detail = f"Its good frames reach {time:.2f} s" if has_frames else "It has no good frame"
            raise DamagedVideoError(f"{self._display_name} is cut off or damaged. {detail}.")

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        for packet in itertools.chain(self._iter_packets(), [None]):  # None flushes the decoder.
            try:
                yield from self._stream.cctx.decode(packet)
            except av.FFmpegError:
                self._is_damaged = True

    def _iter_packets(self) -> Iterator[av.Packet[Any]]:
        """Yield the video stream's intact packets, and record damage in any stream."""
        packets = self._container.demux()
        while True:
            with _capture_ffmpeg_errors() as log_records:
                try:
                    packet = next(packets, None)
                except av.FFmpegError, IndexError:
                    self._is_damaged = True
                    return
            # Only the demuxer's errors count. Decoder threads write to the same log.
            if any(logger == self._container.format.name for _, logger, _ in log_records):
                self._is_damaged = True
            if packet is None:
                return
            if packet.is_corrupt:
                self._is_damaged = True
            elif packet.size and packet.stream is self._stream:
                self._packet_timestamps.append(packet.dts)
                yield packet


def _find_truncated_fragment(path: Path) -> int | None:
    """Return the offset of a last MP4 fragment that ends before its media data, if there is one.

    A fragment is a moof box, which is its index, followed by an mdat box. For a file that ends in
    a moof box, FFmpeg either reports no error or fails to open the file at all.
    """
    if not os.access(path, os.R_OK) or not path.is_file():  # A pipe cannot be read twice.
        return None
    last_box_types: deque[bytes] = deque(maxlen=2)
    last_box_offset = 0
    with path.open("rb") as file:
        # Each top-level box starts with a 32-bit size, which includes the header, and a type.
        while len(header := file.read(_MP4_BOX_HEADER_BYTES)) == _MP4_BOX_HEADER_BYTES:
            size, box_type = struct.unpack(">I4s", header)
            if size < _MP4_BOX_HEADER_BYTES:  # 1 means a 64-bit size, and 0 the rest of the file.
                return None
            last_box_types.append(box_type)
            last_box_offset = file.tell() - _MP4_BOX_HEADER_BYTES
            file.seek(size - _MP4_BOX_HEADER_BYTES, os.SEEK_CUR)
        if last_box_types and last_box_types[-1] == b"moof":
            return last_box_offset
        # A partial box header after a complete fragment is the start of the next fragment.
        if header and b"moof" in last_box_types:
            return file.tell() - len(header)
    return None


def _translate_open_error(path: Path, error: av.FFmpegError) -> VideoError:
    name = format_path(path)
    if isinstance(error, FileNotFoundError | IsADirectoryError | PermissionError):
        return VideoError(f"{name} cannot be read: {error.strerror}.")
    with path.open("rb") as file:
        header = file.read(_MP4_BOX_HEADER_BYTES)
    if not header:
        return VideoError(f"{name} is empty.")
    if header.endswith(b"ftyp"):  # This is an MP4 or MOV file, so it presumably lacks its moov box.
        return DamagedVideoError(f"{name} is cut off before its index, which every frame needs.")
    return VideoError(f"{name} is not a video that we read: MP4, MOV, WebM, MKV or AVI.")


@contextlib.contextmanager
def _capture_ffmpeg_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Collect FFmpeg's error log from all threads, as (level, logger name, message) records.

    FFmpeg ends a truncated file with a normal end-of-file, and reports the cause only in its log.
    """
    av.logging.set_skip_repeated(False)
    av.logging.set_level(av.logging.ERROR)
    try:
        with av.logging.Capture(local=False) as log_records:
            yield log_records
    finally:
        # If logging stayed enabled, a decoder thread that logs while it is closed would deadlock.
        av.logging.set_level(None)


class Camera:
    """A reader for a camera. It uses OpenCV, which selects cameras by index on every platform."""

    duration_seconds = None

    def __init__(self, index: int) -> None:
        self._index = index
        self._capture = cv2.VideoCapture(index)
        if not self._capture.isOpened():
            raise VideoError(f"Camera {index} cannot be opened. Is it plugged in, and not in use?")

    def iter_frames(self) -> Generator[VideoFrame]:
        """Yield frames, timed from the first one. Raise `DamagedVideoError` if the camera stops."""
        start_time = None
        try:
            while (bgr := self._capture.read()[1]) is not None:
                start_time = start_time or monotonic()
                av_frame = av.VideoFrame.from_ndarray(bgr, "bgr24")  # type: ignore[arg-type]
                yield VideoFrame(av_frame, monotonic() - start_time)
        finally:
            self._capture.release()
        raise DamagedVideoError(f"Camera {self._index} stopped sending frames.")
