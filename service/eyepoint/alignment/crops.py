"""Resamples square color crops at any rotation and scale, without aliasing.

Points are complex numbers x + yj. `crop_to_image` maps pixel coordinates in the crop to pixel
coordinates in the source image, and `size` is the crop's width and height in pixels.
"""

import functools
import io
import math
from typing import Any, Literal

import cv2
import numpy as np
import pyvips
from numpy.typing import NDArray
from PIL import Image, ImageCms

from eyepoint.imaging.geometry import AffineTransform
from eyepoint.imaging.pyramid import build_warp_matrix
from eyepoint.runtime.fork_guard import FORK_GUARD
from eyepoint.runtime.vips import clear_vips_cache_on_exit

ColorImage = NDArray[np.uint8]
"""An array of shape (height, width, 3)."""
Padding = Literal["black", "blurred"]
"""The fill for the part of a crop outside the image. "blurred" is a blurred reflection."""

# The support of the resampling filters, in pixels of the image or the crop, whichever are larger.
_FILTER_MARGIN_PIXELS = 4
# The distance from the image border over which the padding fades to fully blurred.
_BLUR_RAMP_CROP_SIZES = 0.02
_BLUR_RADIUS_RAMP_WIDTHS = 2
_WARP_FLAGS = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP


def warp_crop(
    image: ColorImage, crop_to_image: AffineTransform, size: int, padding: Padding
) -> ColorImage:
    """Return the (size, size, 3) crop of `image` that `crop_to_image` defines."""
    region, crop_to_region = _extract_source_region(image, crop_to_image, size)
    border_mode = cv2.BORDER_REFLECT if padding == "blurred" else cv2.BORDER_CONSTANT
    matrix = build_warp_matrix(*crop_to_region)
    crop = cv2.warpAffine(region, matrix, (size, size), flags=_WARP_FLAGS, borderMode=border_mode)
    if padding == "blurred" and not _is_crop_inside(region, crop_to_region, size):
        crop = _blur_padding(crop, region, matrix)
    return np.asarray(crop, np.uint8)


def _compute_source_bounds(crop_to_image: AffineTransform, size: int) -> tuple[complex, complex]:
    """Return the top-left and bottom-right corners of the image area that `warp_crop` may read."""
    corners = _compute_corners(crop_to_image, size)
    xs = [corner.real for corner in corners]
    ys = [corner.imag for corner in corners]
    margin = _FILTER_MARGIN_PIXELS * max(abs(crop_to_image.x_basis), 1) * (1 + 1j)
    return complex(min(xs), min(ys)) - margin, complex(max(xs), max(ys)) + margin


def convert_to_srgb(crop: ColorImage, icc_profile: bytes | None) -> ColorImage:
    """Convert the RGB `crop` from `icc_profile` to sRGB, so that it needs no embedded profile."""
    if not (icc_profile and (srgb_transform := _build_srgb_transform(icc_profile))):
        return crop
    return np.array(srgb_transform.apply(Image.fromarray(crop)))


# Building a transform takes milliseconds, and the images in a directory usually share a profile.
@functools.lru_cache(maxsize=4)
def _build_srgb_transform(icc_profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return None if `icc_profile` is corrupt or not RGB. Image viewers ignore such profiles."""
    try:
        srgb_profile = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(io.BytesIO(icc_profile), srgb_profile, "RGB", "RGB")
    except ImageCms.PyCMSError:
        return None


def _is_crop_inside(image: ColorImage, crop_to_image: AffineTransform, size: int) -> bool:
    height, width = image.shape[:2]
    corners = _compute_corners(crop_to_image, size)
    return all(0 <= corner.real <= width and 0 <= corner.imag <= height for corner in corners)


def _compute_corners(crop_to_image: AffineTransform, size: int) -> list[complex]:
    return [crop_to_image.to_image(complex(x, y)) for x in (0, size) for y in (0, size)]


def _blur_padding(
    crop: NDArray[Any], region: ColorImage, matrix: NDArray[np.float64]
) -> NDArray[Any]:
    """Blur the pixels of `crop` that `matrix` maps outside `region`, fading in from its border."""
    zeros = np.zeros(region.shape[:2], np.uint8)
    padding_mask = cv2.warpAffine(
        zeros, matrix, crop.shape[:2], flags=cv2.WARP_INVERSE_MAP, borderValue=1
    )
    border_distance = cv2.distanceTransform(padding_mask, cv2.DIST_L2, 3)
    ramp_width = _BLUR_RAMP_CROP_SIZES * len(crop)
    blur_weight = np.minimum(border_distance, ramp_width) / np.float32(ramp_width)
    kernel_size = 2 * math.ceil(_BLUR_RADIUS_RAMP_WIDTHS * ramp_width) + 1
    blurred_crop = cv2.stackBlur(crop, (kernel_size, kernel_size))
    return cv2.blendLinear(crop, blurred_crop, 1 - blur_weight, blur_weight)


def _extract_source_region(
    image: ColorImage, crop_to_image: AffineTransform, size: int
) -> tuple[ColorImage, AffineTransform]:
    """Return the region of `image` under the crop, and the transform from the crop to it.

    A region of higher resolution than the crop is downscaled, because `warpAffine` would alias.
    """
    top_left, bottom_right = _compute_source_bounds(crop_to_image, size)
    left, right = _clamp_range(top_left.real, bottom_right.real, image.shape[1])
    top, bottom = _clamp_range(top_left.imag, bottom_right.imag, image.shape[0])
    width = right - left
    height = bottom - top
    downscale_factor = abs(crop_to_image.x_basis)
    if downscale_factor > 1:
        region = _downscale_region(
            image,
            (left, top, width, height),
            output_width=math.ceil(width / downscale_factor),
            output_height=math.ceil(height / downscale_factor),
        )
    else:
        region = image[top:bottom, left:right]
    x_basis = width / region.shape[1]
    y_basis = height / region.shape[0] * 1j
    region_to_image = AffineTransform(complex(left, top), x_basis, y_basis)
    return region, crop_to_image.compose_transform(region_to_image.compute_inverse())


def _downscale_region(
    image: ColorImage, box: tuple[int, int, int, int], *, output_width: int, output_height: int
) -> ColorImage:
    """Resize the `box` (left, top, width, height) of `image` with a Lanczos filter."""
    with FORK_GUARD, clear_vips_cache_on_exit():
        region = pyvips.Image.new_from_array(image).crop(*box)
        resized = region.resize(output_width / region.width, vscale=output_height / region.height)
        # `Region.fetch` computes on the calling thread instead of libvips's thread pool.
        pixel_bytes = pyvips.Region.new(resized).fetch(0, 0, output_width, output_height)
    return np.frombuffer(pixel_bytes, np.uint8).reshape(output_height, output_width, 3)


def _clamp_range(low: float, high: float, length: int) -> tuple[int, int]:
    """Return the (start, stop) pixel indices that cover `low` to `high`, within 0 to `length`.

    The range is never empty: an interval outside the image gives the nearest pixel.
    """
    start = min(max(math.floor(low), 0), length - 1)
    return start, min(max(math.ceil(high), start + 1), length)
