"""Compares the vectorized ZEP steps with direct NumPy transcriptions of the paper.

Each test imports the steps itself, because they need PyTorch, which is optional.
"""

from itertools import groupby

import numpy as np
import pytest

from eyepoint.localization.zep import compute_centroid, find_largest_region

pytestmark = pytest.mark.slow


def compute_reference_tespar(signal):
    """Return the duration, amplitude and shape of the first five epochs, padded with zeros."""
    code = []
    for is_positive, epoch in groupby(signal, lambda value: value >= 0):
        magnitudes = list(map(abs, epoch))
        padded = [-1, *magnitudes, -1]
        neighborhoods = zip(padded, padded[1:], padded[2:], strict=False)
        peak_count = sum(before < value >= after for before, value, after in neighborhoods)
        amplitude = max(magnitudes) if is_positive else -max(magnitudes)
        code += [len(magnitudes) / 71, amplitude, peak_count]
    return (code + [0] * 15)[:15]


def compute_reference_feature(window, order_count):
    feature = []
    for order in range(1, order_count + 1):
        for axis in (0, 1):
            signal = compute_reference_projection(window, order, axis)
            feature += compute_reference_tespar(2 * (signal - signal.min()) / np.ptp(signal) - 1)
    return feature


def compute_reference_projection(window, order, axis):
    if order == 1:
        return window.mean(axis)
    if order == 2:
        return window.var(axis)
    standardized = (window - window.mean(axis, keepdims=True)) / window.std(axis, keepdims=True)
    return (standardized**order).mean(axis)


def test_tespar_code_matches_figure_1(torch):
    from eyepoint.papers.zep import steps

    signal = [40, 114, 90, 20]
    signal += [-10, -60, -128, -90, -50, -40, -70, -100, -80]
    signal += [-45, -30, -35, -55, -75, -60, -30, -15, -5]
    signal += [10, 50, 100, 127, 110, 80, 60, 70, 95, 105, 85, 50, 25, 8]
    code = steps.encode_tespar(torch.tensor(signal).float()[:, None])[..., 0]
    assert code.flatten().tolist() == [4, 114, 1, 18, -128, 3, 14, 127, 2] + [0] * 6


@pytest.mark.parametrize(("seed", "stride", "order_count"), [(0, 1, 2), (1, 3, 2), (2, 2, 4)])
def test_exported_features_match_reference(torch, seed, stride, order_count):
    from eyepoint.models.onnx_model import OnnxModel
    from eyepoint.papers.zep import steps
    from eyepoint.training.export.onnx_export import export_onnx

    class FeatureExtractor(torch.nn.Module):
        def forward(self, images):
            return {
                "features": steps.compute_zep_features(images[:, 0].float(), stride, order_count)
            }

    image = np.random.default_rng(seed).integers(0, 256, (77, 80), np.uint8)
    model = OnnxModel(export_onnx(FeatureExtractor(), 77, 80).onnx, ["features"])
    actual = model(image[None, None])["features"][0]
    assert actual.shape == (6 // stride + 1, 9 // stride + 1, 30 * order_count)
    matches = []
    for row, column in np.ndindex(actual.shape[:2]):
        window = image[row * stride :, column * stride :][:71, :71]
        expected = compute_reference_feature(window, order_count)
        matches.append(np.allclose(actual[row, column], expected, atol=5e-3))
    # Where neighboring samples are equal, rounding decides which is the local maximum.
    assert np.mean(matches) > 0.9


def test_eye_is_center_of_largest_region():
    scores = np.zeros((9, 9), np.float32)
    scores[0, 0] = 1.0
    scores[4:7, 5:7] = 0.7
    scores[1:4, :3] = 0.55  # The largest region, but under 60% of the maximum.
    assert compute_centroid(find_largest_region(scores, 0.5), 3) == complex(3 * 5.5, 3 * 5)
    assert compute_centroid(find_largest_region(scores, 0.8), 3) == 0
