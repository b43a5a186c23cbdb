"""Losses over (n, values) outputs. A NaN target is unlabeled and contributes zero loss.

Each loss is a mean over the whole batch, including its unlabeled samples.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

_DISTANCE_EPSILON = 1e-3  # Keeps the gradient of the square root finite at zero error.


def compute_distance_loss(output: Tensor, target: Tensor, weight: Tensor | float = 1) -> Tensor:
    """Return the mean Euclidean distance, weighted by a scalar or (n, 1) `weight`."""
    return (_compute_distances(output, target) * _is_labeled(target) * weight).mean()


def compute_laplace_nll(
    output: Tensor, log_error: Tensor, target: Tensor, weight: Tensor
) -> Tensor:
    """Return the Laplace negative log-likelihood of the distance, with scale exp(`log_error`).

    The plain likelihood divides each gradient by the scale, which neglects hard samples. Each term
    is therefore weighted by scale ** 0.5 (beta-NLL). `log_error` and `weight` are (n, 1).
    """
    nll = _compute_distances(output, target) / log_error.exp() + log_error
    return (nll * (log_error.detach() / 2).exp() * _is_labeled(target) * weight).mean()


def compute_masked_bce(logit: Tensor, target: Tensor) -> Tensor:
    """Return the binary cross-entropy, ignoring each NaN element of `target`."""
    is_labeled = ~target.isnan()
    return binary_cross_entropy_with_logits(logit, target.nan_to_num(), is_labeled.float())


def mask_targets(target: Tensor, *, where: Tensor) -> Tensor:
    """Return `target` with NaN where `where` is True, so that the losses ignore those elements."""
    return torch.where(where, torch.nan, target)


def _compute_distances(output: Tensor, target: Tensor) -> Tensor:
    squared_distances = (output - target.nan_to_num()).square().sum(1, keepdim=True)
    return (squared_distances + _DISTANCE_EPSILON).sqrt()


def _is_labeled(target: Tensor) -> Tensor:
    return ~target[:, :1].isnan()
