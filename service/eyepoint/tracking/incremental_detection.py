"""Scans for new faces a few tiles at a time, so that no frame pays for a full detection."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from eyepoint.detection.detector import FaceDetector
from eyepoint.detection.nms import exclude_overlapping
from eyepoint.detection.proposal_network import ProposalNetwork
from eyepoint.detection.scales import QUARTER_ROTATIONS, Tile, find_nearest_rotation
from eyepoint.detection.types import FaceDetection
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.tracking.config import ScanConfig

_UPRIGHT = QUARTER_ROTATIONS[0]


class _ScanTask(NamedTuple):
    network: ProposalNetwork
    tile: Tile
    is_fallback: bool
    """A fallback pass verifies only its best proposals, and with a higher threshold."""

    @property
    def area_pixels(self) -> int:
        return self.tile.width * self.tile.height


class IncrementalDetector:
    """Spreads the detector's passes over a scan cycle, in proportion to the elapsed time."""

    def __init__(self, detector: FaceDetector, min_eye_distance: float, config: ScanConfig) -> None:
        self._detector, self._min_eye_distance, self._config = detector, min_eye_distance, config
        self._pending_tasks: deque[_ScanTask] = deque()
        self._cycle_area_pixels = 0
        self._budget_cycles = 0.0  # The fraction of a cycle that is due and not yet scanned.

    def detect_new_faces(
        self, pyramid: Pyramid, known_faces: Sequence[FaceDetection], elapsed_seconds: float
    ) -> list[FaceDetection]:
        """Scan the tiles that are due, and return the faces that are not among `known_faces`."""
        if not self._pending_tasks:
            self._pending_tasks.extend(self._plan_cycle(pyramid, known_faces))
            self._cycle_area_pixels = sum(task.area_pixels for task in self._pending_tasks)
        new_faces: list[FaceDetection] = []
        for task in self._pop_due_tasks(elapsed_seconds):
            new_faces += self._scan_tile(pyramid, task, [*known_faces, *new_faces])
        return new_faces

    def _plan_cycle(
        self, pyramid: Pyramid, known_faces: Sequence[FaceDetection]
    ) -> list[_ScanTask]:
        """Return the primary pass, upright and at each known face's rotation, then fallbacks."""
        detector, network = self._detector, self._detector.proposal_network
        min_eye_distance, side = self._min_eye_distance, self._config.tile_side_pixels
        rotations = dict.fromkeys(
            [_UPRIGHT, *(find_nearest_rotation(face.eye_vector) for face in known_faces)]
        )
        primary_tasks = [
            _ScanTask(network, tile, is_fallback=False)
            for rotation in rotations
            for tile in network.scale_config.get_tiles(pyramid, min_eye_distance, rotation, side)
        ]
        if not known_faces:
            return primary_tasks + [
                _ScanTask(fallback_pass.proposal_network, tile, is_fallback=True)
                for fallback_pass in detector.iter_fallback_passes(pyramid, min_eye_distance, side)
                for tile in fallback_pass.tiles
            ]
        mean_rotation = find_nearest_rotation(sum(face.eye_vector for face in known_faces))
        upscaled_tiles = detector.get_group_tiles(
            pyramid, known_faces, min_eye_distance, side, mean_rotation
        )
        return primary_tasks + [
            _ScanTask(network, tile, is_fallback=True) for tile in upscaled_tiles
        ]

    def _pop_due_tasks(self, elapsed_seconds: float) -> list[_ScanTask]:
        config = self._config
        # A cycle may overrun by one frame, and a new track needs one more frame to be confirmed.
        cycle_seconds = max(
            config.max_latency_seconds - 2 * elapsed_seconds, config.min_cycle_seconds
        )
        self._budget_cycles = min(self._budget_cycles + elapsed_seconds / cycle_seconds, 1)
        due_tasks: list[_ScanTask] = []
        while self._pending_tasks:
            area_pixels = self._pending_tasks[0].area_pixels
            # Without rounding, a floating-point error could delay a cycle's last tile by a frame.
            budget_pixels = round(self._budget_cycles * self._cycle_area_pixels)
            joins_previous_tile = bool(due_tasks) and area_pixels <= config.small_tile_area_pixels
            if area_pixels > budget_pixels and not joins_previous_tile:
                break
            due_tasks.append(self._pending_tasks.popleft())
            self._budget_cycles -= area_pixels / self._cycle_area_pixels
        return due_tasks

    def _scan_tile(
        self, pyramid: Pyramid, task: _ScanTask, known_faces: Sequence[FaceDetection]
    ) -> list[FaceDetection]:
        detector, thresholds = self._detector, self._detector.thresholds
        proposals = task.network.propose_per_rotation(
            pyramid, [task.tile], thresholds.min_proposal_logit, QUARTER_ROTATIONS
        )
        rois = [
            proposal.roi
            for proposal in proposals
            if not known_faces or detector.is_plausible_proposal(proposal, self._min_eye_distance)
        ]
        rois = exclude_overlapping(known_faces, rois)
        if not task.is_fallback:
            return detector.verify_rois(pyramid, rois, thresholds.min_face_logit)
        top_k = int(thresholds.upscale_top_k) * len(task.network.rotations)
        return detector.verify_rois(pyramid, rois[:top_k], thresholds.min_fallback_face_logit)
