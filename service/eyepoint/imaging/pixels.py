"""Conversion of decoded pixels, of any bit depth and channel layout, to 8-bit gray or RGB."""

import math
from collections.abc import Iterable
from itertools import accumulate, product
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eyepoint.errors import InvalidParameterError
from eyepoint.imaging.geometry import AffineTransform
from eyepoint.imaging.pyramid import GrayImage
from eyepoint.inputs import Channels

# OpenCV conversion codes, by channel order and channel count.
_GRAY_CONVERSIONS = {
    ("rgb", 3): cv2.COLOR_RGB2GRAY,
    ("rgb", 4): cv2.COLOR_RGBA2GRAY,
    ("bgr", 3): cv2.COLOR_BGR2GRAY,
    ("bgr", 4): cv2.COLOR_BGRA2GRAY,
}
_RGB_CONVERSIONS = {
    ("rgb", 4): cv2.COLOR_RGBA2RGB,
    ("bgr", 3): cv2.COLOR_BGR2RGB,
    ("bgr", 4): cv2.COLOR_BGRA2RGB,
}

# A tile with this side stays in the CPU cache while each of its channels is copied.
_COPY_TILE_SIDE_PIXELS = 320

# The value range of a high-bit-depth image is estimated from about this many values.
_RANGE_SAMPLE_COUNT = 250_000
# The smaller of these two limits gives how many values at each end of the range may be outliers.
_MAX_OUTLIER_FRACTION = 0.002
_MAX_OUTLIER_COUNT = 100


def validate_image_array(array: NDArray[Any], channels: Channels | None) -> None:
    """Raise `InvalidParameterError` unless a caller's `array` is an unambiguous image."""
    if array.dtype.kind != "u" or array.dtype.itemsize > 2:
        raise InvalidParameterError(f"An image array must be uint8 or uint16, not {array.dtype}.")
    if array.size == 0 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InvalidParameterError(
            "An image array must have the shape (height, width) or (height, width, 1, 3 or 4), "
            f"not {array.shape}."
        )
    is_color = array.shape[2:] > (1,)
    if is_color and channels not in ("rgb", "bgr"):
        raise InvalidParameterError(
            'A color array needs a channel order: channels="bgr" for OpenCV, or channels="rgb".'
        )


def ensure_contiguous(
    array: NDArray[Any], channels: Channels | None
) -> tuple[NDArray[Any], Channels | None]:
    """Return a caller's `array` in a layout that OpenCV reads quickly, and its channel order.

    The common view `frame[..., ::-1]` is not copied. It is reversed again, and so is `channels`.
    """
    if array.shape[2:] == (3,) and array.strides[2] < 0:
        array = array[..., ::-1]
        channels = "rgb" if channels == "bgr" else "bgr"
    return _ensure_contiguous_rows(array), channels


def convert_to_gray(array: NDArray[Any], channels: Channels | None) -> GrayImage:
    """Convert a (height, width) or (height, width, 1 to 4) array to (height, width) uint8."""
    if array.dtype == np.uint8:
        if array.ndim == 2:
            return np.ascontiguousarray(array)
        if array.shape[2] == 3:
            return cv2.cvtColor(array, _GRAY_CONVERSIONS[channels or "rgb", 3])  # type: ignore[return-value]
    return convert_to_uint8([array], channels or "rgb")


def apply_orientation(
    pixels: NDArray[Any], upright_size: tuple[int, int], upright_to_stored: AffineTransform
) -> Image.Image:
    """Return the stored `pixels` as an upright Pillow image of (width, height) `upright_size`."""
    image = Image.fromarray(pixels)
    if upright_to_stored == AffineTransform.from_scale(1):
        return image
    return image.transform(upright_size, Image.Transform.AFFINE, upright_to_stored.coefficients)


def convert_to_uint8(
    strips: Iterable[NDArray[Any]], channels: Channels, *, color: bool = False
) -> NDArray[np.uint8]:
    """Join the horizontal `strips` of an image, top first, and composite it onto white.

    A strip has the shape (rows, width) or (rows, width, n). If n is even, the last channel is
    alpha. The result is (height, width) gray, or (height, width, 3) RGB if `color` is True.
    High-bit-depth values are scaled by their actual range, because cameras often fill only the
    low bits.
    """
    value_strips, alpha_strips = [], []
    for strip in strips:
        values, alpha = _split_alpha(strip, channels, color=color)
        value_strips.append(values)
        if alpha is not None:
            alpha_strips.append(alpha)
    if value_strips[0].dtype != np.uint8:
        low, high = _estimate_value_range(value_strips)
        value_strips = [_scale_to_uint8(values, low, high) for values in value_strips]
    if alpha_strips:
        # A 16-bit alpha channel may also fill only the low bits, so its maximum counts as opaque.
        min_opaque_alpha = 1 if alpha_strips[0].dtype.kind == "f" else 255
        opaque_alpha = max(min_opaque_alpha, *(float(alpha.max()) for alpha in alpha_strips))
        for index, alpha in enumerate(alpha_strips):
            if alpha.min() < opaque_alpha:
                opacity = _scale_to_uint8(alpha, 0, opaque_alpha)
                value_strips[index] = _composite_on_white(value_strips[index], opacity)
    return value_strips[0] if len(value_strips) == 1 else np.concatenate(value_strips)


def _split_alpha(
    strip: NDArray[Any], channels: Channels, *, color: bool
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Return the RGB or gray values of `strip`, and its alpha channel if it has one."""
    if strip.shape[2:] == (1,) and strip.dtype == np.uint8 and not color:
        return np.ascontiguousarray(strip[..., 0]), None
    # `cv2.cvtColor` accepts only uint8, uint16 and float32, in native byte order.
    is_uint8_or_uint16 = strip.dtype.kind == "u" and strip.dtype.itemsize <= 2
    dtype = strip.dtype.newbyteorder("=") if is_uint8_or_uint16 else np.float32
    strip = np.ascontiguousarray(_ensure_contiguous_rows(strip), dtype)
    if not is_uint8_or_uint16:
        strip = np.where(np.isfinite(strip), strip, np.float32(0))
    strip = strip.reshape(*strip.shape[:2], -1)
    channel_count = strip.shape[2]
    alpha = cv2.extractChannel(strip, channel_count - 1) if channel_count % 2 == 0 else None
    if channel_count <= 2:
        gray = np.ascontiguousarray(strip[..., 0])
        values = cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB) if color else gray
    else:
        conversions = _RGB_CONVERSIONS if color else _GRAY_CONVERSIONS
        conversion = conversions.get((channels, channel_count))
        values = strip if conversion is None else cv2.cvtColor(strip, conversion)
    return values, alpha


def _ensure_contiguous_rows(array: NDArray[Any]) -> NDArray[Any]:
    """Copy a multichannel `array` unless its rows are contiguous and in ascending order.

    For a mirrored or strided view, copying one channel at a time is five times as fast as copying
    all channels at once.
    """
    if array.ndim == 2 or (array[0].flags.c_contiguous and array.strides[0] > 0):
        return array
    contiguous = np.empty(array.shape, array.dtype)
    height, width, channel_count = array.shape
    side = _COPY_TILE_SIDE_PIXELS
    for top, left, channel in product(
        range(0, height, side), range(0, width, side), range(channel_count)
    ):
        tile = np.s_[top : top + side, left : left + side, channel]
        contiguous[tile] = array[tile]
    return contiguous


def _estimate_value_range(strips: list[NDArray[Any]]) -> tuple[float, float]:
    """Return the minimum and maximum values, excluding outliers such as a sensor's hot pixels."""
    stride = math.ceil(math.sqrt(sum(strip.size for strip in strips) / _RANGE_SAMPLE_COUNT))
    # The sampling grid is aligned to the image, so the result is independent of the strip heights.
    top_rows = accumulate(map(len, strips), initial=0)
    subsampled_strips = [
        strip[-top_row % stride :: stride, ::stride]
        for strip, top_row in zip(strips, top_rows, strict=False)
    ]
    samples = np.concatenate(subsampled_strips).astype(np.float32)
    # The median filter removes isolated outliers and dead lines. The quantiles skip small clusters.
    padded = cv2.copyMakeBorder(samples, 1, 1, 1, 1, cv2.BORDER_REFLECT_101)
    filtered = cv2.medianBlur(padded, 3)[1:-1, 1:-1]
    fraction = min(_MAX_OUTLIER_FRACTION, _MAX_OUTLIER_COUNT / samples.size)
    low, high = np.quantile(filtered, (fraction, 1 - fraction), method="nearest").tolist()
    if low < high:
        # Pupils and highlights are also small clusters, but their values are near the range.
        margin = (high - low) / 2
        is_inlier = (samples >= np.float64(low - margin)) & (samples <= np.float64(high + margin))
        samples = samples[is_inlier]
    return float(samples.min()), float(samples.max())


def _scale_to_uint8(values: NDArray[Any], low: float, high: float) -> NDArray[np.uint8]:
    """Map [low, high] linearly to [0, 255]. A uint8 array is returned unchanged."""
    if values.dtype == np.uint8:
        return values
    gain = 255 / (high - low) if high > low else 0
    # The cast saturates, so outliers become black or white.
    scaled = cv2.addWeighted(values, gain, values, 0, -low * gain, dtype=cv2.CV_8U)
    return np.asarray(scaled, np.uint8)


def _composite_on_white(values: NDArray[np.uint8], alpha: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return 255 - (255 - values) * alpha / 255."""
    opacity = cv2.merge([alpha] * 3) if values.ndim == 3 else alpha
    inverted = cv2.multiply(cv2.bitwise_not(values), opacity, scale=1 / 255)
    return np.asarray(cv2.bitwise_not(inverted), np.uint8)
