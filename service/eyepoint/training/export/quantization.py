"""Exports a network with its `body` quantized to int8, which is 33% to 50% faster."""

import logging
import math
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from onnxruntime import quantization
from torch import Tensor, nn

from eyepoint.training.export import onnx_export
from eyepoint.training.export.onnx_export import INPUT_NAME, ExportedGraph
from eyepoint.training.export.onnx_import import WEIGHTED_OPS
from eyepoint.training.networks.layers import Network, fold_batch_norm

CALIBRATION_SAMPLE_COUNT = 2048
"""Enough samples to estimate the range of each layer's activations."""
_MAX_CALIBRATION_BATCH_SIZE = 128
_ACTIVATION_RANGE_PERCENTILE = 99.999  # Larger activations are clipped.


def export_int8(
    module: nn.Module, calibration_inputs: Tensor, *, dynamic_size: bool = False
) -> ExportedGraph:
    """Quantize and export `module`, which is or contains one `Network`. Its body is replaced.

    `calibration_inputs` are (n, 1, height, width) representative inputs. The graph takes uint8
    batches of that size, or with `dynamic_size` one float32 image of any size.
    """
    inputs = calibration_inputs.cpu() if dynamic_size else calibration_inputs.cpu().byte()
    (network,) = (child for child in module.eval().modules() if isinstance(child, Network))
    network.body = fold_batch_norm(network.body)
    float_layer_count = _count_leading_float_layers(network.body)
    height, width = inputs.shape[2:]
    float_graph = onnx_export.export_onnx(module, height, width, dynamic_size=dynamic_size)
    # The calibrator requires batches of equal size.
    batch_size = 1 if dynamic_size else math.gcd(len(inputs), _MAX_CALIBRATION_BATCH_SIZE)
    int8_onnx = _quantize_graph(float_graph.onnx, inputs.split(batch_size), float_layer_count)
    return ExportedGraph(int8_onnx, float_graph.outputs, precision="int8")


def _count_leading_float_layers(body: nn.Sequential) -> int:
    """Return how many layers at the start of a body without batch norms stay in float32.

    A convolution with one input channel is slower in int8 and loses the most accuracy, so it and
    its ReLU are not quantized.
    """
    return 2 if body[0].in_channels == 1 else 0


def _quantize_graph(float_onnx: bytes, batches: Iterable[Tensor], float_layer_count: int) -> bytes:
    model = onnx.load_from_string(float_onnx)
    nodes = model.graph.node
    first_layer_index, *_, head_index = (
        index for index, node in enumerate(nodes) if node.op_type in WEIGHTED_OPS
    )
    # The head stays in float32, because its outputs differ too much in scale to share one range.
    quantized_nodes = nodes[first_layer_index + float_layer_count : head_index]
    # The quantizer logs a warning that recommends preprocessing, which the exporter has done.
    logging.getLogger().setLevel(logging.ERROR)
    with TemporaryDirectory() as directory, redirect_stdout(None):
        path = Path(directory, "int8.onnx")
        quantization.quantize_static(
            model,
            path,
            _CalibrationReader(batches),
            per_channel=True,
            # Without VNNI, sums over 8-bit weights saturate. With 7 bits, all CPUs agree.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_quantize=[node.name for node in quantized_nodes],
            calibrate_method=quantization.CalibrationMethod.Percentile,
            extra_options={"CalibPercentile": _ACTIVATION_RANGE_PERCENTILE},
        )
        return path.read_bytes()


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, batches: Iterable[Tensor]) -> None:
        self._feeds = ({INPUT_NAME: batch.numpy()} for batch in batches)

    def get_next(self) -> object:
        return next(self._feeds, None)
