"""Tests that training patches match inference patches, and that labels match the occluders.

PyTorch is optional, so the modules that need it are imported inside functions.
"""

import cmath

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eyepoint.datasets.dataset import Dataset
from eyepoint.datasets.discovery import read_dataset
from eyepoint.imaging.geometry import AffineTransform, EyePair
from tests.support import require_dataset, require_training_extra

pytestmark = pytest.mark.slow

PATCH_WIDTH_PIXELS = 40
PATCH_HEIGHT_PIXELS = 32
PIXEL_SIZE_EYE_DISTANCES = 1 / 16
# A pixel that starts at the sentinel exceeds the limit once an occluder of about 75% opacity or
# more is drawn over it.
SENTINEL_INTENSITY = -1000
MIN_OVERDRAWN_INTENSITY = -250


@pytest.fixture(scope="module")
def dataset():
    return Dataset(
        read_dataset(require_dataset("london"))[:6] + read_dataset(require_dataset("everyday"))[:20]
    )


@pytest.fixture(scope="module")
def device_dataset(dataset):
    require_training_extra()
    import torch

    from eyepoint.training.augmentation.sampler import DeviceDataset

    return DeviceDataset(dataset, torch.device("cpu"))


def build_canvas(device_dataset, rois, labels, *, mirrored=False):
    """Return a canvas that is centered on each face, and its patch-to-face transform."""
    import torch

    from eyepoint.training.augmentation.canvas import BatchAffine, Canvas

    ones = torch.ones_like(rois.eye_vector)
    transform = BatchAffine.from_pivot(
        center=ones * 0.3j,
        step=ones * PIXEL_SIZE_EYE_DISTANCES,
        pivot=complex(PATCH_WIDTH_PIXELS, PATCH_HEIGHT_PIXELS) / 2,
        mirrored=torch.full(ones.shape, mirrored),
        skew_std=0,
    )
    canvas = Canvas.from_rois(
        device_dataset, rois, labels, transform, PATCH_WIDTH_PIXELS, PATCH_HEIGHT_PIXELS
    )
    return canvas, transform


@given(
    image_index=st.integers(0, 25),
    eye_distance=st.floats(2, 400),
    roll=st.floats(-3.2, 3.2),
    mirrored=st.booleans(),
)
def test_training_patch_matches_pyramid_patch(
    dataset, device_dataset, image_index, eye_distance, roll, mirrored
):
    pyramid = dataset.images[image_index].pyramid
    eyes = EyePair.from_midpoint(99 + 150j, cmath.rect(eye_distance, roll))
    rois = device_dataset.build_rois([(pyramid, eyes)])
    labels = device_dataset.labels.select_rows(slice(1))
    canvas, transform = build_canvas(device_dataset, rois, labels, mirrored=mirrored)

    patch_to_face = AffineTransform(*(field.item() for field in transform))
    patch_to_image = patch_to_face.compose_transform(
        AffineTransform(eyes.midpoint, eyes.eye_vector, eyes.eye_vector * 1j)
    )
    expected_patch = pyramid.warp_patch(patch_to_image, PATCH_WIDTH_PIXELS, PATCH_HEIGHT_PIXELS)
    assert np.abs(canvas.gray[0].numpy() - expected_patch).mean() < 0.6
    expected_left_pupil = patch_to_face.to_patch(labels.pupil[0, 1].item())
    assert transform.to_patch(labels.pupil)[0, 1].item() == pytest.approx(expected_left_pupil)


@pytest.mark.parametrize("occluder", ["hand", "hair", "object", "sunglasses", "face_mask"])
def test_occlusion_label_matches_overdrawn_pupils(device_dataset, occluder):
    import torch

    from eyepoint.training.augmentation import occlusions

    draw_occluder = {
        "hand": occlusions.draw_hand,
        "hair": occlusions.draw_hair,
        "object": occlusions.draw_object,
        "sunglasses": occlusions.draw_sunglasses,
        "face_mask": occlusions.draw_face_mask,
    }[occluder]
    torch.manual_seed(0)
    weights = device_dataset.compute_sampling_weights(lambda face: face.label.has_reliable_pupils)
    rois, labels = device_dataset.sample_faces(weights, count=300)
    canvas, transform = build_canvas(device_dataset, rois, labels)
    pupils = transform.to_patch(canvas.labels.pupil)
    pupil_indices = torch.arange(len(canvas))[:, None], pupils.imag.long(), pupils.real.long()
    canvas.gray[pupil_indices] = SENTINEL_INTENSITY

    draw_occluder(canvas)

    is_overdrawn = canvas.gray[pupil_indices] > MIN_OVERDRAWN_INTENSITY
    is_labeled_visible = canvas.labels.occluded == 0
    is_labeled_occluded = canvas.labels.occluded == 1
    assert is_overdrawn[is_labeled_visible].float().sum() <= 0.02 * is_labeled_visible.sum()
    assert is_overdrawn[is_labeled_occluded].float().sum() >= 0.95 * is_labeled_occluded.sum()
    assert (is_labeled_occluded.sum() > 100) == (occluder != "face_mask")
