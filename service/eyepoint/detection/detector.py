"""The face detector: passes of a proposal network, each followed by the refinement network."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

from eyepoint.detection.config import Thresholds
from eyepoint.detection.nms import apply_nms, exclude_overlapping, get_logit
from eyepoint.detection.proposal_network import Proposal, ProposalNetwork
from eyepoint.detection.refinement_network import RefinementNetwork
from eyepoint.detection.scales import QUARTER_ROTATIONS, Tile, find_nearest_rotation
from eyepoint.detection.types import FaceDetection
from eyepoint.imaging.geometry import EyePair, PatchSpec
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.models.store import ModelStore

DECISION_LOGIT = 0.0
"""The logit of a probability of 0.5. A face that was already accepted needs only this to stay."""

_UPRIGHT = QUARTER_ROTATIONS[0]
_NON_UPRIGHT_ROTATIONS = QUARTER_ROTATIONS[1:]

_NEARBY_TILE_SIDE_PIXELS = 80
# The expected face's size in that tile, as a multiple of the proposal network's smallest face.
_NEARBY_FACE_SIZE_RATIO = 2.0
_NEARBY_TOP_K = 2

# The default `min_eye_distance` is this fraction of the image's longer side, within these bounds.
_DEFAULT_EYE_DISTANCE_FRACTION = 0.025
_MIN_DEFAULT_EYE_DISTANCE_PIXELS = 20
_MAX_DEFAULT_EYE_DISTANCE_PIXELS = 40


class DetectionPass(NamedTuple):
    """A fallback pass: the network that it runs, and the tiles that it scans."""

    proposal_network: ProposalNetwork
    tiles: Sequence[Tile]
    top_k: float
    """The number of proposals to verify. It is rounded down."""


@dataclass(frozen=True)
class FaceDetector:
    """Detects faces with five kinds of pass. Each proposes faces in some tiles and verifies them.

    1. The primary pass scans every scale for upright faces. It is the only pass for most images.
    2. The group pass scans one finer scale if a detected face is small, since there may be others.

    If the primary pass finds no face, the fallback passes run in turn until one of them does:

    3. The rotation pass scans for faces at each of `QUARTER_ROTATIONS`. It also runs if the primary
       pass finds only faces of low confidence, because a rotated face can pass for an upright one.
    4. The upscaled pass scans one finer scale, for faces below `min_eye_distance`.
    5. The intermediate-scale pass scans between the scales of the primary pass. With a
       `rotation_proposal_network`, it runs only as part of `_propose_alternative_rois`.

    In every method, `min_eye_distance` is in image pixels, and `max_tile_side` is in tile pixels,
    where 0 means the network's own maximum.
    """

    proposal_network: ProposalNetwork
    rotation_proposal_network: ProposalNetwork | None
    """None if the store lacks the model `turned`. `proposal_network` then scans rotated tiles."""
    refinement_network: RefinementNetwork
    thresholds: Thresholds

    @classmethod
    def load(cls, store: ModelStore) -> Self:
        thresholds = Thresholds.from_manifest(store.get_entry("verifier").thresholds)
        rotation_network = ProposalNetwork(store, "turned") if "turned" in store.weights else None
        return cls(ProposalNetwork(store), rotation_network, RefinementNetwork(store), thresholds)

    def detect_faces(
        self, pyramid: Pyramid, min_eye_distance: float | None = None
    ) -> list[FaceDetection]:
        """Return the faces of `min_eye_distance` or more, and possibly some smaller ones."""
        min_eye_distance = min_eye_distance or compute_default_min_eye_distance(
            pyramid.width, pyramid.height
        )
        faces = self._run_primary_pass(pyramid, min_eye_distance, known_faces=[])
        if not faces:
            for fallback_pass in self.iter_fallback_passes(pyramid, min_eye_distance):
                if faces := self._run_fallback_pass(pyramid, min_eye_distance, fallback_pass):
                    return faces
            return []

        high_confidence_logit = self.thresholds.high_confidence_logit
        if max(map(get_logit, faces)) < high_confidence_logit:
            rotation_pass = self._build_rotation_pass(pyramid, min_eye_distance)
            rotated_faces = self._run_fallback_pass(
                pyramid, min_eye_distance, rotation_pass, _NON_UPRIGHT_ROTATIONS
            )
            if any(face.logit > high_confidence_logit for face in rotated_faces):
                return rotated_faces
        return self._run_group_pass(pyramid, min_eye_distance, faces)

    # The primary pass and the group pass.

    def _run_primary_pass(
        self,
        pyramid: Pyramid,
        min_eye_distance: float,
        known_faces: list[FaceDetection],
        rotation: complex = _UPRIGHT,
    ) -> list[FaceDetection]:
        """Return `known_faces` and the further faces with `rotation`, at every scale."""
        tiles = self.proposal_network.scale_config.get_tiles(pyramid, min_eye_distance, rotation)
        proposals = self.proposal_network.propose_faces(
            pyramid, tiles, self.thresholds.min_proposal_logit
        )
        return self._verify_proposals(pyramid, proposals, known_faces, min_eye_distance)

    def _run_group_pass(
        self,
        pyramid: Pyramid,
        min_eye_distance: float,
        known_faces: list[FaceDetection],
        rotation: complex = _UPRIGHT,
    ) -> list[FaceDetection]:
        """Return `known_faces` and, if one of them is small, further faces at a finer scale."""
        tiles = self.get_group_tiles(pyramid, known_faces, min_eye_distance, rotation=rotation)
        if not tiles:
            return known_faces
        min_logit = self.thresholds.min_fallback_proposal_logit
        proposals = self.proposal_network.propose_faces(pyramid, tiles, min_logit)
        return self._verify_proposals(pyramid, proposals, known_faces)

    def get_group_tiles(
        self,
        pyramid: Pyramid,
        faces: Sequence[FaceDetection],
        min_eye_distance: float,
        max_tile_side: int = 0,
        rotation: complex = _UPRIGHT,
    ) -> Sequence[Tile]:
        """Return the tiles of the group pass, or no tiles if none of `faces` is small."""
        thresholds = self.thresholds
        is_group = len(faces) > 1
        size_ratio = thresholds.small_face_ratio if is_group else thresholds.single_small_face_ratio
        small_eye_distance = min_eye_distance * size_ratio
        for face in faces:
            if face.size < small_eye_distance:
                eye_distance = min_eye_distance / thresholds.group_upscale_factor
                return self._get_single_level_tiles(pyramid, eye_distance, max_tile_side, rotation)
        return ()

    def _verify_proposals(
        self,
        pyramid: Pyramid,
        proposals: Iterable[Proposal],
        known_faces: list[FaceDetection],
        min_eye_distance: float = math.inf,
    ) -> list[FaceDetection]:
        """Return `known_faces` and the `proposals` that are further faces, after NMS.

        `proposals` are in descending order of logit. The default `min_eye_distance` puts no upper
        limit on the size of weak proposals.
        """
        thresholds = self.thresholds
        strong_proposals: list[Proposal] = []
        weak_proposals: list[Proposal] = []
        for proposal in proposals:
            if proposal.logit > thresholds.strong_proposal_logit:
                strong_proposals.append(proposal)
            else:
                weak_proposals.append(proposal)

        # With no known face, the top proposal is assumed to be one, which it usually is. The first
        # batch omits the proposals that overlap it, so most images need no second batch.
        assumed_faces = [] if known_faces else strong_proposals[:1]
        remaining_strong = strong_proposals[len(assumed_faces) :]
        candidates = remaining_strong + self._select_weak_proposals(
            weak_proposals, [*known_faces, *strong_proposals], min_eye_distance
        )
        first_batch = _get_rois(assumed_faces)
        first_batch += exclude_overlapping(known_faces or assumed_faces, _get_rois(candidates))
        faces = known_faces + self.verify_rois(pyramid, first_batch, thresholds.min_face_logit)

        # The second batch has the omitted strong proposals that no detected face overlaps and, if
        # there is still no face, the best weak proposals.
        retry_candidates = remaining_strong
        if not faces:
            retry_candidates = remaining_strong + weak_proposals[: int(thresholds.weak_top_k)]
        if retry_candidates:
            tested_rois = set(first_batch)
            untested_rois = [roi for roi in _get_rois(retry_candidates) if roi not in tested_rois]
            faces += self.verify_rois(
                pyramid, exclude_overlapping(faces, untested_rois), thresholds.min_face_logit
            )
        return apply_nms(faces)

    def _select_weak_proposals(
        self,
        weak_proposals: list[Proposal],
        faces: list[FaceDetection | Proposal],
        min_eye_distance: float,
    ) -> list[Proposal]:
        """Return the weak proposals whose size is plausible beside `faces`.

        Most weak proposals are background, so none is selected if `faces` is empty.
        """
        if not (weak_proposals and faces):
            return []
        smallest_face_size = min([abs(face.eye_vector) for face in faces])
        min_size = smallest_face_size * self.thresholds.min_weak_size_ratio
        return [
            proposal
            for proposal in weak_proposals
            if abs(proposal.eye_vector) > min_size
            and self.is_plausible_proposal(proposal, min_eye_distance)
        ]

    def is_plausible_proposal(self, proposal: Proposal, min_eye_distance: float) -> bool:
        """Return True if `proposal` is strong, or small enough to explain its low logit.

        A large face has enough pixels for a high logit, so a large weak proposal is rarely a face.
        """
        thresholds = self.thresholds
        return (
            proposal.logit > thresholds.strong_proposal_logit
            or abs(proposal.eye_vector) < thresholds.max_weak_size_ratio * min_eye_distance
        )

    # The fallback passes.

    def iter_fallback_passes(
        self, pyramid: Pyramid, min_eye_distance: float, max_tile_side: int = 0
    ) -> Iterator[DetectionPass]:
        """Yield the passes for an image in which the primary pass found no face, in order."""
        thresholds = self.thresholds
        yield self._build_rotation_pass(pyramid, min_eye_distance, max_tile_side)

        # False positives that outrank a small face grow with the area, so `top_k` does too.
        area = compute_search_area(pyramid.width, pyramid.height, min_eye_distance)
        area_ratio = max(area / thresholds.max_prior_area, 1)
        eye_distance = min_eye_distance / thresholds.upscale_factor
        tiles = self._get_single_level_tiles(pyramid, eye_distance, max_tile_side)
        yield DetectionPass(self.proposal_network, tiles, thresholds.upscale_top_k * area_ratio)

        # With a rotation network, its best proposal decides whether these tiles are scanned.
        if not self.rotation_proposal_network:
            tiles = self._get_intermediate_tiles(pyramid, min_eye_distance, max_tile_side)
            yield DetectionPass(self.proposal_network, tiles, thresholds.upscale_top_k)

    def _build_rotation_pass(
        self, pyramid: Pyramid, min_eye_distance: float, max_tile_side: int = 0
    ) -> DetectionPass:
        thresholds = self.thresholds
        # A small image is cheap to scan, so it is scanned for smaller faces.
        eye_distance = math.sqrt(pyramid.width * pyramid.height) / thresholds.rotation_scan_size
        eye_distance = max(eye_distance, min_eye_distance / thresholds.upscale_factor)
        eye_distance = min(eye_distance, min_eye_distance / thresholds.rotation_scale_factor)

        # The rotation network predicts all four rotations from upright tiles.
        network = self.rotation_proposal_network or self.proposal_network
        tile_rotations = (_UPRIGHT,) if self.rotation_proposal_network else _NON_UPRIGHT_ROTATIONS
        tiles = [
            tile
            for rotation in tile_rotations
            for tile in network.scale_config.get_tiles(
                pyramid, eye_distance, rotation, max_tile_side
            )
        ]
        return DetectionPass(network, tiles, thresholds.rotation_top_k)

    def _get_single_level_tiles(
        self,
        pyramid: Pyramid,
        min_eye_distance: float,
        max_tile_side: int,
        rotation: complex = _UPRIGHT,
    ) -> Sequence[Tile]:
        """Return only the finest level's tiles, since the primary pass covers larger faces."""
        return self.proposal_network.scale_config.get_tiles(
            pyramid, min_eye_distance, rotation, max_tile_side, max_level_count=1
        )

    def _get_intermediate_tiles(
        self, pyramid: Pyramid, min_eye_distance: float, max_tile_side: int = 0
    ) -> Sequence[Tile]:
        """Return the tiles of levels whose scales lie between those of the primary pass.

        A face that is missed at one scale is often detected at another.
        """
        eye_distance = min_eye_distance * self.thresholds.upscale_factor
        return self.proposal_network.scale_config.get_tiles(
            pyramid, eye_distance, max_tile_side=max_tile_side
        )

    def _run_fallback_pass(
        self,
        pyramid: Pyramid,
        min_eye_distance: float,
        fallback_pass: DetectionPass,
        rotations: Sequence[complex] = QUARTER_ROTATIONS,
    ) -> list[FaceDetection]:
        """Verify the pass's top proposals. If one is a face, add the others of its orientation."""
        network, tiles, top_k = fallback_pass
        min_logit = self.thresholds.min_fallback_proposal_logit
        proposals = network.propose_per_rotation(pyramid, tiles, min_logit, rotations)
        top_proposals = list(islice(proposals, int(top_k)))  # `proposals` keeps the remainder.
        faces = self._verify_fallback_rois(pyramid, _get_rois(top_proposals))
        if network is self.rotation_proposal_network:
            return self._finish_rotation_pass(pyramid, min_eye_distance, top_proposals, faces)
        if not faces:
            return []
        # A quotient with a positive real part means that the rolls differ by under 90 degrees.
        eye_vector = max(faces, key=get_logit).eye_vector
        aligned_proposals = [
            proposal for proposal in proposals if (proposal.eye_vector / eye_vector).real > 0
        ]
        return self._verify_proposals(pyramid, aligned_proposals, faces)

    def _finish_rotation_pass(
        self,
        pyramid: Pyramid,
        min_eye_distance: float,
        top_proposals: list[Proposal],
        faces: list[FaceDetection],
    ) -> list[FaceDetection]:
        """Repeat the primary and group passes at the rotation of the best of `faces`.

        `faces` are those of the rotation network's `top_proposals` that passed verification.
        The upright network takes over because its ROIs are more accurate and its recall is higher.
        """
        if top_proposals and not faces:
            best_proposal = top_proposals[0]
            if best_proposal.logit > self.thresholds.min_redetect_logit:
                rois = self._propose_alternative_rois(pyramid, min_eye_distance, best_proposal)
                faces = self._verify_fallback_rois(pyramid, rois)
        if not faces:
            return []
        rotation = find_nearest_rotation(max(faces, key=get_logit).eye_vector)
        faces = self._run_primary_pass(pyramid, min_eye_distance, faces, rotation)
        return self._run_group_pass(pyramid, min_eye_distance, faces, rotation)

    def _propose_alternative_rois(
        self, pyramid: Pyramid, min_eye_distance: float, rejected_proposal: Proposal
    ) -> list[EyePair]:
        """Return ROIs near `rejected_proposal` and, if it is upright, at the intermediate scales.

        A strong proposal that fails verification is often an occluded face at the wrong size.
        """
        thresholds = self.thresholds
        rois = self.propose_nearby_rois(pyramid, rejected_proposal.roi)
        if rejected_proposal.rotation != _UPRIGHT:
            return rois
        tiles = self._get_intermediate_tiles(pyramid, min_eye_distance)
        proposals = self.proposal_network.propose_faces(
            pyramid, tiles, thresholds.min_fallback_proposal_logit
        )
        return rois + _get_rois(islice(proposals, int(thresholds.upscale_top_k)))

    def propose_nearby_rois(self, pyramid: Pyramid, expected_roi: EyePair) -> list[EyePair]:
        """Return the best proposals' ROIs in one small, roll-aligned tile around `expected_roi`.

        This recovers a face whose position or size differs from the expected one.
        """
        side = _NEARBY_TILE_SIDE_PIXELS
        eye_distance = (
            self.proposal_network.scale_config.patch_spec.eye_distance * _NEARBY_FACE_SIZE_RATIO
        )
        tile = Tile(
            PatchSpec(side, side, eye_distance).build_transform(expected_roi, 0), side, side
        )
        proposals = self.proposal_network.propose_faces(
            pyramid, [tile], self.thresholds.min_proposal_logit
        )
        return _get_rois(islice(proposals, _NEARBY_TOP_K))

    def _verify_fallback_rois(self, pyramid: Pyramid, rois: list[EyePair]) -> list[FaceDetection]:
        """Like `verify_rois`, but with the stricter criteria of the fallback passes."""
        thresholds = self.thresholds
        return [
            face
            for face in self.verify_rois(pyramid, rois, thresholds.min_fallback_face_logit)
            if face.logit > thresholds.high_confidence_logit or self._is_reverified(pyramid, face)
        ]

    def _is_reverified(self, pyramid: Pyramid, face: FaceDetection) -> bool:
        """Run the refinement network again on `face.roi`.

        Among many ROIs, one on a texture such as fur may pass by chance, but it rarely does twice.
        """
        repeats = self._refine_rois(pyramid, [face.roi], self.thresholds.underexposure_level)
        return any(repeat.logit > DECISION_LOGIT for repeat in repeats)

    # Refinement, which all passes share.

    def verify_rois(
        self,
        pyramid: Pyramid,
        rois: list[EyePair],
        min_logit: float,
        early_accept_logit: float | None = None,
    ) -> list[FaceDetection]:
        """Return the faces at `rois`, after up to three iterations of the refinement network.

        Each iteration runs on the ROIs that the previous one predicted, except those that overlap
        an accepted face. The first accepts a converged face above `early_accept_logit`, which
        defaults to the threshold of that name. The others accept a face above `min_logit`.
        """
        if not rois:
            return []
        thresholds = self.thresholds
        if early_accept_logit is None:
            early_accept_logit = thresholds.early_accept_logit
        faces = []

        second_rois = []
        for face in self._refine_rois(pyramid, rois):
            if face.logit > early_accept_logit and face.roi_shift < thresholds.max_converged_shift:
                faces.append(face)
            elif face.logit > thresholds.min_refine_logit:
                second_rois.append(face.roi)
        second_rois = exclude_overlapping(faces, second_rois)
        if not second_rois:
            return faces

        third_rois = []
        for face in self._refine_rois(pyramid, second_rois, thresholds.underexposure_level):
            if face.logit > min_logit:
                faces.append(face)
            elif face.logit > thresholds.min_second_refine_logit:
                third_rois.append(face.roi)
        third_rois = exclude_overlapping(faces, third_rois)
        if not third_rois:
            return faces

        for face in self._refine_rois(pyramid, third_rois, thresholds.underexposure_level):
            if face.logit > min_logit:
                faces.append(face)
        return faces

    def _refine_rois(
        self, pyramid: Pyramid, rois: list[EyePair], underexposure_level: float = 0
    ) -> list[FaceDetection]:
        """Run one refinement iteration, and add a log prior for the face's size to each logit.

        The prior is 0 while the image's area, in squared eye distances of the face, is between
        `min_prior_area` and `max_prior_area`. It is positive below that range and negative above.
        """
        thresholds = self.thresholds
        faces = self.refinement_network.predict_faces(
            pyramid, rois, thresholds.min_refine_logit, underexposure_level
        )
        for index, face in enumerate(faces):
            area = compute_search_area(pyramid.width, pyramid.height, face.size)
            if not thresholds.min_prior_area <= area <= thresholds.max_prior_area:
                clamped_area = min(max(area, thresholds.min_prior_area), thresholds.max_prior_area)
                faces[index] = face.with_logit(face.logit + math.log(clamped_area / area))
        return faces


def _get_rois(proposals: Iterable[Proposal]) -> list[EyePair]:
    return [proposal.roi for proposal in proposals]


def compute_search_area(width: int, height: int, eye_distance: float) -> float:
    """Return an image's area in units of `eye_distance` squared. All arguments are in pixels.

    The time to scan for faces as small as `eye_distance` is proportional to it.
    """
    return (width / eye_distance) * (height / eye_distance)


def compute_default_min_eye_distance(width: int, height: int) -> float:
    """Return the default `min_eye_distance`, in pixels, for an image of this size."""
    eye_distance = _DEFAULT_EYE_DISTANCE_FRACTION * max(width, height)
    eye_distance = max(eye_distance, _MIN_DEFAULT_EYE_DISTANCE_PIXELS)
    return min(eye_distance, _MAX_DEFAULT_EYE_DISTANCE_PIXELS)
