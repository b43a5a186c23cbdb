"""Synthetic clips at 30 frames per second, made from photos so that all motion is known."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks import inputs
from eyepoint.imaging.geometry import EyePair
from eyepoint.imaging.pyramid import GrayImage
from eyepoint.video.reader import VideoFile

FRAME_RATE = 30
_IRIS_WARP_RADIUS_EYE_DISTANCES = 0.13
_IRIS_WARP_CUTOFF_RADII = 3  # Beyond this, the warp's weight is below 1e-35.
_SWAY_ROLL_DEGREES = 3
_SWAY_ROLL_RADIANS_PER_SECOND = 1.3
_SWAY_SHIFTS_PER_WIDTH = 40  # The frame's width divided by the amplitude of the horizontal shift.
_SWAY_SHIFT_RADIANS_PER_SECOND = 2.1
_SWAY_ZOOM = 1.05
_SWAY_NOISE_GRAY_LEVELS = 3
_NOISE_STRIDE_ROWS = 7  # Coprime with the frame rate, so the noise repeats only once a second.
_BIT_RATE_PER_PIXEL = 6  # In bits per second, which is about a phone camera's rate.
_MJPEG_QUALITY = 50


def read_frames(path: Path) -> list[GrayImage]:
    """Decode a video file to upright grayscale frames."""
    return [frame.to_pyramid().get_upright_pixels() for frame in VideoFile(path).iter_frames()]


def add_sensor_noise(frames: Iterable[GrayImage], noise_std: float = 2.0) -> list[GrayImage]:
    """Add independent Gaussian noise to each frame. `noise_std` is in gray levels."""
    rng = np.random.default_rng(0)
    noisy_frames = (
        frame + rng.standard_normal(frame.shape, np.float32) * noise_std for frame in frames
    )
    return [frame.round().clip(0, 255).astype(np.uint8) for frame in noisy_frames]


def generate_swaying_frames(
    name: str, width: int, height: int, seconds: float
) -> Iterator[NDArray[np.uint8]]:
    """Yield noisy RGB frames of a portrait that shifts and tilts like a seated person."""
    image = np.asarray(inputs.load_test_image(name, width, height, 0))
    # Each frame uses another window of one tall noise image, which is cheaper than new noise.
    noise_shape = height + FRAME_RATE, width, 1
    noise = np.random.default_rng(0).standard_normal(noise_shape, np.float32)
    # Adding arrays of one shape is several times faster than broadcasting over the channels.
    noise = np.repeat(noise * _SWAY_NOISE_GRAY_LEVELS, image.shape[2], axis=2)
    for index in range(round(seconds * FRAME_RATE)):
        time = index / FRAME_RATE
        roll_degrees = _SWAY_ROLL_DEGREES * math.sin(time * _SWAY_ROLL_RADIANS_PER_SECOND)
        shift = width / _SWAY_SHIFTS_PER_WIDTH * math.sin(time * _SWAY_SHIFT_RADIANS_PER_SECOND)
        matrix = cv2.getRotationMatrix2D((width / 2, height), roll_degrees, _SWAY_ZOOM)
        matrix[0, 2] += shift
        frame = cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REFLECT)
        first_row = _NOISE_STRIDE_ROWS * index % FRAME_RATE
        yield (frame + noise[first_row : first_row + height]).clip(0, 255).astype(np.uint8)


def write_swaying_video(path: Path, name: str, width: int, height: int, frame_count: int) -> None:
    """Write an H.264 file that plays one second of swaying forward and backward in a loop."""
    frames = [
        av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(format="yuv420p")
        for rgb in generate_swaying_frames(name, width, height, seconds=1)
    ]
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, options={"preset": "superfast"})
        stream.cctx.width, stream.cctx.height = width, height
        stream.cctx.bit_rate = _BIT_RATE_PER_PIXEL * width * height
        for index, frame in zip(range(frame_count), itertools.cycle(frames + frames[::-1])):
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def write_alternating_video(
    path: Path, width: int, height: int, seconds_per_portrait: int, seconds: int
) -> None:
    """Write a video that cuts to the next portrait after every `seconds_per_portrait`.

    The codec is Motion JPEG, so a long video can repeat frames that are encoded only once.
    """
    jpegs = [
        inputs.encode_image(Image.fromarray(frame), quality=_MJPEG_QUALITY)
        for name in inputs.PORTRAIT_NAMES
        for frame in generate_swaying_frames(name, width, height, seconds_per_portrait)
    ]
    with av.open(path, "w") as container:
        stream = container.add_stream(
            "mjpeg", FRAME_RATE, width=width, height=height, pix_fmt="yuvj420p"
        )
        for index, jpeg in zip(range(seconds * FRAME_RATE), itertools.cycle(jpegs)):
            packet = av.Packet(jpeg)
            packet.stream = stream
            packet.time_base = Fraction(1, FRAME_RATE)
            packet.pts = packet.dts = index
            packet.is_keyframe = True
            container.mux(packet)


@functools.cache
def render_webcam_jpegs() -> list[bytes]:
    """Return ten seconds of each swaying portrait, as 640x480 JPEGs."""
    return [
        inputs.encode_image(Image.fromarray(frame))
        for name in inputs.PORTRAIT_NAMES
        for frame in generate_swaying_frames(name, 640, 480, seconds=10)
    ]


def shift_irises(image: GrayImage, eyes: EyePair, shift_eye_distances: complex) -> GrayImage:
    """Simulate a change of gaze by warping only the pixels around both irises."""
    rows, columns = np.indices(image.shape)
    pixel_centers = columns + 0.5 + (rows + 0.5) * 1j
    shift = shift_eye_distances * eyes.eye_vector
    radius = _IRIS_WARP_RADIUS_EYE_DISTANCES * abs(eyes.eye_vector)
    weight = np.zeros(image.shape)
    for eye in eyes:
        distance_radii = np.asarray(abs(pixel_centers - eye - shift) / radius)
        is_near = distance_radii < _IRIS_WARP_CUTOFF_RADII
        weight[is_near] += np.exp(-(distance_radii[is_near] ** 4))
    # OpenCV puts pixel centers at integer coordinates.
    source = np.asarray(pixel_centers - weight * shift - (0.5 + 0.5j), np.complex64)
    warped = cv2.remap(image, source.real.copy(), source.imag.copy(), cv2.INTER_CUBIC)
    return np.asarray(warped, np.uint8)
