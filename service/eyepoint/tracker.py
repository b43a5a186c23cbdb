"""`Tracker`, the library's entry point for video."""

from time import monotonic

from eyepoint.inputs import Channels, Image
from eyepoint.locator import Locator, get_pipeline
from eyepoint.options import Options
from eyepoint.pipeline.timing import StageTimer
from eyepoint.pipeline.video_pipeline import VideoPipeline
from eyepoint.results import FrameResult, Method


class Tracker:
    """Tracks the faces in one video, on one thread at a time. Trackers may share a `Locator`."""

    def __init__(
        self,
        locator: Locator,
        *,
        method: Method | None = None,
        max_faces: int = 100,
        min_eye_distance: float | None = None,
    ) -> None:
        """The options are those of `Locator.locate`."""
        self._options = Options.parse_values(
            {"method": method, "max_faces": max_faces, "min_eye_distance": min_eye_distance}
        )
        self._image_pipeline = get_pipeline(locator)
        self._video_pipeline = VideoPipeline(self._image_pipeline, self._options)
        self._start_time = monotonic()

    def update(
        self, image: Image, time: float | None = None, *, channels: Channels | None = None
    ) -> FrameResult:
        """Process the next frame. An `image` that cannot be read leaves the tracker unchanged.

        `time` is the frame's timestamp in seconds. The default is the tracker's age.
        """
        timer = StageTimer()
        if time is None:
            time = monotonic() - self._start_time
        source = self._image_pipeline.open_image(image, self._options, channels)
        return self._video_pipeline.process_frame(source, time, timer)
