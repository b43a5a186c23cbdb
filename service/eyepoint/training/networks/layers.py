"""Building blocks of the convolutional networks.

ONNX Runtime vectorizes over 16 channels, so multiples of 16 are the most efficient layer widths.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval

from eyepoint.imaging.geometry import PatchSpec

type TensorDict = dict[str, Tensor]
"""A batch or a network's outputs. An output and its target share the name in the manifest."""

PACKED_OUTPUT = "all"
"""The output that concatenates all others. Fetching one array is ten times faster than ten."""
_PATCH_NETWORK_STRIDE = 8
_HIDDEN_FEATURES = 128
_HEAD_INIT_STD = 0.01
# In squared gray levels. It keeps normalization from amplifying the noise of a nearly flat patch.
_NORMALIZATION_EPSILON = 9.0


class ConvSpec(NamedTuple):
    channels: int
    stride: int = 1
    kernel_size: int = 3


def build_conv_stack(*specs: ConvSpec, in_channels: int = 1) -> nn.Sequential:
    """Return a convolution, a batch norm and a ReLU for each spec.

    An odd kernel is padded so that the output size is the input size divided by the stride.
    """
    stack = nn.Sequential()
    for channels, stride, kernel_size in specs:
        padding = (kernel_size - 1) // 2
        stack.append(nn.Conv2d(in_channels, channels, kernel_size, stride, padding, bias=False))
        stack.append(nn.BatchNorm2d(channels))
        stack.append(nn.ReLU(inplace=True))
        in_channels = channels
    return stack


def fold_batch_norm(body: nn.Sequential) -> nn.Sequential:
    """Return an equivalent stack with each batch norm folded into the preceding layer.

    `body` must be in evaluation mode.
    """
    layers: list[nn.Module] = []
    for layer in body:
        if isinstance(layer, nn.BatchNorm2d):
            layer = fuse_conv_bn_eval(layers.pop(), layer)  # type: ignore[type-var]
        elif isinstance(layer, nn.BatchNorm1d):
            layer = fuse_linear_bn_eval(layers.pop(), layer)  # type: ignore[type-var]
        layers.append(layer)
    return nn.Sequential(*layers)


def run_with_autocast(body: nn.Module, inputs: Tensor) -> Tensor:
    """Return `body(inputs)` as float32, computed in bfloat16 if training on hardware that has it.

    That is 1.5 times as fast, with the same accuracy.
    """
    has_bfloat16 = inputs.is_cuda or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=has_bfloat16 and body.training):
        features: Tensor = body(inputs)
    return features.float()


class Network(nn.Module):
    """A feature extractor, `body`, followed by a linear `head` that produces every output."""

    body: nn.Sequential
    head: nn.Linear | nn.Conv2d
    output_sizes: dict[str, int]
    """The number of values in each output, in the order of the head's channels."""

    def get_conv_weights(self) -> list[Tensor]:
        return [layer.weight for layer in self.body if isinstance(layer, nn.Conv2d)]

    def get_output_columns(self) -> dict[str, tuple[int, int]]:
        """Return the start and stop index of each output within the packed output."""
        boundaries = accumulate(self.output_sizes.values(), initial=0)
        return dict(zip(self.output_sizes, pairwise(boundaries), strict=True))


class PatchNetwork(Network):
    """Maps (n, 1, height, width) gray levels from 0 to 255 to named (n, values) outputs."""

    def __init__(
        self, patch_spec: PatchSpec, conv_specs: list[ConvSpec], output_sizes: dict[str, int]
    ) -> None:
        """The strides of `conv_specs` must multiply to 8."""
        super().__init__()
        map_width = patch_spec.width // _PATCH_NETWORK_STRIDE
        map_height = patch_spec.height // _PATCH_NETWORK_STRIDE
        flattened_size = map_width * map_height * conv_specs[-1].channels
        self.body = build_conv_stack(*conv_specs)
        self.body.append(nn.Flatten())
        self.body.append(nn.Linear(flattened_size, _HIDDEN_FEATURES, bias=False))
        self.body.append(nn.BatchNorm1d(_HIDDEN_FEATURES))
        self.body.append(nn.ReLU(inplace=True))
        self.output_sizes = output_sizes
        self.head = nn.Linear(_HIDDEN_FEATURES, sum(output_sizes.values()))
        nn.init.normal_(self.head.weight, std=_HEAD_INIT_STD)
        nn.init.zeros_(self.head.bias)

    def forward(self, patches: Tensor) -> TensorDict:
        packed = self.head(run_with_autocast(self.body, self.preprocess_input(patches)))
        return split_outputs(packed, self.output_sizes) | {PACKED_OUTPUT: packed}

    def preprocess_input(self, patches: Tensor) -> Tensor:
        """Standardize each patch, so that the outputs do not depend on its exposure."""
        return nn.functional.layer_norm(
            patches.float(), patches.shape[2:], eps=_NORMALIZATION_EPSILON
        )


def split_outputs(packed: Tensor, output_sizes: dict[str, int], axis: int = 1) -> TensorDict:
    """Return a view of `packed` for each output name."""
    return dict(zip(output_sizes, packed.split(list(output_sizes.values()), axis), strict=True))


def to_xy(point: complex) -> tuple[float, float]:
    return point.real, point.imag
