"""Trains a convolutional network from scratch, or fine-tunes it from the bundled weights.

Fine-tuning keeps a frozen copy of the bundled network as a teacher. A distillation loss holds the
outputs near the teacher's, so that a small dataset does not erase what the network has learned.
"""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from eyepoint.training.augmentation.labels import LabelTensors
from eyepoint.training.export.onnx_import import load_onnx_weights
from eyepoint.training.loop import LossFunction, RunConfig, Sampler, SampleTask, train_model
from eyepoint.training.networks.layers import Network, TensorDict, split_outputs, to_xy

FINE_TUNE_LR_FRACTION = 0.02
"""The fine-tuning learning rate, relative to that for training from scratch."""
_LABELED_DISTILLATION_WEIGHT = 0.5
_UNLABELED_DISTILLATION_WEIGHT = 2.0
_DISTILLATION_SMOOTH_L1_BETA = 0.1


class OutputScale(NamedTuple):
    """Converts an output from training units to inference units: `gain` * value + `shift`."""

    gain: float
    shift: float | complex = 0
    """Complex for an (x, y) output."""


class ForwardResult(NamedTuple):
    outputs: TensorDict
    """The outputs to compare with the labels, in training units."""
    distillation_loss: Tensor | float
    """The term to add to the supervised loss. It is 0 when training from scratch."""


class Trainer:
    def __init__(
        self,
        network: Network,
        output_scales: Mapping[str, OutputScale],
        unlabeled_outputs: set[str],
        bundled_onnx: bytes | None,
        input_keys: Sequence[str] = ("image",),
    ) -> None:
        """Load `bundled_onnx` into `network` for fine-tuning, unless it is None.

        `unlabeled_outputs` are the outputs that the labels do not supervise. `input_keys` are the
        batch entries that are passed to the network.
        """
        self._network = network
        self._output_scales = output_scales
        self._unlabeled_outputs = unlabeled_outputs
        self._input_keys = input_keys
        self._teacher: Network | None = None
        if bundled_onnx:
            load_onnx_weights(network, bundled_onnx)
            self._rescale_head(to_inference_units=False)
            self._teacher = copy.deepcopy(network).requires_grad_(False)

    def forward(self, batch: TensorDict, input_key: str = "image") -> ForwardResult:
        """Run the network on `batch[input_key]`. Call this from the loss function of `fit`.

        When fine-tuning, unlabeled outputs are replaced by the teacher's, so that they receive
        gradients only from the distillation loss.
        """
        outputs: TensorDict = self._network(batch[input_key])
        if self._teacher is None:
            return ForwardResult(outputs, distillation_loss=0)
        teacher_outputs = {
            name: batch[_format_teacher_key(name, input_key)] for name in self._network.output_sizes
        }
        distillation_loss = sum(
            nn.functional.smooth_l1_loss(outputs[name], target, beta=_DISTILLATION_SMOOTH_L1_BETA)
            * self._get_distillation_weight(name)
            for name, target in teacher_outputs.items()
        )
        frozen_outputs = {name: teacher_outputs[name] for name in self._unlabeled_outputs}
        return ForwardResult(outputs | frozen_outputs, distillation_loss)

    def fit(
        self,
        sampler: Sampler,
        compute_loss: LossFunction,
        run: RunConfig,
        device: torch.device,
        *,
        learning_rate: float,
        weight_decay: float,
    ) -> None:
        """Train the network, then convert its outputs to inference units.

        `learning_rate` and `weight_decay` are the values for training from scratch. Fine-tuning
        uses a fraction of the learning rate, no weight decay, and AdamW for all parameters.
        """
        muon_weights = self._network.get_conv_weights()
        if self._teacher is not None:
            # The teacher has no batch norms. Training mode only selects the student's precision.
            self._teacher.train().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            sampler = _add_teacher_outputs(sampler, self._teacher, self._input_keys)
            learning_rate *= FINE_TUNE_LR_FRACTION
            weight_decay = 0
            muon_weights = []
        train_model(
            self._network,
            sampler,
            compute_loss,
            run,
            device,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            muon_weights=muon_weights,
        )
        self._rescale_head(to_inference_units=True)

    def get_export_module(self) -> nn.Module:
        """Return the network to export. From scratch, unlabeled outputs are noise and omitted."""
        if self._teacher is not None:
            return self._network
        return _OutputFilter(self._network, self._unlabeled_outputs)

    def _get_distillation_weight(self, output_name: str) -> float:
        if output_name in self._unlabeled_outputs:
            return _UNLABELED_DISTILLATION_WEIGHT
        return _LABELED_DISTILLATION_WEIGHT

    def _rescale_head(self, *, to_inference_units: bool) -> None:
        """Fold each `OutputScale`, or its inverse, into the head's weights and biases."""
        head = self._network.head
        assert head.bias is not None
        weights = split_outputs(head.weight.data, self._network.output_sizes, axis=0)
        biases = split_outputs(head.bias.data, self._network.output_sizes, axis=0)
        for name, (gain, shift) in self._output_scales.items():
            offset = torch.tensor(to_xy(shift) if isinstance(shift, complex) else shift)
            if not to_inference_units:
                offset = -offset / gain
                gain = 1 / gain
            weights[name].mul_(gain)
            biases[name].mul_(gain).add_(offset)


def find_unlabeled_outputs(**labels_by_output: Tensor) -> set[str]:
    """Return the names of the outputs whose labels are all NaN."""
    return {name for name, labels in labels_by_output.items() if labels.isnan().all()}


def select_frozen_outputs(labels: LabelTensors) -> set[str]:
    """Return the outputs that fine-tuning treats as unlabeled although they have targets.

    The network soon memorizes a small dataset, which would make `log_error` overconfident on other
    faces. Without sunglasses labels the only occluders are synthetic, and those cannot improve
    outputs that were trained on real ones.
    """
    if labels.sunglasses.isnan().all():
        return {"log_error", "covered", "sunglasses"}
    return {"log_error"}


def _add_teacher_outputs(sampler: Sampler, teacher: Network, input_keys: Sequence[str]) -> Sampler:
    """Extend each batch with the teacher's outputs. It is frozen, so it can run in the task."""

    def run_task(generate_samples: SampleTask) -> TensorDict:
        samples = generate_samples()
        for input_key in input_keys:
            outputs: TensorDict = teacher(samples[input_key])
            for name in teacher.output_sizes:
                samples[_format_teacher_key(name, input_key)] = outputs[name]
        return samples

    def create_task(sample_count: int, progress: float) -> SampleTask:
        return partial(run_task, sampler(sample_count, progress))

    return create_task


def _format_teacher_key(output_name: str, input_key: str) -> str:
    return f"teacher/{input_key}/{output_name}"


class _OutputFilter(nn.Module):
    def __init__(self, network: nn.Module, omitted_outputs: set[str]) -> None:
        super().__init__()
        self.network = network
        self.omitted_outputs = omitted_outputs

    def forward(self, inputs: Tensor) -> TensorDict:
        outputs: TensorDict = self.network(inputs)
        return {name: outputs[name] for name in outputs if name not in self.omitted_outputs}
