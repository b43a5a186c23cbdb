"""The pipeline for one image: open, decode, detect faces, localize eyes, build the result."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from eyepoint.decoding import ImageFile
from eyepoint.detection.detector import compute_default_min_eye_distance, compute_search_area
from eyepoint.detection.types import FaceDetection
from eyepoint.errors import MethodUnavailableError, TooManyPixelsError
from eyepoint.imaging.lazy_pyramid import LazyPyramid
from eyepoint.imaging.pixels import convert_to_gray, ensure_contiguous, validate_image_array
from eyepoint.imaging.pyramid import MIN_SAMPLING_STEP, Pyramid
from eyepoint.inputs import Channels, Image, read_image_bytes
from eyepoint.localization.analyzer import FacePrediction
from eyepoint.models.store import ModelStore, get_bundled_store_path
from eyepoint.options import MAX_PIXELS, MAX_SEARCH_AREA, Options, check_pixel_count
from eyepoint.pipeline.loading import Models, load_cached_models, load_models
from eyepoint.pipeline.result_builder import build_face
from eyepoint.pipeline.timing import StageTimer
from eyepoint.results import Face, Method, Result
from eyepoint.runtime.cpus import count_usable_cpus
from eyepoint.runtime.fork_guard import FORK_GUARD
from eyepoint.runtime.thread_pool import SearchPool

type ImageSource = ImageFile | Pyramid
"""An image that has passed the size limits: an encoded file, or decoded pixels."""


@dataclass(frozen=True)
class PipelineConfig:
    default_method: Method = "net"
    max_pixels: int = MAX_PIXELS
    max_search_area: int = MAX_SEARCH_AREA
    thread_count: int | None = None
    """The size of the eye localizers' thread pool. None gives one thread for each usable CPU."""


class Pipeline:
    """Holds the models, and no state between images. Any number of threads may share one."""

    def __init__(self, store: ModelStore, config: PipelineConfig, models: Models) -> None:
        self._store, self.config = store, config
        self.manifest, self.model_version = store.manifest, store.manifest.version
        self.detector, self._analyzer = models
        self.localizers = models.analyzer.localizers
        self._size_tolerance = store.get_entry("verifier").thresholds["size_tolerance"]
        self.search_pool = SearchPool(config.thread_count or count_usable_cpus())

    @classmethod
    def load(
        cls, store_path: str | os.PathLike[str] | None = None, config: PipelineConfig | None = None
    ) -> Self:
        """Load the model store at `store_path`, or else the bundled one."""
        store = ModelStore.read(Path(store_path or get_bundled_store_path()))
        return cls(store, config or PipelineConfig(), load_models(store))

    def locate_image(
        self, image: Image, options: Options, channels: Channels | None = None
    ) -> Result:
        """Open a caller's path, bytes or array, and process it."""
        timer = StageTimer()
        return self.process_image(self.open_image(image, options, channels), options, timer)

    def process_image(
        self, source: ImageSource, options: Options, timer: StageTimer | None = None
    ) -> Result:
        """Run every stage. Pass a `timer` to include the time that was spent before this call."""
        method, timer = self.resolve_method(options), timer or StageTimer()
        with FORK_GUARD:
            pyramid = self.decode_image(source, options)
            timer.record_stage("decode")
            detections = self.detect_faces(pyramid, options)
            timer.record_stage("faces")
            predictions = self.localize_eyes(pyramid, detections, method)
        return self.build_result(source, options, map(build_face, predictions), timer)

    def open_image(self, image: Image, options: Options, channels: Channels | None) -> ImageSource:
        """Validate a caller's path, bytes or array against the size limits."""
        if not isinstance(image, np.ndarray):
            return self.open_file(read_image_bytes(image), options)
        validate_image_array(image, channels)
        self._check_size(image.shape[1], image.shape[0], options)
        image, channels = ensure_contiguous(image, channels)
        if image.dtype == np.uint8 and image.shape[2:] > (1,):
            return LazyPyramid(image, partial(convert_to_gray, channels=channels))
        with FORK_GUARD:
            return Pyramid(convert_to_gray(image, channels))

    def open_file(self, data: bytes, options: Options) -> ImageFile:
        """Read a file's header and validate its size, without decoding any pixels."""
        file = ImageFile(data)
        self._check_size(file.width, file.height, options)
        return file

    def decode_image(self, source: ImageSource, options: Options) -> Pyramid:
        """Decode `source`, downscaled only if the smallest requested face loses no accuracy.

        With the default `min_eye_distance`, that is always at full size.
        """
        if isinstance(source, Pyramid):
            return source
        localizer = self.localizers[self.resolve_method(options)]
        required_eye_distance = localizer.entry.thresholds["sharp"] * MIN_SAMPLING_STEP
        min_eye_distance = get_min_eye_distance(source.width, source.height, options)
        return source.decode_gray(min_eye_distance / required_eye_distance)

    def detect_faces(self, pyramid: Pyramid, options: Options) -> list[FaceDetection]:
        """Return the faces that `options` requests, largest first."""
        detections = self.detector.detect_faces(pyramid, options.min_eye_distance)
        detections = [face for face in detections if self.is_large_enough(face, options)]
        detections.sort(key=lambda face: abs(face.eyes.eye_vector), reverse=True)
        return detections[: options.max_faces]

    def localize_eyes(
        self, pyramid: Pyramid, detections: Sequence[FaceDetection], method: Method
    ) -> list[FacePrediction]:
        """Return the eyes and landmarks of each of `detections`, in the same order."""
        return self._analyzer.analyze_faces(pyramid, detections, method, self.search_pool)

    def build_result(
        self, source: ImageSource, options: Options, faces: Iterable[Face], timer: StageTimer
    ) -> Result:
        """Filter and sort `faces` by their final eye distance, and end the "eyes" stage."""
        faces = [face for face in faces if face.eye_distance >= (options.min_eye_distance or 0)]
        faces.sort(key=lambda face: face.eye_distance, reverse=True)
        timer.record_stage("eyes")
        return Result(
            width=source.width,
            height=source.height,
            exif_orientation=source.orientation if isinstance(source, ImageFile) else 1,
            method=self.resolve_method(options),
            model_version=self.model_version,
            faces=faces,
            timing_ms=timer.build_timing(),
        )

    def is_large_enough(self, detection: FaceDetection, options: Options) -> bool:
        """Return True if the eye distance may reach `min_eye_distance` after localization."""
        return abs(detection.eyes.eye_vector) * self._size_tolerance >= (
            options.min_eye_distance or 0
        )

    def resolve_method(self, options: Options) -> Method:
        """Return the requested or default method, or raise if the store lacks it."""
        method = options.method or self.config.default_method
        if method not in self.localizers:
            available = ", ".join(self.localizers) or "none"
            raise MethodUnavailableError(
                f"The model store lacks {method}. Its methods: {available}."
            )
        return method

    def close(self) -> None:
        self.search_pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, tuple[ModelStore, PipelineConfig]]:
        """Pickle the weights too, so that the receiver needs no shared disk."""
        return _restore_pipeline, (self._store, self.config)

    def _check_size(self, width: int, height: int, options: Options) -> None:
        check_pixel_count(width, height, self.config.max_pixels)
        max_area = self.config.max_search_area
        if compute_requested_area(width, height, options) > max_area:
            allowed_eye_distance = math.ceil(math.sqrt(width * height / max_area))
            raise TooManyPixelsError(
                f"The image is {width}x{height}, and the limit on the area searched is "
                f"{max_area:,} times min_eye_distance squared (EYEPOINT_MAX_SEARCH_AREA). "
                f"Raise min_eye_distance to {allowed_eye_distance}, or crop the image."
            )


def get_min_eye_distance(width: int, height: int, options: Options) -> float:
    """Return the eye distance of the smallest face to search for, in pixels."""
    return options.min_eye_distance or compute_default_min_eye_distance(width, height)


def compute_requested_area(width: int, height: int, options: Options) -> float:
    """Return the image's area in units of the minimum eye distance squared."""
    return compute_search_area(width, height, get_min_eye_distance(width, height, options))


def _restore_pipeline(store: ModelStore, config: PipelineConfig) -> Pipeline:
    # A process pool unpickles a pipeline for every task, and loading takes longer than a task.
    return Pipeline(store, config, load_cached_models(store))
