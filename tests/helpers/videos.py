"""Grayscale frames and video files, made from the test photos so that all motion is known."""

import functools
from fractions import Fraction

import av
import cv2
import numpy as np

from tests.support import PUPILS, open_test_image

FRAME_RATE = 30

# These lengths are in eye distances.
_EYE_HALF_WIDTH = 0.27
_EYE_HALF_HEIGHT = 0.075
_EYELID_TOP_MARGIN = 0.05
_EYELASH_THICKNESS = 0.018
_CHEEK_BELOW_EYE = 0.26
_HEAD_CENTER_BELOW_EYES = 0.3
_HEAD_HALF_WIDTH = 1.4
_HEAD_HALF_HEIGHT = 1.9

_EYELID_BRIGHTNESS_RATIO = 0.85
_EYELASH_OPACITY = 0.75
_SKIN_BLUR_PIXELS = 1.5
_EYELID_EDGE_BLUR_PIXELS = 0.8


@functools.cache
def render_portrait(name="astronaut", right_openness=1.0, left_openness=1.0):
    """Return a test photo with each eye open to the given fraction of its height."""
    image, eyes = np.asarray(open_test_image(name).convert("L")), PUPILS[name]
    for pupil, openness in zip(eyes, (right_openness, left_openness), strict=True):
        if openness < 1:
            image = _draw_eyelid(image, pupil, eyes.eye_vector, openness)
    return image


def _draw_eyelid(image, pupil, eye_vector, openness):
    """Cover the top of an elliptical eye with skin from the cheek, and draw eyelashes below it."""
    rows, columns = np.indices(image.shape, np.float32)
    offsets = (columns + 0.5 + 1j * (rows + 0.5) - pupil) / eye_vector
    x, y = offsets.real, offsets.imag
    relative_height = np.sqrt(np.clip(1 - (x / _EYE_HALF_WIDTH) ** 2, 0, 1))
    top, bottom = -_EYE_HALF_HEIGHT * relative_height, _EYE_HALF_HEIGHT * relative_height
    eyelid_edge = top + (bottom - top) * (1 - openness)
    is_eyelid = (y > top - _EYELID_TOP_MARGIN) & (y < eyelid_edge) & (relative_height > 0)
    eyelid_mask = cv2.GaussianBlur(is_eyelid.astype(np.float32), (0, 0), _EYELID_EDGE_BLUR_PIXELS)
    cheek = np.roll(image, -round(_CHEEK_BELOW_EYE * abs(eye_vector)), axis=0)
    skin = cv2.GaussianBlur(cheek, (0, 0), _SKIN_BLUR_PIXELS) * _EYELID_BRIGHTNESS_RATIO
    eyelash_mask = np.exp(-(((y - eyelid_edge) / _EYELASH_THICKNESS) ** 2)) * relative_height
    blended = image + (skin - image) * eyelid_mask
    return (blended * (1 - _EYELASH_OPACITY * eyelash_mask)).astype(np.uint8)


@functools.cache
def render_background(width=640, height=480):
    """Return a low-contrast frame without a face."""
    return cv2.resize(np.asarray(open_test_image("coffee").convert("L")), (width, height)) // 2 + 60


def paste_head(frame, midpoint, name="astronaut", eye_distance=45, **openness):
    """Return a copy of `frame` with an elliptical head whose eyes are centered on `midpoint`.

    `eye_distance` is in pixels, and `openness` is passed to `render_portrait`.
    """
    eyes, (height, width) = PUPILS[name], frame.shape
    scale = eye_distance / abs(eyes.eye_vector)
    shift = midpoint - eyes.midpoint * scale
    matrix = np.array([[scale, 0, shift.real], [0, scale, shift.imag]])
    head = cv2.warpAffine(render_portrait(name, **openness), matrix, (width, height))
    center = round(midpoint.real), round(midpoint.imag + _HEAD_CENTER_BELOW_EYES * eye_distance)
    half_axes = round(_HEAD_HALF_WIDTH * eye_distance), round(_HEAD_HALF_HEIGHT * eye_distance)
    mask = np.zeros_like(frame)
    cv2.ellipse(mask, center, half_axes, 0, 0, 360, color=255, thickness=cv2.FILLED)
    return cv2.copyTo(head, mask, frame.copy())


def render_two_people(seconds=1):
    """Return frames of two faces. The smaller, on the left, blinks from 0.4 s to 0.6 s, at 1 Hz."""
    scene = paste_head(render_background(), 470 + 200j, "grace_hopper", eye_distance=70)
    eyes_open = paste_head(scene, 160 + 200j, eye_distance=55)
    eyes_closed = paste_head(scene, 160 + 200j, eye_distance=55, right_openness=0, left_openness=0)
    return ([eyes_open] * 12 + [eyes_closed] * 6 + [eyes_open] * 12) * seconds


def write_video(
    path,
    frames,
    codec="libx264",
    timestamps_ms=None,
    configure_stream=lambda stream: None,
    **options,
):
    """Encode `frames` to `path`, and return it. `options` go to FFmpeg's muxer."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, FRAME_RATE)
        stream.cctx.height, stream.cctx.width = frames[0].shape
        stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.cctx.bit_rate = 2_000_000
        if codec == "libvpx":
            stream.cctx.options = {"deadline": "realtime", "cpu-used": "8"}
        elif codec in ("libx264", "libx265"):
            stream.cctx.options = {"preset": "superfast"}
        if timestamps_ms:
            stream.time_base = stream.cctx.time_base = Fraction(1, 1000)
        configure_stream(stream)
        for index, gray in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB), "rgb24")
            frame.pts = timestamps_ms[index] if timestamps_ms else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path
