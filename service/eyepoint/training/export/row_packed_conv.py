"""A convolution with few large filters, rearranged so that ONNX Runtime runs it faster."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

from eyepoint.training.export.onnx_import import LayerWeights

_PACKED_ROWS = 4


class RowPackedConv(nn.Module):
    """Equivalent to an unpadded convolution of stride 1, with output rows packed into channels.

    ONNX Runtime processes 16 filters at a time however few there are, and is fastest with 32 or
    more. Each filter is therefore copied at `_PACKED_ROWS` vertical offsets, and the copies run
    with that vertical stride.
    """

    def __init__(self, convolution: nn.Module) -> None:
        super().__init__()
        weight, bias = convolution.parameters()
        shifted = [pad(weight, (0, 0, row, _PACKED_ROWS - 1 - row)) for row in range(_PACKED_ROWS)]
        self.weight = torch.stack(shifted, 1).flatten(0, 1)
        self.bias = bias.repeat_interleave(_PACKED_ROWS)
        self.kernel_height = weight.shape[2]

    def forward(self, images: Tensor) -> Tensor:
        output_height = images.shape[2] - self.kernel_height + 1
        padded = pad(images, (0, 0, 0, -output_height % _PACKED_ROWS))
        packed = conv2d(padded, self.weight, self.bias, stride=(_PACKED_ROWS, 1))
        # The axes are (image, filter, row offset, row group, column).
        by_offset: Tensor = packed.unflatten(1, (-1, _PACKED_ROWS))
        return by_offset.transpose(2, 3).flatten(2, 3)[:, :, :output_height]

    @staticmethod
    def unpack_weights(packed: LayerWeights) -> LayerWeights:
        """Recover the original convolution's weights from those of an exported `RowPackedConv`."""
        return LayerWeights(
            packed.weight[::_PACKED_ROWS, :, : 1 - _PACKED_ROWS], packed.bias[::_PACKED_ROWS]
        )
