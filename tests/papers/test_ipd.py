"""Compares the vectorized IPD steps with direct NumPy transcriptions of the paper.

Each test imports the steps itself, because they need PyTorch, which is optional.
"""

import numpy as np
import pytest

pytestmark = pytest.mark.slow


def compute_reference_blur(image, sigma):
    blurred = np.zeros_like(image)
    rows, columns = np.indices(image.shape)
    for y, x in np.ndindex(image.shape):
        weights = np.exp(-((rows - y) ** 2 + (columns - x) ** 2) / (2 * sigma**2))
        blurred[y, x] = (weights * image).sum() / weights.sum()
    return blurred


def compute_reference_tan_triggs(image):
    image = (image + 1.0) ** 0.2
    image = compute_reference_blur(image, 1) - compute_reference_blur(image, 2)
    image /= np.mean(abs(image) ** 0.1) ** 10
    image /= np.mean(np.minimum(10, abs(image)) ** 0.1) ** 10
    return 10 * np.tanh(image / 10)


@pytest.mark.parametrize("seed", range(3))
def test_illumination_normalization_matches_reference(torch, seed):
    from eyepoint.papers.ipd import steps

    image = np.random.default_rng(seed).integers(0, 256, (31, 35), np.uint8)
    actual = steps.normalize_illumination(torch.from_numpy(image)[None, None])[0, 0].numpy()
    assert actual == pytest.approx(compute_reference_tan_triggs(image), abs=0.01)


def test_detector_is_weighted_least_squares_solution(torch):
    from eyepoint.papers.ipd import steps

    rng = np.random.default_rng(0)
    prior = 0.2
    positives = rng.normal(0.3, 1, (300, 729))
    negatives = rng.normal(0, 1, (1500, 729))
    samples = np.concatenate((positives, negatives))
    mean_block = samples.mean(0)
    weights = np.sqrt([prior / 300] * 300 + [(1 - prior) / 1500] * 1500)
    targets = np.array([1.0] * 300 + [0.0] * 1500)
    expected = np.linalg.lstsq((samples - mean_block) * weights[:, None], targets * weights)[0]
    actual = steps.solve_detector(
        steps.Moments.from_samples(torch.from_numpy(positives)),
        steps.Moments.from_samples(torch.from_numpy(negatives)),
        torch.from_numpy(mean_block),
        prior,
    )
    assert actual.numpy() == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_exported_cosines_match_reference(torch, seed):
    from eyepoint.models.onnx_model import OnnxModel
    from eyepoint.papers.ipd import steps
    from eyepoint.training.export.onnx_export import export_onnx

    class NormalizingScorer(steps.CosineScorer):
        def forward(self, images):
            return {"cosines": super().forward(steps.normalize_illumination(images))}

    rng = np.random.default_rng(seed)
    image = rng.integers(0, 256, (33, 36), np.uint8)
    *stages, mean_block = rng.normal(size=(2 + seed, 729)).astype(np.float32)
    scorer = NormalizingScorer(torch.tensor(np.array([stages])), torch.tensor(mean_block))
    exported = export_onnx(scorer, 33, 36)
    actual = OnnxModel(exported.onnx, exported.outputs)(image[None, None])["cosines"][0, 0]
    face = compute_reference_tan_triggs(image)
    for y, x in np.ndindex(7, 10):
        block = face[y : y + 27, x : x + 27].ravel() - mean_block
        expected = sum(
            stage @ block / np.linalg.norm(stage) / np.linalg.norm(block) for stage in stages
        )
        assert actual[y, x] == pytest.approx(expected, abs=1e-3)


def test_each_label_has_nine_positive_blocks(torch):
    from eyepoint.papers.ipd import steps

    offsets = steps.compute_block_centers(19, 19) - torch.tensor([20.3, 22.8])
    assert steps.is_positive(offsets).sum() == 9


def test_roi_has_5_percent_margin(torch):
    from eyepoint.papers.ipd import steps

    labels = np.random.default_rng(0).normal(size=(50, 2)) @ [[3, 1], [0, 1]] + 30
    precision = np.linalg.inv(np.cov(labels.T))
    max_offset = max(labels - labels.mean(0), key=lambda offset: offset @ precision @ offset)
    points = labels.mean(0) + np.outer([1.04, -1.04, 1.06], max_offset)
    is_inside = steps.compute_roi_mask(torch.from_numpy(labels), torch.from_numpy(points))
    assert is_inside.tolist() == [True, True, False]


def test_roi_moments_match_sums_over_extracted_blocks(torch):
    from eyepoint.papers.ipd import roi_moments, steps

    faces = torch.from_numpy(np.random.default_rng(0).normal(size=(6, 1, 34, 36))).float()
    folds = [torch.tensor([0, 2, 4, 5]), torch.tensor([1, 3])]
    # The first disk crosses the left border, and each fold has a different pair of disks.
    disk_centers = torch.tensor([[[14, 17], [19, 18]], [[17, 16], [21, 19]]])
    rois = (steps.compute_block_centers(8, 10) - disk_centers[:, :, None, None]).norm(dim=-1) < 3
    moments_by_fold = list(roi_moments.sum_training_moments(faces, folds, rois))
    for fold_index, roi_index in np.ndindex(2, 2):
        training_faces = faces[folds[1 - fold_index]]
        masks = rois[fold_index, roi_index].expand(len(training_faces), -1, -1)
        expected = steps.Moments.from_samples(
            steps.extract_blocks(training_faces, *masks.nonzero().T)
        )
        actual = moments_by_fold[fold_index][roi_index]
        assert actual.count == expected.count
        assert torch.allclose(actual.block_sum, expected.block_sum, atol=1e-4)
        assert torch.allclose(actual.outer_product_sum, expected.outer_product_sum, atol=1e-3)
