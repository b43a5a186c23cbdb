"""Derives eye states from a face's labels. Each function returns None if they are inconclusive."""

from eyepoint.datasets.labels import LabeledFace
from eyepoint.imaging.geometry import Side

CLOSED_LID_GAP_EYE_WIDTHS = 0.14
"""The nominal gap between the eyelids below which an eye is closed."""

# Model-labelled lid gaps are unreliable near the nominal gap, which narrow and smiling eyes also
# have. An eye therefore gets a state only if its gap is outside this band and its blink score,
# which runs from 0 for open to 1 for closed, agrees.
_MAX_CLOSED_LID_GAP_EYE_WIDTHS = 0.11
_MIN_OPEN_LID_GAP_EYE_WIDTHS = 0.17
_MIN_CLOSED_BLINK_SCORE = 0.45
_MAX_OPEN_BLINK_SCORE = 0.4
# Above this gap, an eye is open regardless of its blink score.
_WIDE_OPEN_LID_GAP_EYE_WIDTHS = 0.25

# These limits apply to the eye that is farther from the camera. They refer to the labeled yaw,
# which underestimates large angles.
_MAX_VISIBLE_YAW_DEGREES = 48
_MIN_OCCLUDED_YAW_DEGREES = 60


def is_closed(face: LabeledFace, side: Side) -> bool | None:
    """Return whether the eye on `side` is closed. An eye that may be occluded gives None."""
    lid_gap = face.numeric_cells.get(f"mp_{side}_lid_gap")
    blink_score = face.numeric_cells.get(f"mp_{side}_blink")
    if lid_gap is None or is_occluded(face, side) is not False:
        return None
    blink_allows_closed = blink_score is None or blink_score > _MIN_CLOSED_BLINK_SCORE
    if lid_gap < _MAX_CLOSED_LID_GAP_EYE_WIDTHS and blink_allows_closed:
        return True
    blink_allows_open = blink_score is None or blink_score < _MAX_OPEN_BLINK_SCORE
    is_wide_open = lid_gap > _WIDE_OPEN_LID_GAP_EYE_WIDTHS
    if is_wide_open or (lid_gap > _MIN_OPEN_LID_GAP_EYE_WIDTHS and blink_allows_open):
        return False
    return None


def has_sunglasses(face: LabeledFace) -> bool | None:
    return None if "sunglasses" not in face.numeric_cells else face.numeric_cells["sunglasses"] == 1


def is_occluded(face: LabeledFace, side: Side) -> bool | None:
    """Return whether the eye on `side` is hidden by sunglasses or by the yaw of the head."""
    if has_sunglasses(face):
        return True
    # A positive yaw moves the left eye away from the camera.
    yaw_from_camera = face.yaw if side is Side.LEFT else -face.yaw
    if yaw_from_camera > _MIN_OCCLUDED_YAW_DEGREES:
        return True
    if face.is_rough or face.may_have_sunglasses or yaw_from_camera > _MAX_VISIBLE_YAW_DEGREES:
        return None
    return False
