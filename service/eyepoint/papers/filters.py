"""Image filters and linear algebra shared by the papers' methods and their training."""

import torch
from torch import Tensor

_ALL_PIXELS = slice(None)
_KERNEL_RADIUS_SIGMAS = 4
_MIN_EXPONENT = -20  # `exp` is slow where its result underflows.


def apply_gaussian_blur(images: Tensor, sigma: float, output_slice: slice = _ALL_PIXELS) -> Tensor:
    """Blur (..., height, width) images with a Gaussian of `sigma` pixels.

    Only the rows and columns in `output_slice` are computed. At the borders, the kernel is
    truncated and renormalized.
    """
    # On images this small, two matrix products are faster than a one-channel convolution.
    height, width = images.shape[-2:]
    vertical_kernels = _build_gaussian_matrix(height, sigma)[output_slice]
    horizontal_kernels = _build_gaussian_matrix(width, sigma)[output_slice]
    return vertical_kernels @ images @ horizontal_kernels.T


def _build_gaussian_matrix(length: int, sigma: float) -> Tensor:
    """Return the (length, length) matrix whose row i is a normalized Gaussian centered on i."""
    offsets = (torch.arange(length) - torch.arange(length)[:, None]) / sigma
    exponents = (-offsets.square() / 2).clamp(min=_MIN_EXPONENT)
    weights = exponents.exp() * (offsets.abs() <= _KERNEL_RADIUS_SIGMAS)
    return weights / weights.sum(1, keepdim=True)


def erode_3x3(images: Tensor) -> Tensor:
    """Replace each pixel of (n, 1, height, width) images with the minimum of its 3x3 neighborhood.

    This grayscale erosion removes a specular highlight from a pupil.
    """
    return -torch.nn.functional.max_pool2d(-images, kernel_size=3, stride=1, padding=1)


def compute_gaussian_target(offsets: Tensor, sigma: float) -> Tensor:
    """Return exp(-|offset|^2 / (2 sigma^2)) for (..., 2) offsets, which is 1 at zero offset."""
    return (-offsets.square().sum(-1) / (2 * sigma**2)).exp()


def compute_gram_matrix(rows: Tensor) -> Tensor:
    """Return `rows.T @ rows` for a CPU tensor. Unlike PyTorch, NumPy exploits its symmetry."""
    array = rows.numpy()
    return torch.from_numpy(array.T @ array)
