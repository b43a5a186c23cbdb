"""Export to int8."""

import numpy as np
import pytest

from eyepoint.imaging.geometry import PatchSpec
from eyepoint.models.onnx_model import OnnxModel
from tests.support import open_test_image

pytestmark = pytest.mark.slow


def test_int8_graph_matches_float_network_with_7_bit_weights(torch):
    import onnx

    from eyepoint.training.export import quantization
    from eyepoint.training.networks.layers import ConvSpec, PatchNetwork

    torch.manual_seed(0)
    gray = torch.tensor(np.asarray(open_test_image().convert("L")))
    patches = gray.unfold(0, 32, 16).unfold(1, 32, 16).reshape(-1, 1, 32, 32)
    calibration_patches, test_patches = patches[::2], patches[1::2]
    conv_specs = [
        ConvSpec(16, stride=2, kernel_size=5),
        ConvSpec(16, stride=2),
        ConvSpec(32, stride=2),
    ]
    network = PatchNetwork(PatchSpec(32, 32, 16), conv_specs, {"scalar": 1, "point": 2})
    for _ in range(30):  # Accumulates batch norm statistics, so that folding them has an effect.
        network(patches[::4])
    expected = network.eval()(test_patches)["point"].detach().numpy()

    exported = quantization.export_int8(network, calibration_patches)
    int8_model = OnnxModel(exported.onnx, ["scalar", "point"], network.get_output_columns())
    actual = int8_model(test_patches.numpy())["point"]
    assert 0 < np.median(abs(actual - expected)) < 0.03 * expected.std()
    initializers = onnx.load_from_string(exported.onnx).graph.initializer
    arrays = map(onnx.numpy_helper.to_array, initializers)
    weights = [array for array in arrays if array.dtype == np.int8 and array.ndim > 1]
    assert [abs(weight).max() for weight in weights] == [64] * 3
