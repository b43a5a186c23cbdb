"""Training patches for `ipd` and `zep`, centered on the detector's estimate as at inference."""

import cmath
from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from eyepoint.datasets.dataset import FaceSample
from eyepoint.detection.refinement_network import RefinementNetwork
from eyepoint.imaging.geometry import EyePair, PatchSpec, Side

_FACES_PER_CHUNK = 256
# The standard deviations of a good proposal's error.
_PROPOSAL_SHIFT_STD_EYE_DISTANCES = 0.04
_PROPOSAL_ROLL_AND_LOG_SCALE_STD = 0.05


class PatchTarget(NamedTuple):
    """One point to localize on a face."""

    label: complex
    """The ground truth, in image pixels."""
    center_offset: complex
    """The patch center, in eye distances from the midpoint of the detected eyes."""
    mirrored: bool = False


class LabeledPatches(NamedTuple):
    patches: Tensor
    """(n, 1, height, width) uint8."""
    labels: Tensor
    """(n, 2) x and y, in patch pixels."""


def get_eye_targets(face: FaceSample) -> list[PatchTarget]:
    """The left eye is mirrored, so that one model serves both eyes."""
    return [
        PatchTarget(face.eyes.get_eye(side), side.offset, mirrored=side is Side.LEFT)
        for side in Side
    ]


def get_landmark_targets(
    landmark: str, center_offset: complex, face: FaceSample
) -> list[PatchTarget]:
    label = face.label.get_point(landmark)
    return [] if label is None else [PatchTarget(label, center_offset)]


def extract_patches(
    faces: list[FaceSample],
    get_targets: Callable[[FaceSample], list[PatchTarget]],
    patch_spec: PatchSpec,
    refinement_network: RefinementNetwork,
    rng: Random,
    jitter_std: float = 0,
) -> Iterator[LabeledPatches]:
    """Yield one patch for each target of each face, in chunks.

    Half of the patch centers get Gaussian noise of `jitter_std` eye distances on each axis.
    """
    for start in tqdm(range(0, len(faces), _FACES_PER_CHUNK), desc="patches"):
        patches, labels = [], []
        for face in faces[start : start + _FACES_PER_CHUNK]:
            proposal = _simulate_proposal(face.roi, rng)
            (detection,) = refinement_network.predict_faces(face.pyramid, [proposal])
            for target in get_targets(face):
                jitter = _sample_complex_noise(jitter_std, rng) * rng.randrange(2)
                center = detection.eyes.get_point_at(target.center_offset + jitter)
                transform = patch_spec.build_transform_at(
                    center, detection.roi.eye_vector, mirrored=target.mirrored
                )
                patches.append(
                    face.pyramid.warp_patch(transform, patch_spec.width, patch_spec.height)
                )
                label = transform.to_patch(target.label)
                labels.append((label.real, label.imag))
        yield LabeledPatches(torch.from_numpy(np.stack(patches))[:, None], torch.tensor(labels))


def _simulate_proposal(roi: EyePair, rng: Random) -> EyePair:
    shift = _sample_complex_noise(_PROPOSAL_SHIFT_STD_EYE_DISTANCES, rng)
    # The exponential of log_scale + i * roll scales and rotates.
    scale_and_roll = cmath.exp(_sample_complex_noise(_PROPOSAL_ROLL_AND_LOG_SCALE_STD, rng))
    return EyePair.from_midpoint(roi.get_point_at(shift), roi.eye_vector * scale_and_roll)


def _sample_complex_noise(std: float, rng: Random) -> complex:
    return complex(rng.gauss(0, std), rng.gauss(0, std))
