"""Reads the weights of an exported graph back into PyTorch, as the start of fine-tuning.

Layers are matched by order and not by name. A module must therefore register its layers in the
order in which its forward pass runs them.
"""

from typing import NamedTuple

import onnx
import torch
from torch import Tensor, nn

from eyepoint.training.networks.layers import Network, fold_batch_norm

WEIGHTED_OPS = ("Conv", "Gemm", "MatMul")


class LayerWeights(NamedTuple):
    weight: Tensor
    """Output channels are on the first axis, as in PyTorch."""
    bias: Tensor


@torch.no_grad()
def load_onnx_weights(model: nn.Module, onnx_bytes: bytes) -> None:
    """Copy into `model` the weights of a graph that was exported from the same architecture."""
    if isinstance(model, Network):  # Exported graphs have their batch norms folded.
        model.body = fold_batch_norm(model.eval().body)
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    for layer, (weight, bias) in zip(layers, read_layer_weights(onnx_bytes), strict=True):
        assert layer.bias is not None
        layer.weight.copy_(weight.reshape(layer.weight.shape))
        layer.bias.copy_(bias)


def read_layer_weights(onnx_bytes: bytes) -> list[LayerWeights]:
    """Return each layer that has a constant weight and bias, dequantized and in graph order."""
    graph = onnx.load_from_string(onnx_bytes).graph
    constants = _read_constants(graph)
    addend_names = _find_addends(graph)
    layers = []
    for node in graph.node:
        if node.op_type not in WEIGHTED_OPS or node.input[1] not in constants:
            continue
        weight = constants[node.input[1]]
        if node.op_type != "MatMul":
            layers.append(LayerWeights(weight, constants[node.input[2]]))
        elif (bias_name := addend_names.get(node.output[0])) in constants:
            layers.append(LayerWeights(weight.T, constants[bias_name].flatten()))
    return layers


def _read_constants(graph: onnx.GraphProto) -> dict[str, Tensor]:
    """Return the initializers and their dequantized values, by tensor name."""
    constants = {
        initializer.name: torch.from_numpy(onnx.numpy_helper.to_array(initializer).copy())
        for initializer in graph.initializer
    }
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in constants:
            quantized, scale, zero_point = (constants[name] for name in node.input)
            per_channel_shape = (-1, *[1] * (quantized.ndim - 1))
            centered = quantized.float() - zero_point.view(per_channel_shape)
            constants[node.output[0]] = centered * scale.view(per_channel_shape)
    return constants


def _find_addends(graph: onnx.GraphProto) -> dict[str, str]:
    """Map each tensor name to the tensor that is added to it, possibly after one Transpose.

    MatMul has no bias input, so its bias is the second operand of a later Add.
    """
    transpose_inputs = {
        node.output[0]: node.input[0] for node in graph.node if node.op_type == "Transpose"
    }
    return {
        transpose_inputs.get(node.input[0], node.input[0]): node.input[1]
        for node in graph.node
        if node.op_type == "Add"
    }
