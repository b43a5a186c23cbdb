"""Packs the pyramids of all images into one tensor, so that a batch is sampled in four gathers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eyepoint.imaging.pyramid import MIN_SAMPLING_STEP, Pyramid

_LEVEL_COUNT = 7


class FaceRois(NamedTuple):
    """n regions of interest, each of which maps face coordinates to the pixels of an image.

    A region may contain a face or only background. Each field has the shape (n,).
    """

    image_index: Tensor
    """The index of the image in the atlas."""
    midpoint: Tensor
    """The origin of the face coordinates, as a complex point in image pixels."""
    eye_vector: Tensor
    """The unit vector of u, as a complex vector in image pixels."""

    def select_rows(self, rows: Tensor | slice) -> FaceRois:
        return FaceRois(*(field[rows] for field in self))

    def select_where(self, condition: Tensor, fallback: FaceRois) -> FaceRois:
        """Return these regions where the (n,) `condition` is true, and `fallback`'s elsewhere."""
        field_pairs = zip(self, fallback, strict=True)
        return FaceRois(*(torch.where(condition, *field_pair) for field_pair in field_pairs))

    def shift_origin(self, offset: complex) -> FaceRois:
        """Return regions of the same size whose origin is at the face point `offset`."""
        return FaceRois(self.image_index, self.midpoint + self.eye_vector * offset, self.eye_vector)

    def scale_size(self, factor: float) -> FaceRois:
        """Return regions with the same origin that span `factor` times as many image pixels."""
        return FaceRois(self.image_index, self.midpoint, self.eye_vector * factor)

    def to_image(self, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Convert (n, h, w) face coordinates to x and y in image pixels."""
        midpoint = self.midpoint[:, None, None]
        eye_vector = self.eye_vector[:, None, None]
        x = torch.addcmul(midpoint.real, u, eye_vector.real).addcmul_(v, eye_vector.imag, value=-1)
        y = torch.addcmul(midpoint.imag, u, eye_vector.imag).addcmul_(v, eye_vector.real)
        return x, y


class PyramidAtlas:
    """A batched equivalent of `Pyramid.warp_patch`, for many images on one device."""

    def __init__(self, pyramids: Sequence[Pyramid], device: torch.device) -> None:
        levels = [level for pyramid in pyramids for level in pyramid.get_levels(_LEVEL_COUNT)]
        level_shapes = torch.tensor([level.shape for level in levels], device=device)
        pixel_counts = level_shapes.prod(1)
        # These three tables have the shape (images, levels).
        self._heights, self._widths = level_shapes.view(-1, _LEVEL_COUNT, 2).unbind(2)
        self._offsets = (pixel_counts.cumsum(0) - pixel_counts).view(-1, _LEVEL_COUNT)
        pixels = np.concatenate([level.ravel() for level in levels])
        self._pixels = torch.from_numpy(pixels).to(device)
        self.image_sizes = torch.complex(self._widths[:, 0].float(), self._heights[:, 0].float())
        """The size of each image in pixels, as width + height * 1j."""

    def sample_pixels(self, rois: FaceRois, u: Tensor, v: Tensor, pixel_size: Tensor) -> Tensor:
        """Return bilinear samples at the (n, h, w) face coordinates, replicating image borders.

        `pixel_size` is the width of an output pixel for each region, in frontal eye distances. It
        selects the pyramid level that avoids aliasing.
        """
        downscale_factor = rois.eye_vector.abs() * pixel_size.flatten()
        level = (downscale_factor / MIN_SAMPLING_STEP).log2().long().clamp(0, _LEVEL_COUNT - 1)
        width = self._widths[rois.image_index, level][:, None, None]
        height = self._heights[rois.image_index, level][:, None, None]
        level_offset = self._offsets[rois.image_index, level][:, None, None]
        level_scale = 0.5**level
        level_rois = FaceRois(
            rois.image_index, rois.midpoint * level_scale, rois.eye_vector * level_scale
        )
        x, y = level_rois.to_image(u, v)
        # Subtracting half a pixel puts the pixel centers at integer coordinates.
        x = x.sub_(0.5).clamp_(min=0).clamp_(max=width - 1)
        y = y.sub_(0.5).clamp_(min=0).clamp_(max=height - 1)
        left = x.floor().clamp_(max=width - 2)
        top = y.floor().clamp_(max=height - 2)
        top_left_indices = top.long().mul_(width).add_(left.long()).add_(level_offset)
        x_fraction = x.sub_(left)
        y_fraction = y.sub_(top)
        top_values = self._interpolate_row(top_left_indices, x_fraction)
        bottom_values = self._interpolate_row(top_left_indices + width, x_fraction)
        return top_values.lerp_(bottom_values, y_fraction)

    def _interpolate_row(self, left_indices: Tensor, x_fraction: Tensor) -> Tensor:
        """Interpolate between the pixels at `left_indices` and their right-hand neighbors."""
        flat_indices = left_indices.flatten()
        left_values = self._pixels[:-1].index_select(0, flat_indices).float()
        right_values = self._pixels[1:].index_select(0, flat_indices).float()
        return left_values.lerp_(right_values, x_fraction.flatten()).view_as(left_indices)

    def compute_border_distance(self, rois: FaceRois, u: Tensor, v: Tensor) -> Tensor:
        """Return the distance from each (n, h, w) point to the border of its image.

        The distance is in frontal eye distances, and is negative outside the image.
        """
        x, y = rois.to_image(u, v)
        image_size = self.image_sizes[rois.image_index][:, None, None]
        x_distance = torch.minimum(x, image_size.real - x)
        y_distance = torch.minimum(y, image_size.imag - y)
        return torch.minimum(x_distance, y_distance) / rois.eye_vector.abs()[:, None, None]
