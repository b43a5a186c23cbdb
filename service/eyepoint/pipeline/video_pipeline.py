"""The pipeline for video: decode, track faces, localize eyes, filter, detect blinks."""

import itertools
from collections.abc import Sequence

from eyepoint.detection.types import FaceDetection
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.localization.analyzer import FacePrediction
from eyepoint.models.manifest import LANDMARK_PREFIX
from eyepoint.options import Options, validate_timestamp
from eyepoint.pipeline.image_pipeline import ImageSource, Pipeline, get_min_eye_distance
from eyepoint.pipeline.result_builder import build_face
from eyepoint.pipeline.timing import StageTimer
from eyepoint.results import Blink, Face, FrameResult
from eyepoint.runtime.fork_guard import FORK_GUARD
from eyepoint.tracking.blinks import extract_eyelids
from eyepoint.tracking.config import TrackerConfig
from eyepoint.tracking.eye_cache import EyeCacheEntry, extract_eye_patch
from eyepoint.tracking.track import Track
from eyepoint.tracking.track_manager import TrackManager


class VideoPipeline:
    """Holds the state of one video. Only one thread at a time may use it."""

    def __init__(
        self, pipeline: Pipeline, options: Options, config: TrackerConfig | None = None
    ) -> None:
        self._pipeline, self.options, self._config = pipeline, options, config or TrackerConfig()
        self._method = pipeline.resolve_method(options)
        self._frame_indices = itertools.count()
        self._track_ids = itertools.count()
        self._track_manager: TrackManager | None = None

        # `ipd` and `zep` depend on the refinement network's eye positions and eye states, so they
        # need its output for every frame.
        self._use_templates = self._method == "net"
        # The eye cache cannot tell whether a landmark outside the eyes has moved.
        has_landmarks = any(name.startswith(LANDMARK_PREFIX) for name in pipeline.manifest.models)
        self._use_eye_cache = self._use_templates and not has_landmarks
        cnn = pipeline.localizers.get("net")
        self._eyelid_localizer = cnn if cnn and "openness" in cnn.entry.outputs else None

    def process_frame(self, source: ImageSource, time: float, timer: StageTimer) -> FrameResult:
        """Run every stage. An invalid `time` or an undecodable `source` changes no state."""
        time = validate_timestamp(time)
        with FORK_GUARD:
            pyramid = self._pipeline.decode_image(source, self.options)
            timer.record_stage("decode")
            tracks = self._select_tracks(self._update_tracks(pyramid, time))
            # Filtering the detections first keeps their jitter out of the localizer's input.
            detections = [track.filter.filter_detection(track.detection, time) for track in tracks]
            timer.record_stage("faces")
            predictions = self._localize_eyes(pyramid, tracks, detections)
            faces = self._build_filtered_faces(tracks, predictions, time)
            blinks = self._detect_blinks(pyramid, tracks, predictions, time)
        result = self._pipeline.build_result(source, self.options, faces, timer)
        frame_index = next(self._frame_indices)
        return FrameResult(**dict(result), frame=frame_index, time=time, blinks=blinks)

    def _update_tracks(self, pyramid: Pyramid, time: float) -> list[Track]:
        """Predict, verify, detect new faces and associate; or restart after a discontinuity."""
        if self._track_manager and self._track_manager.can_continue(pyramid, time):
            return self._track_manager.update(pyramid, time)
        self._track_manager = TrackManager(
            self._pipeline.detector,
            pyramid,
            time,
            min_eye_distance=get_min_eye_distance(pyramid.width, pyramid.height, self.options),
            track_ids=self._track_ids,
            use_templates=self._use_templates,
            config=self._config,
        )
        return self._track_manager.tracks

    def _select_tracks(self, tracks: Sequence[Track]) -> list[Track]:
        """Return the tracks to report, and record the choice for the next frame's hysteresis."""
        selected_tracks = [
            track
            for track in tracks
            if track.is_visible
            and track.is_confirmed
            and self._pipeline.is_large_enough(track.detection, self.options)
        ]
        if len(selected_tracks) > self.options.max_faces:
            selected_tracks.sort(key=self._compute_priority, reverse=True)
            del selected_tracks[self.options.max_faces :]
        for track in tracks:
            track.was_reported = track in selected_tracks
        return selected_tracks

    def _compute_priority(self, track: Track) -> float:
        """Favor reported tracks, so that two faces of similar size do not alternate."""
        hysteresis = self._config.lifecycle.replacement_size_ratio if track.was_reported else 1
        return abs(track.detection.eyes.eye_vector) * hysteresis

    def _localize_eyes(
        self, pyramid: Pyramid, tracks: Sequence[Track], detections: Sequence[FaceDetection]
    ) -> list[FacePrediction]:
        """Return one prediction for each track. The cache misses run in one batch."""
        if not self._use_eye_cache:
            return self._pipeline.localize_eyes(pyramid, detections, self._method)
        config = self._config.eye_cache
        predictions: dict[Track, FacePrediction] = {}
        misses = []
        for track, detection in zip(tracks, detections, strict=True):
            eye_patch = extract_eye_patch(pyramid, track.roi, config)
            if track.eye_cache and track.eye_cache.is_valid_for(eye_patch):
                predictions[track] = track.eye_cache.transform_prediction(detection, track.roi)
            else:
                misses.append((track, detection, eye_patch))
        missed_detections = [detection for _, detection, _ in misses]
        new_predictions = self._pipeline.localize_eyes(pyramid, missed_detections, self._method)
        for (track, _, eye_patch), prediction in zip(misses, new_predictions, strict=True):
            predictions[track] = prediction
            track.eye_cache = EyeCacheEntry(prediction, track.roi, eye_patch, config)
        return [predictions[track] for track in tracks]

    def _build_filtered_faces(
        self, tracks: Sequence[Track], predictions: Sequence[FacePrediction], time: float
    ) -> list[Face]:
        faces = []
        for track, prediction in zip(tracks, predictions, strict=True):
            filtered = track.filter.filter_prediction(prediction, time, track.detection.size)
            faces.append(build_face(filtered, track.id))
        return faces

    def _detect_blinks(
        self,
        pyramid: Pyramid,
        tracks: Sequence[Track],
        predictions: Sequence[FacePrediction],
        time: float,
    ) -> list[Blink] | None:
        """Return the blinks that end at this frame, or None if no model predicts openness."""
        if self._eyelid_localizer is None:
            return None
        if self._method != "net":  # `ipd` and `zep` do not predict openness.
            detections = [prediction.detection for prediction in predictions]
            predictions = self._pipeline.localize_eyes(pyramid, detections, "net")
        blinks = []
        for track, prediction in zip(tracks, predictions, strict=True):
            eyelids = extract_eyelids(prediction, self._eyelid_localizer, self._config.blinks)
            if blink := track.blink_detector.update(eyelids, time):
                blinks.append(blink)
        return blinks
