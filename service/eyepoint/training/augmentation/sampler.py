"""Holds a dataset on the training device, and draws random faces and backgrounds from it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from eyepoint.datasets.dataset import Dataset, FaceSample, ImageSample
from eyepoint.datasets.labels import BOX_HEIGHT_EYE_DISTANCES
from eyepoint.imaging.geometry import FACE_CENTER_OFFSET, EyePair
from eyepoint.imaging.pyramid import GrayImage, Pyramid
from eyepoint.training.augmentation.atlas import FaceRois, PyramidAtlas
from eyepoint.training.augmentation.labels import LabelTensors

# Sampling weights are divided by the source dataset's face count raised to this power. A face
# from a dataset that is 100 times smaller is therefore drawn 5 times as often.
_SOURCE_BALANCE_EXPONENT = 0.35
# This is added to sampling weights, so that sampling is still defined when all of them are zero.
_WEIGHT_EPSILON = 1e-9

# An image whose shorter side exceeds this size also shows the hair and shoulders.
_MIN_WHOLE_HEAD_IMAGE_SIZE_EYE_DISTANCES = 4.0
_MIN_WHOLE_HEAD_EYE_DISTANCE_PIXELS = 20
_HAIR_FACE_POINT = -1.4j

# An image is mostly background if every frontal eye distance in it is below this fraction of its
# shorter side.
_MAX_BACKGROUND_FACE_SCALE = 0.12
_BACKGROUND_ROLL_STD_RADIANS = 0.2

_FACE_MASK_STRIDE_PIXELS = 4
_FACE_MASK_HALF_SIZE_EYE_DISTANCES = 1.2
# A negligible pixel size makes the atlas sample its full-resolution level.
_FULL_RESOLUTION_PIXEL_SIZE = 1e-6


class DeviceDataset:
    """The images and labels of a dataset, including its rough faces, as tensors on `device`."""

    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        images = dataset.images
        self.device = device
        self.atlas = PyramidAtlas([image.pyramid for image in images], device)
        face_masks = [Pyramid(_build_face_mask(image)) for image in images]
        self._face_mask_atlas = PyramidAtlas(face_masks, device)
        self._image_indices = {image.pyramid: index for index, image in enumerate(images)}

        self._faces = dataset.faces + dataset.rough_faces
        self._face_rois = self.build_rois([(face.pyramid, face.roi) for face in self._faces])
        self.labels = LabelTensors.from_faces(self._faces, device)

        face_counts = Counter(image.record.source for image in images for _ in image.faces)
        self._source_weights = {
            image.pyramid: max(face_counts[image.record.source], 1) ** -_SOURCE_BALANCE_EXPONENT
            for image in images
        }
        self._background_weights = torch.tensor(
            [_is_mostly_background(image) + _WEIGHT_EPSILON for image in images], device=device
        )
        self._head_weights = self.compute_sampling_weights(_has_whole_head)

    def build_rois(self, faces: Sequence[tuple[Pyramid, EyePair]]) -> FaceRois:
        """Convert pairs of a dataset image and eyes in its pixels to regions of interest."""
        image_indices = [self._image_indices[pyramid] for pyramid, _ in faces]
        return FaceRois(
            torch.tensor(image_indices, device=self.device),
            torch.tensor([eyes.midpoint for _, eyes in faces], device=self.device),
            torch.tensor([eyes.eye_vector for _, eyes in faces], device=self.device),
        )

    def compute_sampling_weights(self, get_weight: Callable[[FaceSample], float]) -> Tensor:
        """Return the weights for `sample_faces`: `get_weight`, balanced across source datasets.

        If `get_weight` is zero for every face, only that balancing applies.
        """
        weights = [
            (get_weight(face) + _WEIGHT_EPSILON) * self._source_weights[face.pyramid]
            for face in self._faces
        ]
        return torch.tensor(weights, device=self.device)

    def sample_faces(self, weights: Tensor, count: int) -> tuple[FaceRois, LabelTensors]:
        """Draw `count` faces with replacement, and return copies of their regions and labels."""
        rows = sample_indices(weights, count)
        return self._face_rois.select_rows(rows), self.labels.select_rows(rows)

    def sample_heads(self, count: int) -> FaceRois:
        """Draw `count` faces whose images also show their hair and shoulders."""
        return self._face_rois.select_rows(sample_indices(self._head_weights, count))

    def sample_hair(self, count: int) -> FaceRois:
        """Draw `count` regions that are centered on the hair at the top of a head."""
        return self.sample_heads(count).shift_origin(_HAIR_FACE_POINT)

    def sample_backgrounds(
        self, count: int, min_scale: float = 0.02, max_scale: float = 0.4
    ) -> FaceRois:
        """Draw `count` randomly positioned and rotated regions of mostly background images.

        A region's unit length is log-uniform between `min_scale` and `max_scale` times the shorter
        side of its image.
        """
        image_indices = sample_indices(self._background_weights, count)
        image_size = self.atlas.image_sizes[image_indices]
        x_fraction, y_fraction, scale_quantile, rotation_quantile = torch.rand(
            4, count, device=self.device
        )
        shorter_side = torch.minimum(image_size.real, image_size.imag)
        unit_length = shorter_side * min_scale * (max_scale / min_scale) ** scale_quantile
        # Half of the regions are upright, and a sixth each are at 90, 180 and 270 degrees.
        quarter_rotations = (rotation_quantile * 6 - 2).floor().clamp(min=0)
        roll_noise = torch.randn_like(x_fraction) * _BACKGROUND_ROLL_STD_RADIANS
        roll = quarter_rotations * math.pi / 2 + roll_noise
        midpoint = torch.complex(x_fraction * image_size.real, y_fraction * image_size.imag)
        return FaceRois(image_indices, midpoint, torch.polar(unit_length, roll))

    def is_on_face(self, rois: FaceRois, u: Tensor, v: Tensor) -> Tensor:
        """Return whether each (n, h, w) point is on any face of its image, even a box-only one."""
        mask_rois = FaceRois(
            rois.image_index,
            rois.midpoint / _FACE_MASK_STRIDE_PIXELS,
            rois.eye_vector / _FACE_MASK_STRIDE_PIXELS,
        )
        pixel_size = torch.full_like(u[:, 0, 0], _FULL_RESOLUTION_PIXEL_SIZE)
        return self._face_mask_atlas.sample_pixels(mask_rois, u, v, pixel_size) > 0


def sample_indices(weights: Tensor, count: int) -> Tensor:
    """Draw `count` indices with replacement, in proportion to the one-dimensional `weights`."""
    cumulative_weights = weights.double().cumsum(0)
    quantiles = torch.rand(count, device=weights.device, dtype=torch.float64)
    indices = torch.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
    return indices.clamp(max=len(weights) - 1)


def _has_whole_head(face: FaceSample) -> bool:
    frontal_eye_distance = abs(face.roi.eye_vector)
    shorter_side = min(face.pyramid.width, face.pyramid.height)
    return (
        shorter_side > _MIN_WHOLE_HEAD_IMAGE_SIZE_EYE_DISTANCES * frontal_eye_distance
        and frontal_eye_distance > _MIN_WHOLE_HEAD_EYE_DISTANCE_PIXELS
    )


def _is_mostly_background(image: ImageSample) -> bool:
    eye_distances = [abs(face.roi.eye_vector) for face in image.faces]
    eye_distances += [
        face.box.height / BOX_HEIGHT_EYE_DISTANCES for face in image.record.box_only_faces
    ]
    shorter_side = min(image.pyramid.width, image.pyramid.height)
    return max(eye_distances, default=0) < _MAX_BACKGROUND_FACE_SCALE * shorter_side


def _build_face_mask(image: ImageSample) -> GrayImage:
    """Return a downscaled mask of `image` that is 255 in a square around each face, else 0."""
    squares = [
        (
            face.roi.get_point_at(FACE_CENTER_OFFSET),
            _FACE_MASK_HALF_SIZE_EYE_DISTANCES * abs(face.roi.eye_vector),
        )
        for face in image.faces
    ]
    squares += [(face.box.center, face.box.height / 2) for face in image.record.box_only_faces]
    # The padding rounds the size up, and keeps the two pixels that bilinear sampling needs.
    mask_height = image.pyramid.height // _FACE_MASK_STRIDE_PIXELS + 2
    mask_width = image.pyramid.width // _FACE_MASK_STRIDE_PIXELS + 2
    mask = np.zeros((mask_height, mask_width), np.uint8)
    for center, half_size in squares:
        left = _to_mask_index(center.real - half_size)
        right = _to_mask_index(center.real + half_size)
        top = _to_mask_index(center.imag - half_size)
        bottom = _to_mask_index(center.imag + half_size)
        mask[top : bottom + 1, left : right + 1] = 255
    return mask


def _to_mask_index(coordinate_pixels: float) -> int:
    return max(int(coordinate_pixels / _FACE_MASK_STRIDE_PIXELS), 0)
