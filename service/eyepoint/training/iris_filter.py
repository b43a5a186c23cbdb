"""A linear iris filter, fitted by least squares. `zep` computes its projections on the response."""

import torch
from torch import Tensor, nn

from eyepoint.papers.filters import apply_gaussian_blur, compute_gaussian_target

# Pixels are those of the `zep` patch.
_KERNEL_PIXELS = 21
_KERNEL_RANK = 4  # As a sum of separable filters, the kernel runs as two small matrix products.
_RESPONSE_OFFSET = 0.1  # Keeps weak responses above zero, where the response is clipped.
_ILLUMINATION_SIGMA_PIXELS = 7.0
_LOG_OFFSET_GRAY_LEVELS = 8
_VARIANCE_EPSILON = 1e-3

_TARGET_SIGMA_PIXELS = 3.0
_RIDGE_FRACTION = 0.05  # Of one pixel's sum of squares.
_MAX_PATCH_COUNT = 20_000
_PATCHES_PER_CHUNK = 128
_BLOCKS_PER_PATCH = 60
_MAX_BLOCK_OFFSET_PIXELS = 10


class IrisFilter(nn.Module):
    """Maps (n, 1, input_size, input_size) gray levels to a response that peaks on the iris.

    The output is the central (n, output_size, output_size) region. Projections of the response
    depend on the iris alone, whereas projections of the image also depend on the illumination.
    """

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.horizontal = nn.Linear(input_size, output_size * _KERNEL_RANK)
        self.vertical = nn.Linear(input_size * _KERNEL_RANK, output_size)
        self.requires_grad_(False)

    def forward(self, patches: Tensor) -> Tensor:
        filtered_rows = self.horizontal(_normalize_illumination(patches))
        # The axes are (patch, output column, separable component, input row).
        by_column = filtered_rows.mT.unflatten(1, (-1, _KERNEL_RANK))
        response: Tensor = self.vertical(by_column.flatten(2)).mT
        return response.clamp(min=0) * 255

    def fit(self, patches: Tensor, labels: Tensor) -> None:
        """Fit the kernel to (n, 2) pupil `labels` in patch pixels, and factorize it by SVD."""
        kernel, bias = _fit_kernel(patches[:_MAX_PATCH_COUNT], labels[:_MAX_PATCH_COUNT])
        left_vectors, singular_values, right_vectors = torch.linalg.svd(kernel)
        horizontal_taps = right_vectors[:_KERNEL_RANK]
        vertical_taps = (left_vectors * singular_values).T[:_KERNEL_RANK]
        sizes = (self.horizontal.in_features, self.vertical.out_features)
        self.horizontal.weight.copy_(_build_toeplitz(horizontal_taps, *sizes).flatten(0, 1))
        self.vertical.weight.copy_(_build_toeplitz(vertical_taps, *sizes).flatten(1))
        self.horizontal.bias.zero_()
        self.vertical.bias.fill_(bias + _RESPONSE_OFFSET)


def _normalize_illumination(patches: Tensor) -> Tensor:
    """Return the high-pass filtered log intensity with unit RMS, as (n, h, w)."""
    log_intensity = (patches + _LOG_OFFSET_GRAY_LEVELS).log()
    detail = (log_intensity - apply_gaussian_blur(log_intensity, _ILLUMINATION_SIGMA_PIXELS))[:, 0]
    # The mean square is a matrix product, because ONNX Runtime's rounding of a mean depends on the
    # batch, and the zero crossings in ZEP's features amplify such differences.
    flattened = detail.flatten(1)[:, None]
    return detail / (flattened @ flattened.mT / flattened.shape[2] + _VARIANCE_EPSILON).sqrt()


def _fit_kernel(patches: Tensor, labels: Tensor) -> tuple[Tensor, float]:
    """Return the kernel and bias whose response best matches a Gaussian on each label.

    This is ridge regression on randomly positioned blocks, solved by the normal equations.
    """
    parameter_count = _KERNEL_PIXELS**2 + 1
    gram = torch.zeros(parameter_count, parameter_count)
    correlation = torch.zeros(parameter_count)
    central_corner = (patches.shape[2] - _KERNEL_PIXELS) // 2
    chunks = zip(patches.split(_PATCHES_PER_CHUNK), labels.split(_PATCHES_PER_CHUNK), strict=True)
    for patch_chunk, pupils in chunks:
        normalized = _normalize_illumination(patch_chunk.float())
        blocks = normalized.unfold(1, _KERNEL_PIXELS, 1).unfold(2, _KERNEL_PIXELS, 1)
        corners = central_corner + torch.randint(
            -_MAX_BLOCK_OFFSET_PIXELS, _MAX_BLOCK_OFFSET_PIXELS + 1, (_BLOCKS_PER_PATCH, 2)
        )
        inputs = blocks[:, corners[:, 1], corners[:, 0]].reshape(-1, _KERNEL_PIXELS**2)
        inputs = nn.functional.pad(inputs, (0, 1), value=1)  # The constant input of the bias.
        targets = compute_gaussian_target(
            corners + _KERNEL_PIXELS / 2 - pupils[:, None], _TARGET_SIGMA_PIXELS
        )
        gram += inputs.T @ inputs
        correlation += inputs.T @ targets.flatten()
    ridge = _RIDGE_FRACTION * gram[0, 0] * torch.eye(parameter_count)
    solution = torch.linalg.solve(gram + ridge, correlation)
    return solution[:-1].view(_KERNEL_PIXELS, _KERNEL_PIXELS), float(solution[-1])


def _build_toeplitz(taps: Tensor, input_size: int, output_size: int) -> Tensor:
    """Express (rank, kernel) 1-D filters as an (output_size, rank, input_size) matrix.

    Each row centers a filter on one of the central `output_size` pixels, with zero padding.
    """
    output_positions = torch.arange(output_size)[:, None] + (input_size - output_size) // 2
    tap_indices = torch.arange(input_size) - output_positions + _KERNEL_PIXELS // 2
    is_in_kernel = (tap_indices >= 0) & (tap_indices < _KERNEL_PIXELS)
    return (taps[:, tap_indices.clamp(0, _KERNEL_PIXELS - 1)] * is_in_kernel).transpose(0, 1)
