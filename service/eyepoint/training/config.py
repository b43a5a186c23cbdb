"""The options of `eyepoint train`, their defaults for each model, and their manifest record."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eyepoint.models.manifest import LANDMARK_PREFIX, ModelEntry
from eyepoint.training import DEFAULT_BATCH_SIZE

FROM_SCRATCH_STEPS = {
    "proposals": 90_000,
    "turned": 48_000,
    "verifier": 53_000,
    "net": 65_000,
    "ipd": 40_000,
    "zep": 30_000,
}
"""Default `--steps`, in training order. For `ipd` and `zep` it is the number of faces sampled."""
FINE_TUNE_LR_MULTIPLIERS = {"net": 2}
"""These models fine-tune equally well with the learning rate multiplied, and the step count
divided, by this factor."""

_PROPOSAL_MODELS = ("proposals", "turned")
DETECTOR_MODELS = {*_PROPOSAL_MODELS, "verifier"}
_CONVOLUTIONAL_MODELS = {*DETECTOR_MODELS, "net"}

# Every output cell of a crop is a training example, so larger batches are unnecessary.
_MAX_PROPOSAL_BATCH_SIZE = 256
# Augmenting a batch takes longer than a proposal network's training step, so batches are reused.
_PROPOSAL_BATCH_REPEATS = 4
_FINE_TUNE_STEPS_PER_FACE = 8
_MIN_FINE_TUNE_STEPS = 1500
_MAX_FINE_TUNE_STEPS = 10_000


@dataclass(kw_only=True)
class TrainingConfig:
    """The command's options. A `model_name` below is a key of `FROM_SCRATCH_STEPS`."""

    model: str
    """A key of `FROM_SCRATCH_STEPS`, or "all"."""
    dataset_directories: Sequence[Path]
    terms: str
    """The terms of use to record in the manifest."""
    from_scratch: bool = False
    step_count: int | None = None
    seed: int = 0
    landmark: str | None = None
    """For `ipd`: the labeled point to localize instead of the pupils."""
    moment_orders: int | None = None
    """For `zep`: the number of moment orders in its features."""
    batch_size: int = DEFAULT_BATCH_SIZE
    checkpoint_directory: Path | None = None

    @property
    def model_names(self) -> list[str]:
        return list(FROM_SCRATCH_STEPS) if self.model == "all" else [self.model]

    def get_store_name(self, model_name: str) -> str:
        """Return the name of the trained model's manifest entry."""
        return LANDMARK_PREFIX + self.landmark if self.landmark else model_name

    def is_fine_tuned(self, model_name: str) -> bool:
        """Return True if training starts from the bundled weights.

        No bundled model has an extra landmark or other moment orders, so those start from scratch.
        """
        return not (
            self.from_scratch or self.landmark or (model_name == "zep" and self.moment_orders)
        )

    def get_step_count(self, model_name: str, face_count: int) -> int:
        if self.step_count:
            return self.step_count
        if not self.is_fine_tuned(model_name):
            return FROM_SCRATCH_STEPS[model_name]
        step_count = _FINE_TUNE_STEPS_PER_FACE * face_count
        step_count = min(max(step_count, _MIN_FINE_TUNE_STEPS), _MAX_FINE_TUNE_STEPS)
        return round(step_count / FINE_TUNE_LR_MULTIPLIERS.get(model_name, 1))

    def get_batch_size(self, model_name: str) -> int:
        if model_name in _PROPOSAL_MODELS:
            return min(self.batch_size, _MAX_PROPOSAL_BATCH_SIZE)
        return self.batch_size

    def get_batch_repeats(self, model_name: str) -> int:
        if model_name in _PROPOSAL_MODELS and not self.is_fine_tuned(model_name):
            return _PROPOSAL_BATCH_REPEATS
        return 1

    def build_provenance(
        self, model_name: str, step_count: int, bundled_entry: ModelEntry | None
    ) -> dict[str, Any]:
        """Return the `ModelEntry` fields `data`, `command` and `terms`.

        `bundled_entry` is the model that was fine-tuned, or None for training from scratch.
        """
        dataset_names = [directory.resolve().name for directory in self.dataset_directories]
        command = self._format_command(model_name, dataset_names, step_count)
        terms = self.terms
        if bundled_entry:
            dataset_names = list(dict.fromkeys(bundled_entry.data + dataset_names))
            terms += f" Fine-tuned from the bundled model: {bundled_entry.terms}"
        return {"data": dataset_names, "command": command, "terms": terms}

    def _format_command(self, model_name: str, dataset_names: list[str], step_count: int) -> str:
        """Return a command line that reproduces the model, without this machine's paths."""
        arguments = ["eyepoint train", model_name, *dataset_names]
        arguments.append(f"--steps {step_count} --seed {self.seed}")
        if model_name in _CONVOLUTIONAL_MODELS:
            arguments.append(f"--batch {self.get_batch_size(model_name)}")
        if self.landmark:
            arguments.append(f"--landmark {self.landmark}")
        if model_name == "zep" and self.moment_orders:
            arguments.append(f"--moments {self.moment_orders}")
        if self.from_scratch:
            arguments.append("--from-scratch")
        return " ".join([*arguments, "--out STORE"])
