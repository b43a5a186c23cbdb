"""One model, loaded into ONNX Runtime."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from eyepoint.errors import ModelStoreError
from eyepoint.imaging.geometry import PatchSpec
from eyepoint.models.manifest import ModelEntry
from eyepoint.models.output_layout import OutputLayout, OutputRow
from eyepoint.models.store import ModelStore
from eyepoint.runtime.cancellation import raise_if_cancelled

_INPUT_NAME = "grey"  # Released models spell it this way.
_LOG_SEVERITY_FATAL = 4


class OnnxModel:
    """An inference session. A call releases the GIL, and any number of threads may call at once.

    Every method takes `images` of shape (batch, 1, height, width).
    """

    def __init__(
        self,
        onnx: bytes,
        outputs: Sequence[str],
        columns: Mapping[str, tuple[int, int]] | None = None,
    ) -> None:
        """Load the serialized model `onnx`, whose outputs have the names in `outputs`.

        If the model's last tensor concatenates all outputs along axis 1, `columns` gives the
        (start, stop) of each. Otherwise each output is a tensor of its own.
        """
        options = onnxruntime.SessionOptions()
        # The models are too small to gain from threads, so only the callers run in parallel.
        options.intra_op_num_threads = 1
        options.inter_op_num_threads = 1
        options.log_severity_level = _LOG_SEVERITY_FATAL
        self._session = onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])
        self._output_names = list(outputs)
        if columns:
            self._slices = {name: slice(*columns[name]) for name in outputs}
            self._tensor_names = [self._session.get_outputs()[-1].name]
        else:
            self._slices = {}
            self._tensor_names = self._output_names

    @classmethod
    def load(cls, store: ModelStore, name: str) -> Self:
        entry = store.get_entry(name)
        try:
            return cls(store.weights[name], entry.outputs, entry.columns)
        except Exception as error:  # ONNX Runtime's exceptions share no other base class.
            path = store.directory / entry.file
            raise ModelStoreError(f"{path} cannot be loaded: {error}") from error

    @cached_property
    def output_layout(self) -> OutputLayout:
        """The position of each output on axis 1 of the results of `run_packed` and `run_rows`."""
        if self._slices:
            return OutputLayout({name: columns.start for name, columns in self._slices.items()})
        widths = {output.name: output.shape[1] for output in self._session.get_outputs()}
        starts = accumulate((widths[name] for name in self._output_names), initial=0)
        return OutputLayout(dict(zip(self._output_names, starts, strict=False)))

    def __call__(self, images: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
        """Return the outputs by name. The first axis of each is the batch."""
        tensors = self._run_session(images)
        if self._slices:
            return {name: tensors[0][:, columns] for name, columns in self._slices.items()}
        return dict(zip(self._output_names, tensors, strict=True))

    def run_packed(self, images: NDArray[Any]) -> NDArray[np.float32]:
        """Return the outputs concatenated along axis 1."""
        tensors = self._run_session(images)
        return tensors[0] if len(tensors) == 1 else np.concatenate(tensors, axis=1)

    def run_rows(self, images: NDArray[Any]) -> list[OutputRow]:
        """Return one list of floats for each image. The outputs must have shape (batch, values)."""
        rows: list[OutputRow] = self.run_packed(images).tolist()
        return rows

    def _run_session(self, images: NDArray[Any]) -> list[NDArray[np.float32]]:
        raise_if_cancelled()
        inputs = {_INPUT_NAME: images}
        tensors: list[NDArray[np.float32]] = self._session.run(self._tensor_names, inputs)
        return tensors


def get_patch_spec(entry: ModelEntry) -> PatchSpec:
    """Return the size and scale of the model's input patch."""
    return PatchSpec(entry.window.width, entry.window.height, entry.window.eye_distance)
