"""Exports a PyTorch module as the ONNX graph and manifest fields that inference loads."""

import logging
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx.utils
import torch
from onnxscript import opset18
from torch import nn

from eyepoint.imaging.geometry import PatchSpec
from eyepoint.training.networks.layers import PACKED_OUTPUT

INPUT_NAME = "grey"
"""The input of every stored graph. Its spelling is part of the model store format."""


class ExportedGraph(NamedTuple):
    onnx: bytes
    outputs: list[str]
    precision: str = "float32"


@dataclass
class TrainedModel:
    """An exported graph, with the metadata that inference needs to run it."""

    graph: ExportedGraph
    patch_spec: PatchSpec
    stride: int = 1
    """Input pixels between adjacent cells of an output map."""
    offset: complex | None = None
    """The patch center, in eye distances from the midpoint of the eyes. None centers on an eye."""
    thresholds: dict[str, float] = field(default_factory=dict)
    columns: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The start and stop index of each named output within the packed output."""

    @property
    def onnx(self) -> bytes:
        return self.graph.onnx

    def build_manifest_fields(self) -> dict[str, Any]:
        """Return the `ModelEntry` fields that describe the graph's input and outputs."""
        outputs = [name for name in self.graph.outputs if name != PACKED_OUTPUT]
        return {
            "outputs": outputs,
            "columns": {name: bounds for name, bounds in self.columns.items() if name in outputs},
            "precision": self.graph.precision,
            "window": self.patch_spec._asdict() | {"stride": self.stride},
            "offset": None if self.offset is None else (self.offset.real, self.offset.imag),
            "thresholds": self.thresholds,
        }


def export_onnx(
    module: nn.Module, height: int, width: int, *, dynamic_size: bool = False
) -> ExportedGraph:
    """Export `module` in float32. The keys of the dict that it returns name the graph's outputs.

    The graph takes uint8 (n, 1, height, width) for any n. With `dynamic_size`, it takes float32
    (1, 1, h, w) for any h and w instead.
    """
    dynamic = torch.export.Dim.DYNAMIC
    if dynamic_size:
        example_input = torch.zeros(1, 1, height, width, dtype=torch.float32)
        dynamic_axes = {2: dynamic, 3: dynamic}
    else:
        # The exporter would treat a batch size of 1 as a constant.
        example_input = torch.zeros(2, 1, height, width, dtype=torch.uint8)
        dynamic_axes = {0: dynamic}
    output_names = list(module.eval()(example_input))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.to(memory_format=torch.contiguous_format),
            (example_input,),
            input_names=[INPUT_NAME],
            output_names=output_names,
            dynamic_shapes=(dynamic_axes,),
            custom_translation_table={
                torch.ops.aten.pixel_unshuffle.default: _translate_pixel_unshuffle
            },
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    if PACKED_OUTPUT in output_names:
        # ONNX Runtime would compute the other outputs although inference never fetches them.
        model = onnx.utils.Extractor(model).extract_model([INPUT_NAME], [PACKED_OUTPUT])
    _strip_metadata(model.graph)
    return ExportedGraph(bytes(model.SerializeToString()), output_names)


def _strip_metadata(graph: onnx.GraphProto) -> None:
    """Remove the exporter's stack traces, which contain paths of the training machine."""
    values = (*graph.input, *graph.output, *graph.value_info)
    for message in (graph, *graph.node, *values, *graph.initializer):
        message.ClearField("metadata_props")


def _translate_pixel_unshuffle(image: Any, block_size: int) -> Any:
    """Emit `pixel_unshuffle` of a (1, 1, h, w) image as reshapes and transposes.

    ONNX Runtime runs these several times faster than the default translation. In a target shape,
    0 copies the input's dimension. Below, b is `block_size`.
    """
    op: Any = opset18  # Its type annotations reject the lists that it accepts.
    bands = op.Reshape(image, [-1, block_size, 1, 0])  # (h / b, b, 1, w)
    block_rows = op.Reshape(bands, [0, 0, -1, block_size])  # (h / b, b, w / b, b)
    blocks = op.Transpose(block_rows, perm=[0, 2, 1, 3])  # (h / b, w / b, b, b)
    channels_last = op.Unsqueeze(op.Reshape(blocks, [0, 0, block_size * block_size]), [0])
    return op.Transpose(channels_last, perm=[0, 3, 1, 2])  # (1, b * b, h / b, w / b)
