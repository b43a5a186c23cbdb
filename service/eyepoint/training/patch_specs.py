"""The input patch of each newly trained model: width, height and eye distance, all in pixels.

Export writes these to the manifest. Inference reads them from there and never from this module.
"""

from eyepoint.imaging.geometry import PatchSpec
from eyepoint.papers.ipd import steps as ipd
from eyepoint.papers.squares import EYE_DISTANCE_FRACTION
from eyepoint.papers.zep import steps as zep

PROPOSAL_TILE = PatchSpec(640, 640, 5.5)
"""The largest tile, and the eye distance to which the smallest requested face is scaled."""
FACE_PATCH = PatchSpec(40, 40, 16)
CNN_PATCH = PatchSpec(40, 32, 56)

# The papers' methods sample only the region of the paper's face crop that their blocks can reach.
IPD_PATCH = PatchSpec(45, 45, EYE_DISTANCE_FRACTION * ipd.FACE_SIDE)
LANDMARK_PATCH = PatchSpec(59, 59, IPD_PATCH.eye_distance)
"""Larger than `IPD_PATCH`, because a landmark such as the nose moves further with head pose."""
ZEP_DOWNSCALE_FACTOR = 2
"""Half of the paper's resolution is about as accurate and much faster."""
ZEP_PATCH = PatchSpec(51, 51, EYE_DISTANCE_FRACTION * zep.FACE_SIDE / ZEP_DOWNSCALE_FACTOR)
