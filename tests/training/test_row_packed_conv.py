"""The row-packed form in which `ipd` exports its convolution."""

import numpy as np
import pytest

from eyepoint.models.onnx_model import OnnxModel

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("height", [12, 13, 15])
def test_packed_conv_equals_original_and_unpacks_its_weights(torch, height):
    from eyepoint.training.export.onnx_export import export_onnx
    from eyepoint.training.export.onnx_import import read_layer_weights
    from eyepoint.training.export.row_packed_conv import RowPackedConv

    class ExportWrapper(RowPackedConv):
        def forward(self, images):
            return {"maps": super().forward(images.float())}

    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(1, 3, 5).requires_grad_(False)
    images = np.random.default_rng(0).integers(0, 256, (3, 1, height, 9), np.uint8)
    onnx_bytes = export_onnx(ExportWrapper(convolution), height, 9).onnx
    expected = convolution(torch.from_numpy(images).float()).numpy()
    assert OnnxModel(onnx_bytes, ["maps"])(images)["maps"] == pytest.approx(expected, abs=1e-3)
    (packed_weights,) = read_layer_weights(onnx_bytes)
    weight, bias = RowPackedConv.unpack_weights(packed_weights)
    assert torch.equal(weight, convolution.weight)
    assert torch.equal(bias, convolution.bias)
