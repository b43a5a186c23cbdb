"""The steps of the inner product detector (IPD).

The paper is Araujo, Ribeiro, Silva and Goldenstein, "Fast eye localization without a face model
using inner product detectors", 2014. Section and equation numbers refer to it. Lengths are in
pixels of its 100x100 face. A block is a 27x27 window, flattened to 729 values.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from eyepoint.papers.filters import apply_gaussian_blur, compute_gram_matrix

# Section 3.2.
FACE_SIDE = 100
BLOCK_SIZE = 27
_ROI_MARGIN_FACTOR = 1.05

# The parameters that Tan and Triggs recommend, under the names that they use.
_GAMMA = 0.2
_INNER_SIGMA_PIXELS = 1.0
_OUTER_SIGMA_PIXELS = 2.0
_ALPHA = 0.1
_TAU = 10.0

_POSITIVE_HALF_SIDE_PIXELS = 1.5  # A square of 3x3 pixel centers.
_MASKED_LOGIT_PENALTY = 1e4
_EPSILON = 1e-6


def normalize_illumination(images: Tensor) -> Tensor:
    """Section 3.2: apply Tan and Triggs's illumination normalization.

    It is gamma correction, a difference of Gaussians (DoG) and contrast normalization. `images`
    is (n, 1, height, width), from 0 to 255. The result has the same shape, from -10 to 10.
    """
    corrected = _compute_power(images.float() + 1, _GAMMA)
    inner_blur = apply_gaussian_blur(corrected, _INNER_SIGMA_PIXELS)
    outer_blur = apply_gaussian_blur(corrected, _OUTER_SIGMA_PIXELS)
    return _normalize_contrast(inner_blur - outer_blur)


def _normalize_contrast(images: Tensor) -> Tensor:
    """Rescale each image by two robust means of its magnitude, then compress extreme values."""
    # Both stages average |I|^alpha, so it is computed once.
    magnitudes = _compute_power(images.abs() + _EPSILON, _ALPHA)
    first_mean = magnitudes.mean((2, 3), keepdim=True)
    second_mean = (magnitudes / first_mean).clamp(max=_TAU**_ALPHA).mean((2, 3), keepdim=True)
    return _TAU * torch.tanh(images / (_TAU * (first_mean * second_mean) ** (1 / _ALPHA)))


def _compute_power(values: Tensor, exponent: float) -> Tensor:
    # ONNX Runtime vectorizes Log and Exp, but not Pow.
    return (values.log() * exponent).exp()


def extract_blocks(faces: Tensor, face_indices: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Section 3: extract (m, 729) blocks from (n, 1, height, width) faces.

    `face_indices`, `rows` and `columns` are (m,), and give the top-left pixel of each block.
    """
    windows = faces[:, 0].unfold(1, BLOCK_SIZE, 1).unfold(2, BLOCK_SIZE, 1)
    return windows[face_indices, rows, columns].flatten(-2).reshape(-1, BLOCK_SIZE**2)


def compute_block_centers(row_count: int, column_count: int) -> Tensor:
    """Return the (row_count, column_count, 2) centers of blocks, indexed by top-left pixel."""
    x, y = torch.meshgrid(torch.arange(column_count), torch.arange(row_count), indexing="xy")
    return torch.stack((x, y), -1) + BLOCK_SIZE / 2


def is_positive(offsets: Tensor) -> Tensor:
    """Section 3: return True for blocks centered on the labeled pixel or its 8 neighbors.

    `offsets` is (..., 2): each block's center minus the label.
    """
    return offsets.abs().amax(-1) < _POSITIVE_HALF_SIDE_PIXELS


def compute_mahalanobis_distance(labels: Tensor, points: Tensor) -> Tensor:
    """Equation 4: return the distance of (..., 2) points from the Gaussian of (n, 2) labels."""
    offsets = points - labels.mean(0)
    distances: Tensor = (offsets @ labels.T.cov().inverse() * offsets).sum(-1).sqrt()
    return distances


def compute_roi_mask(labels: Tensor, points: Tensor) -> Tensor:
    """Equation 5: return True for the (..., 2) points inside the region of interest (ROI).

    The ROI is the ellipse that contains all of the (n, 2) labels, enlarged by 5%.
    """
    max_distance = compute_mahalanobis_distance(labels, labels).max()
    return compute_mahalanobis_distance(labels, points) <= _ROI_MARGIN_FACTOR * max_distance


@dataclass
class Moments:
    """Sums over the blocks of one class, which give its mean and autocorrelation matrix.

    Adding or subtracting two instances merges or removes sets of blocks.
    """

    count: int
    block_sum: Tensor
    """(729,) float64."""
    outer_product_sum: Tensor
    """(729, 729) float64."""

    @classmethod
    def from_samples(cls, samples: Tensor) -> Self:
        """Sum (m, 729) blocks."""
        return cls(len(samples), samples.sum(0).double(), compute_gram_matrix(samples).double())

    @classmethod
    def create_empty(cls) -> Self:
        """Return the sums over no blocks."""
        return cls.from_samples(torch.zeros(0, BLOCK_SIZE**2))

    def __add__(self, other: Moments) -> Moments:
        return Moments(
            self.count + other.count,
            self.block_sum + other.block_sum,
            self.outer_product_sum + other.outer_product_sum,
        )

    def __sub__(self, other: Moments) -> Moments:
        return Moments(
            self.count - other.count,
            self.block_sum - other.block_sum,
            self.outer_product_sum - other.outer_product_sum,
        )

    @property
    def mean(self) -> Tensor:
        """The (729,) mean block of the class."""
        return self.block_sum / self.count

    def compute_autocorrelation(self, mean_block: Tensor) -> Tensor:
        """Return R of equation 2, (729, 729), for the blocks with `mean_block` subtracted."""
        covariance = self.outer_product_sum / self.count - self.mean.outer(self.mean)
        centered_mean = self.mean - mean_block
        return covariance + centered_mean.outer(centered_mean)


def solve_detector(
    positives: Moments, negatives: Moments, mean_block: Tensor, prior: float, ridge: float = 0.0
) -> Tensor:
    """Equation 2: solve for the (729,) least-squares detector h.

    `prior` is p(C1), the probability of the positive class. `mean_block` is subtracted from every
    block, as in section 3. `ridge` is not in the paper: it adds that fraction of the mean diagonal
    element to the diagonal.
    """
    autocorrelation = prior * positives.compute_autocorrelation(mean_block)
    autocorrelation += (1 - prior) * negatives.compute_autocorrelation(mean_block)
    autocorrelation += ridge * autocorrelation.diagonal().mean() * torch.eye(len(autocorrelation))
    solution: Tensor = torch.linalg.solve(autocorrelation, prior * (positives.mean - mean_block))
    return solution


class CosineScorer(nn.Module):
    """Equation 3: the cosine between each detector and every block of a face.

    For a detector h, a block b and the mean block m, the cosine needs h.(b - m) and
    |b - m|^2 = b.b - 2 m.b + m.m. That takes one cross-correlation for each detector, one for m,
    and a box filter for b.b.
    """

    def __init__(self, detectors: Tensor, mean_block: Tensor) -> None:
        """`detectors` is (detector_count, stage_count, 729), and `mean_block` is (729,).

        The cosines of a detector's stages are added. The paper has one detector with one stage.
        """
        super().__init__()
        unit_sums = functional.normalize(detectors, dim=2).sum(1)
        filters = torch.cat((unit_sums, -2 * mean_block[None]))
        biases = torch.cat((-unit_sums @ mean_block, (mean_block @ mean_block)[None]))
        self.correlate: nn.Module = nn.Conv2d(1, len(filters), BLOCK_SIZE).requires_grad_(False)
        self.correlate.load_state_dict(
            {"weight": filters.view(-1, 1, BLOCK_SIZE, BLOCK_SIZE), "bias": biases}
        )

    def forward(self, faces: Tensor) -> Tensor:
        """Map (n, 1, height, width) faces to (n, detector_count, height - 26, width - 26)."""
        correlations: Tensor = self.correlate(faces)
        height, width = faces.shape[2:]
        block_energies = _build_box_matrix(height) @ faces.square() @ _build_box_matrix(width).T
        inner_products = correlations[:, :-1]
        squared_norms = block_energies + correlations[:, -1:]
        return inner_products / squared_norms.clamp(min=_EPSILON).sqrt()


def _build_box_matrix(length: int) -> Tensor:
    """Return the (length - 26, length) matrix whose row i sums the 27 elements from index i."""
    return torch.ones(length - BLOCK_SIZE + 1, length).triu().tril(BLOCK_SIZE - 1)


def find_peak(scores: Tensor, centers: Tensor) -> Tensor:
    """Equation 3: return the (n, 2) centers of the blocks with the highest score.

    `scores` is (n, block_count) and `centers` is (block_count, 2).
    """
    return centers[scores.argmax(1)]


def compute_centroid(
    scores: Tensor, centers: Tensor, peak: Tensor, sharpness: float, radius: float
) -> Tensor:
    """Refine the (n, 2) `peak` to subpixel precision. This step is not in the paper.

    The result is the mean of the (block_count, 2) `centers` within `radius` pixels of the peak,
    weighted by the softmax of the (n, block_count) `scores` times `sharpness`.
    """
    logits = scores * sharpness - is_outside_radius(centers, peak, radius) * _MASKED_LOGIT_PENALTY
    return logits.softmax(1) @ centers


def is_outside_radius(centers: Tensor, peak: Tensor, radius: float) -> Tensor:
    """Return an (n, block_count) mask of the centers over `radius` pixels from each (n, 2) peak."""
    x_offsets = centers[:, 0] - peak[:, :1]
    y_offsets = centers[:, 1] - peak[:, 1:]
    return x_offsets * x_offsets + y_offsets * y_offsets > radius**2
