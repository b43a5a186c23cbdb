"""A batch of patches with the face coordinates of every pixel, and primitives to draw on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from eyepoint.training.augmentation.atlas import FaceRois
from eyepoint.training.augmentation.labels import LabelTensors
from eyepoint.training.augmentation.sampler import DeviceDataset

# The skin intensity is a Gaussian-weighted mean around this v, which is on the nose.
_SKIN_CENTER_V = 0.3
_SKIN_SIGMA_EYE_DISTANCES = 0.5
# This prevents a division by zero for a patch that is far from the nose.
_MIN_SKIN_WEIGHT = 1e-9


class BatchAffine(NamedTuple):
    """n affine transforms from patch pixels to face coordinates. Each field is (n,) complex."""

    origin: Tensor
    """The top-left corner of the patch."""
    x_basis: Tensor
    """The displacement of one patch pixel to the right."""
    y_basis: Tensor
    """The displacement of one patch pixel down."""

    @classmethod
    def from_pivot(
        cls,
        center: Tensor,
        step: Tensor,
        pivot: Tensor | complex,
        mirrored: Tensor,
        skew_std: float,
    ) -> BatchAffine:
        """Return transforms that map the patch point `pivot` to the face point `center`.

        `step` is the `x_basis` before mirroring, so it sets the scale and the rotation. To vary the
        shape of the head, each patch gets a random vertical stretch and a random shear. `skew_std`
        is the standard deviation of the log stretch, and twice that of the shear.
        """
        x_basis = torch.where(mirrored, -step, step)
        log_stretch, shear = torch.randn(2, len(step), device=step.device) * skew_std
        y_basis = step * 1j * log_stretch.exp() + x_basis * shear / 2
        return cls(center - pivot.real * x_basis - pivot.imag * y_basis, x_basis, y_basis)

    def to_face(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (n, h, w) u and v of the grid with the (w,) columns `x` and (h,) rows `y`."""
        origin, x_basis, y_basis = (field[:, None, None] for field in self)
        row_origins = origin + y_basis * y[:, None]
        column_offsets = x_basis * x
        return row_origins.real + column_offsets.real, row_origins.imag + column_offsets.imag

    def to_patch(self, points: Tensor) -> Tensor:
        """Convert (n, k) complex points from face coordinates to patch pixels."""
        origin, x_basis, y_basis = (field[:, None] for field in self)
        # This is Cramer's rule: (a.conj() * b).imag is the cross product of a and b.
        conjugate_offsets = (points - origin).conj()
        determinant = (x_basis.conj() * y_basis).imag
        x = (conjugate_offsets * y_basis).imag / determinant
        y = -(conjugate_offsets * x_basis).imag / determinant
        return torch.complex(x, y)


type Augmentation = Callable[[Canvas], None]
"""A function that modifies the pixels of a canvas, and its labels where necessary."""


@dataclass
class Canvas:
    """n patches that are being augmented, with their source regions and labels."""

    dataset: DeviceDataset
    rois: FaceRois
    labels: LabelTensors
    u: Tensor
    """The (n, h, w) horizontal face coordinate of each pixel's center."""
    v: Tensor
    """The (n, h, w) vertical face coordinate of each pixel's center."""
    pixel_size: Tensor
    """The (n, 1, 1) width of a patch pixel, in frontal eye distances."""
    gray: Tensor
    """The (n, h, w) intensities, as floats from 0 to 255."""

    @classmethod
    def from_rois(
        cls,
        dataset: DeviceDataset,
        rois: FaceRois,
        labels: LabelTensors,
        transform: BatchAffine,
        width: int,
        height: int,
    ) -> Canvas:
        """Sample a `width` x `height` patch from each of `rois`, through `transform`."""
        x = torch.arange(width, device=dataset.device) + 0.5
        y = torch.arange(height, device=dataset.device) + 0.5
        u, v = transform.to_face(x, y)
        pixel_size = transform.x_basis.abs()[:, None, None]
        gray = dataset.atlas.sample_pixels(rois, u, v, pixel_size)
        return cls(dataset, rois, labels, u, v, pixel_size, gray)

    def __len__(self) -> int:
        return len(self.gray)

    def sample_row_count(self, probability: float) -> int:
        """Return `probability` times the number of patches, with stochastic rounding."""
        return int(probability * len(self) + torch.rand(()))

    def apply_with_probability(self, probability: float, augmentation: Augmentation) -> None:
        """Apply `augmentation` to a random subset that has each patch with that `probability`."""
        if row_count := self.sample_row_count(probability):
            rows = torch.randperm(len(self), device=self.dataset.device)[:row_count]
            self.apply_to_rows(rows, augmentation)

    def apply_to_rows(self, rows: Tensor, augmentation: Augmentation) -> None:
        """Apply `augmentation` to the patches at the indices `rows`.

        Its changes to `gray` and `labels` are copied back. Its changes to `u` and `v` are not.
        """
        subset = Canvas(
            self.dataset,
            self.rois.select_rows(rows),
            self.labels.select_rows(rows),
            self.u[rows],
            self.v[rows],
            self.pixel_size[rows],
            self.gray[rows],
        )
        augmentation(subset)
        self.gray[rows] = subset.gray
        for batch_label, subset_label in zip(self.labels, subset.labels, strict=True):
            batch_label[rows] = subset_label

    def blend_layer(self, intensity: Tensor, opacity: Tensor) -> None:
        """Alpha-blend a layer over the patches. Both arguments broadcast to (n, h, w)."""
        self.gray = self.gray + (intensity - self.gray) * opacity

    def sample_patches(self, rois: FaceRois) -> Tensor:
        """Return (n, h, w) patches of `rois`, sampled at this canvas's face coordinates."""
        return self.dataset.atlas.sample_pixels(rois, self.u, self.v, self.pixel_size)

    def get_nearest_pupil_u(self) -> Tensor:
        """Return, for each of the (n, h, w) pixels, the u of the pupil on its side of the face."""
        right_u, left_u = map(expand_to_pixels, self.labels.pupil.real.unbind(1))
        return torch.where(self.u > 0, left_u, right_u)

    def compute_opacity(self, sdf: Tensor, softness: Tensor | float = 0) -> Tensor:
        """Convert a shape's signed distance field to an antialiased opacity from 0 to 1.

        The edge is one pixel wide, plus `softness` frontal eye distances.
        """
        return (sdf / (self.pixel_size + softness) + 0.5).clamp_(0, 1)

    def estimate_skin_intensity(self) -> Tensor:
        """Return the (n, 1, 1) mean intensity around the center of each face."""
        exponent = -self.u.square() - (self.v - _SKIN_CENTER_V).square()
        weights = exponent.mul_(0.5 / _SKIN_SIGMA_EYE_DISTANCES**2).exp_() + _MIN_SKIN_WEIGHT
        return (self.gray * weights).sum((1, 2), keepdim=True) / weights.sum((1, 2), keepdim=True)

    def sample_uniform(self, low: float, high: float) -> Tensor:
        """Return (n, 1, 1) values from a uniform distribution."""
        return torch.empty_like(self.pixel_size).uniform_(low, high)

    def sample_log_uniform(self, low: float, high: float) -> Tensor:
        """Return (n, 1, 1) values between `low` and `high` whose logarithms are uniform."""
        return self.sample_uniform(math.log(low), math.log(high)).exp_()

    def sample_normal(self, mean: float, std: float) -> Tensor:
        """Return (n, 1, 1) values from a normal distribution."""
        return torch.empty_like(self.pixel_size).normal_(mean, std)

    def sample_bernoulli(self, probability: float) -> Tensor:
        """Return (n, 1, 1) booleans, each of which is true with that `probability`."""
        return self.sample_uniform(0, 1) < probability

    def sample_smooth_noise(self, grid_size: int) -> Tensor:
        """Return (n, h, w) noise: a square grid of standard normal values, upscaled bilinearly."""
        device = self.dataset.device
        _, height, width = self.gray.shape
        grid = torch.randn(len(self), grid_size, grid_size, device=device)
        row_weights = _build_interpolation_matrix(height, grid_size, device)
        column_weights = _build_interpolation_matrix(width, grid_size, device)
        return row_weights @ grid @ column_weights.T


def _build_interpolation_matrix(output_size: int, input_size: int, device: torch.device) -> Tensor:
    """Return the (output_size, input_size) weights of a linear interpolation.

    Multiplying by this matrix is about ten times as fast as `torch.nn.functional.interpolate`.
    """
    positions = torch.linspace(0, input_size - 1, output_size, device=device)[:, None]
    return (1 - (positions - torch.arange(input_size, device=device)).abs()).clamp(min=0)


def rotate_axes(u: Tensor, v: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Return the coordinates of (u, v) on axes that are rotated by `angle`, from u toward v."""
    cosine, sine = angle.cos(), angle.sin()
    return u * cosine + v * sine, v * cosine - u * sine


def compute_oval_sdf(
    u: Tensor, v: Tensor, half_width: Tensor, half_height: Tensor, squareness: Tensor | float = 0
) -> Tensor:
    """Return the approximate signed distance field of an oval that is centered on the origin.

    `squareness` runs from 0 for an ellipse to 1 for a rectangle.
    """
    x_squared = (u / half_width).square()
    y_squared = (v / half_height).square()
    radius = (x_squared + y_squared - squareness * torch.minimum(x_squared, y_squared)).sqrt()
    return (1 - radius) * torch.minimum(half_width, half_height)


def expand_to_pixels(values: Tensor) -> Tensor:
    """Reshape (n,) `values` to (n, 1, 1), so that they broadcast over the pixels of a canvas."""
    return values[:, None, None]
