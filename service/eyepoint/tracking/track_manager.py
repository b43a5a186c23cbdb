"""Creates, updates and deletes tracks: predict, verify, detect new faces, associate."""

from collections.abc import Iterator, Sequence

from eyepoint.detection.detector import DECISION_LOGIT, FaceDetector
from eyepoint.detection.nms import apply_nms, exclude_overlapping
from eyepoint.detection.types import FaceDetection
from eyepoint.imaging.geometry import EyePair
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.tracking.association import associate_observations
from eyepoint.tracking.config import TrackerConfig
from eyepoint.tracking.incremental_detection import IncrementalDetector
from eyepoint.tracking.scene_cuts import Appearance, Scene, compute_scene
from eyepoint.tracking.template_matching import FaceTemplate
from eyepoint.tracking.track import Observation, Track


class TrackManager:
    """Holds the tracks of one continuous sequence of frames that have the same size."""

    def __init__(
        self,
        detector: FaceDetector,
        first_frame: Pyramid,
        time: float,
        *,
        min_eye_distance: float,
        track_ids: Iterator[int],
        use_templates: bool,
        config: TrackerConfig,
    ) -> None:
        """Run a full detection on `first_frame`, and confirm a track for each face at once."""
        self._detector, self._track_ids, self._config = detector, track_ids, config
        self._use_templates = use_templates
        self._incremental_detector = IncrementalDetector(detector, min_eye_distance, config.scan)
        self._frame_size = first_frame.width, first_frame.height
        self._previous_time = time
        self._scene = compute_scene(first_frame, None, config.scene_cuts)

        faces = detector.detect_faces(first_frame, min_eye_distance)
        faces.sort(key=lambda face: abs(face.eyes.eye_vector), reverse=True)
        observations = self._build_observations(first_frame, faces, self._scene)
        self.tracks = [Track(observation, time, config) for observation in observations]
        """Every track, oldest first, including the tentative and the lost ones."""
        for track in self.tracks:
            track.id = next(track_ids)

    def can_continue(self, pyramid: Pyramid, time: float) -> bool:
        """Return False for a new frame size, an earlier `time`, or a gap that no track survives."""
        return (pyramid.width, pyramid.height) == self._frame_size and (
            0 <= time - self._previous_time <= self._config.lifecycle.lost_timeout_seconds
        )

    def update(self, pyramid: Pyramid, time: float) -> list[Track]:
        """Advance to the next frame, and return `tracks`."""
        config, detect_new_faces = self._config, self._incremental_detector.detect_new_faces
        scan_seconds = max(time - self._previous_time, config.scan.min_frame_interval_seconds)
        self._previous_time = time
        timeout_seconds = config.lifecycle.lost_timeout_seconds
        tracks = [track for track in self.tracks if time - track.last_seen_time <= timeout_seconds]

        # Fast path: if every template matches and no face is new, no track needs verification.
        new_faces: list[FaceDetection] = []
        if template_rois := self._match_templates(pyramid, tracks, time):
            for track, roi in template_rois.items():
                track.update_from_template(roi, time)
            known_faces = [track.detection for track in template_rois]
            new_faces = detect_new_faces(pyramid, known_faces, scan_seconds)
            if not new_faces:
                self.tracks = tracks
                return tracks
            scan_seconds = 0  # This frame's scan budget is spent.

        predicted_rois = [track.predict_damped_roi(time) for track in tracks]
        faces = new_faces + self._verify_tracks(pyramid, tracks, predicted_rois)
        faces = apply_nms(faces + detect_new_faces(pyramid, faces, scan_seconds))
        self._scene = compute_scene(pyramid, self._scene, config.scene_cuts)
        observations = self._build_observations(pyramid, faces, self._scene)
        matches = associate_observations(tracks, observations, time, config)
        self.tracks = self._apply_matches(tracks, observations, matches, time)
        return self.tracks

    def _match_templates(
        self, pyramid: Pyramid, tracks: Sequence[Track], time: float
    ) -> dict[Track, EyePair] | None:
        """Return each visible track's ROI, or None if any of them needs verification."""
        if not self._use_templates:
            return None
        config = self._config.template
        visible_tracks = [track for track in tracks if track.is_visible]
        has_lost_track = len(visible_tracks) < len(tracks)
        max_age = config.max_age_while_lost_seconds if has_lost_track else config.max_age_seconds
        for track in visible_tracks:
            if not track.is_confirmed or time - track.last_verified_time > max_age:
                return None
        rois = {}
        for track in visible_tracks:
            roi = track.appearance.template.find_roi(pyramid, track.predict_roi(time))
            if roi is None:
                return None
            rois[track] = roi
        return rois

    def _verify_tracks(
        self, pyramid: Pyramid, tracks: Sequence[Track], predicted_rois: list[EyePair]
    ) -> list[FaceDetection]:
        """Run the refinement network on `predicted_rois`, and search around each that failed."""
        detector, thresholds = self._detector, self._detector.thresholds
        # A predicted ROI has a high prior, so both thresholds are lower than for a proposal.
        faces = detector.verify_rois(
            pyramid, predicted_rois, DECISION_LOGIT, thresholds.min_face_logit
        )
        strong_faces = [face for face in faces if face.logit > thresholds.high_confidence_logit]
        nearby_rois = []
        for track, roi in zip(tracks, predicted_rois, strict=True):
            # After a fast motion the network can converge on half of the face, with a low logit.
            # A track that had a high logit therefore counts as failed unless it has one again.
            was_strong = track.detection.logit > thresholds.high_confidence_logit
            known_faces = strong_faces if was_strong else faces
            if exclude_overlapping(known_faces, [roi]):
                proposed_rois = detector.propose_nearby_rois(pyramid, roi)
                nearby_rois += exclude_overlapping(known_faces, proposed_rois)
        return faces + detector.verify_rois(pyramid, nearby_rois, thresholds.min_face_logit)

    def _build_observations(
        self, pyramid: Pyramid, faces: Sequence[FaceDetection], scene: Scene
    ) -> list[Observation]:
        return [
            Observation(
                face,
                Appearance(scene, FaceTemplate(pyramid, face.roi, self._config.template)),
                is_confident=face.logit > self._detector.thresholds.min_face_logit,
            )
            for face in faces
        ]

    def _apply_matches(
        self,
        tracks: Sequence[Track],
        observations: Sequence[Observation],
        matches: Sequence[Track | None],
        time: float,
    ) -> list[Track]:
        """Update the matched tracks, and return the surviving tracks followed by the new ones."""
        for track in tracks:
            track.is_visible = False
        new_tracks = []
        for observation, match in zip(observations, matches, strict=True):
            if match is not None:
                match.update_from_observation(observation, time)
                if not match.is_confirmed:
                    match.id = next(self._track_ids)
            elif observation.is_confident:
                new_tracks.append(Track(observation, time, self._config))
        # An unmatched tentative track was probably a false positive.
        return [track for track in tracks if track.is_confirmed] + new_tracks
