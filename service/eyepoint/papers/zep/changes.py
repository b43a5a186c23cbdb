"""Changes to ZEP that are not in the paper.

The last rows of the experiment measure them, and the served localizer builds on them. Lengths are
in pixels of the paper's 300x300 face.
"""

import torch
from torch import Tensor

from eyepoint.papers.filters import apply_gaussian_blur

STRIDE_PIXELS = 4
"""The distance between scanned windows. The paper scans every pixel."""
TARGET_SIGMA_PIXELS = 6.0
"""The width of the Gaussian training target that replaces the paper's binary one."""
DARKNESS_SIGMA_PIXELS = 3.0
"""The blur that is applied before darkness weights are computed."""

_IRIS_SIGMA_PIXELS = 4.0
_SURROUND_SIGMA_PIXELS = 14.0
_LOG_OFFSET_GRAY_LEVELS = 8  # Limits the gain of the logarithm on dark, noisy pixels.
_DARK_SPOT_GAIN = 255


def filter_dark_spots(images: Tensor) -> Tensor:
    """Return how much darker an iris-sized spot is than its surroundings, from 0 to about 255.

    This is a difference of Gaussians of the log image. `images` is (..., height, width), from 0
    to 255, and the result has the same shape.
    """
    log_images = (images + _LOG_OFFSET_GRAY_LEVELS).log()
    center = apply_gaussian_blur(log_images, _IRIS_SIGMA_PIXELS)
    surround = apply_gaussian_blur(log_images, _SURROUND_SIGMA_PIXELS)
    return (surround - center).clamp(min=0) * _DARK_SPOT_GAIN


def compute_darkness_weights(images: Tensor, sigma: float, center_slice: slice) -> Tensor:
    """Return (n, rows, columns) weights, from 1 at the darkest window center to nearly 0.

    `images` is (n, 1, height, width), and is first blurred by `sigma` pixels. `center_slice`
    selects the rows and columns of the window centers.
    """
    intensities = apply_gaussian_blur(images, sigma, center_slice)[:, 0]
    minimum = intensities.amin((1, 2), keepdim=True)
    maximum = intensities.amax((1, 2), keepdim=True)
    return (maximum + 1 - intensities) / (maximum + 1 - minimum)


def compute_window_centers(height: int, width: int, center_slice: slice) -> Tensor:
    """Return the (rows, columns, 2) pixel centers at the rows and columns in `center_slice`."""
    x = torch.arange(width)[center_slice] + 0.5
    y = torch.arange(height)[center_slice] + 0.5
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
