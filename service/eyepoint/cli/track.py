"""`eyepoint track` prints a result for each frame of a video file or a camera."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from eyepoint.cli.options import (
    MaxFacesOption,
    MethodOption,
    MinEyeDistanceOption,
    ModelStoreOption,
    ServiceUrlOption,
)
from eyepoint.cli.setup import create_client, load_pipeline
from eyepoint.cli.summary import TrackingSummary
from eyepoint.errors import DamagedVideoError, VideoError
from eyepoint.options import Options
from eyepoint.pipeline.timing import StageTimer
from eyepoint.results import FrameResult

if TYPE_CHECKING:
    from eyepoint.video.frames import VideoFrame

type _TrackFunction = Callable[[VideoFrame], FrameResult]
_OutputFormat = Literal["jsonl", "csv"]
# tqdm formats. Progress is counted in seconds of video.
_KNOWN_DURATION_FORMAT = "{l_bar}{bar}| {n:.0f}/{total:.0f} s [{elapsed}<{remaining}]"
_UNKNOWN_DURATION_FORMAT = "{n:.0f} s [{elapsed}]"


def track_faces(
    source: Annotated[str, Argument(description="A video file, or the index of a camera.")],
    service_url: ServiceUrlOption = None,
    method: MethodOption = None,
    output_format: Annotated[
        _OutputFormat, Option("--format", description="The format of the standard output.")
    ] = "jsonl",
    annotated_video_path: Annotated[
        Path | None, Option("--draw", description="An annotated video to write, such as out.mp4.")
    ] = None,
    max_faces: MaxFacesOption = 100,
    min_eye_distance: MinEyeDistanceOption = None,
    model_store: ModelStoreOption = None,
) -> None:
    """Track the eyes in a video. The exit status is 1 if the video is truncated or corrupt."""
    query = {"method": method, "max_faces": max_faces, "min_eye_distance": min_eye_distance}
    Options.parse_values(query)
    source_path = Path(source)
    if annotated_video_path and _is_same_file(annotated_video_path, source_path):
        raise VideoError("--draw is the same file as the source video.")
    is_camera = source.isdecimal() and not source_path.is_file()
    if service_url:
        tracker_context = _open_remote_tracker(query, service_url)
    else:
        tracker_context = _open_local_tracker(query, model_store)
    summary = TrackingSummary()
    try:
        with tracker_context as track_frame:
            video_source = int(source) if is_camera else source_path
            _process_video(video_source, track_frame, output_format, annotated_video_path, summary)
    except KeyboardInterrupt:
        if not is_camera:  # Ctrl-C is the normal way to end a camera's stream.
            raise
    except DamagedVideoError as error:
        print(f"eyepoint: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
    finally:
        print(summary, end="", file=sys.stderr)


def _is_same_file(first_path: Path, second_path: Path) -> bool:
    return first_path.exists() and second_path.exists() and first_path.samefile(second_path)


def _process_video(
    source: Path | int,
    track_frame: _TrackFunction,
    output_format: _OutputFormat,
    annotated_video_path: Path | None,
    summary: TrackingSummary,
) -> None:
    """Track and print every frame of `source`, a file or a camera index, and update `summary`."""
    from tqdm import tqdm

    from eyepoint.video.reader import Camera, VideoFile

    video = Camera(source) if isinstance(source, int) else VideoFile(source)
    with ExitStack() as stack:
        if annotated_video_path:
            from eyepoint.cli.drawing import draw_result
            from eyepoint.video.writer import VideoWriter

            video_writer = VideoWriter(annotated_video_path)
            stack.enter_context(closing(video_writer))
        write_result = _create_result_writer(output_format)
        bar_format = _KNOWN_DURATION_FORMAT if video.duration_seconds else _UNKNOWN_DURATION_FORMAT
        progress_bar = stack.enter_context(
            tqdm(total=video.duration_seconds, bar_format=bar_format, disable=None)
        )
        frame: VideoFrame
        for frame in stack.enter_context(closing(video.iter_frames())):
            result = track_frame(frame)
            write_result(result)
            if annotated_video_path:
                video_writer.write_frame(draw_result(frame.to_rgb_image(), result), frame.time)
            progress_seconds = min(frame.time, video.duration_seconds or frame.time)
            progress_bar.update(progress_seconds - progress_bar.n)
            summary.add_result(result)


def _create_result_writer(output_format: _OutputFormat) -> Callable[[FrameResult], None]:
    """Return a function that writes one result to standard output."""
    from eyepoint.tabular import FrameCsvWriter

    # Line buffering delivers each frame's result to a pipe without delay.
    sys.stdout.reconfigure(encoding="utf-8", newline="", line_buffering=True)  # type: ignore[union-attr]
    if output_format == "csv":
        return FrameCsvWriter(sys.stdout).write
    return lambda result: print(result.model_dump_json())


@contextmanager
def _open_local_tracker(
    query: dict[str, Any], model_store: Path | None
) -> Iterator[_TrackFunction]:
    def track_frame(frame: VideoFrame) -> FrameResult:
        timer = StageTimer()
        return video_pipeline.process_frame(frame.to_pyramid(), frame.time, timer)

    with load_pipeline(model_store) as pipeline:
        from eyepoint.pipeline.video_pipeline import VideoPipeline

        video_pipeline = VideoPipeline(pipeline, Options.parse_values(query))
        yield track_frame


@contextmanager
def _open_remote_tracker(query: dict[str, Any], service_url: str) -> Iterator[_TrackFunction]:
    def track_frame(frame: VideoFrame) -> FrameResult:
        return stream.update(frame.to_pyramid().get_upright_pixels(), frame.time)

    with create_client(service_url) as client, client.stream(**query) as stream:
        yield track_frame
