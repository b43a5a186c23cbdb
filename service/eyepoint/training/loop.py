"""The training loop of all models: learning rate schedule, batch prefetching and checkpoints."""

import math
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from random import Random

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from eyepoint.training import DEFAULT_BATCH_SIZE
from eyepoint.training.networks.layers import TensorDict
from eyepoint.training.optimizer import MuonAdamW

_WARMUP_FRACTION = 0.02
_FINAL_LEARNING_RATE_FRACTION = 0.003
# Augmenting a small batch is dominated by overhead, so several batches are generated together.
_BATCHES_PER_TASK = 8
_LOG_INTERVAL_STEPS = 50  # Reading the loss synchronizes with the GPU.
_SEED_STRIDE = 1_000_003  # Exceeds any step count, so (seed, step) pairs get distinct seeds.

type SampleTask = Callable[[], TensorDict]
"""Generates samples on a background thread. It must read nothing that training steps modify."""
type Sampler = Callable[[int, float], SampleTask]
"""Takes a sample count and the training progress from 0 to 1. It runs on the training thread, so
it can copy any mutable state that its task needs."""
type LossFunction = Callable[[TensorDict], Tensor]


def select_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class RunConfig:
    """One training run's length and random state. Creating it seeds PyTorch's global generator."""

    step_count: int
    seed: int
    checkpoint_path: Path | None = None
    """The file to resume from, if it exists, and to save to."""
    checkpoint_interval_steps: int = 1000
    batch_size: int = DEFAULT_BATCH_SIZE
    batch_repeats: int = 1
    """The number of steps that use each batch. Repeats save time if augmentation is the
    bottleneck."""

    def __post_init__(self) -> None:
        self.seed_generators(step=0)

    def create_late_stage(self, step_ratio: float) -> RunConfig:
        """Return a run of `step_ratio` times as many steps, with its own seed and checkpoint."""
        path = self.checkpoint_path
        return replace(
            self,
            step_count=math.ceil(self.step_count * step_ratio),
            seed=self.seed + 1,
            checkpoint_path=path.with_stem(f"{path.stem}-late") if path else None,
        )

    def seed_generators(self, step: int) -> None:
        """Derive all random state from `seed` and `step`, so that checkpoints need not store it."""
        step_seed = self.seed * _SEED_STRIDE + step
        self.python_rng = Random(step_seed)
        self.numpy_rng = np.random.default_rng(step_seed)
        torch.manual_seed(step_seed)


def create_index_sampler(dataset_size: int) -> Sampler:
    """Return a sampler for precomputed data. Each batch holds random row numbers as `indices`."""

    def create_task(sample_count: int, progress: float) -> SampleTask:
        return lambda: {"indices": torch.randint(dataset_size, (sample_count,))}

    return create_task


def train_model(
    model: nn.Module,
    sampler: Sampler,
    compute_loss: LossFunction,
    run: RunConfig,
    device: torch.device,
    *,
    learning_rate: float,
    weight_decay: float,
    muon_weights: Sequence[Tensor] = (),
) -> None:
    """Minimize `compute_loss`, and leave `model` on the CPU in evaluation mode.

    `learning_rate` is the peak of the schedule. Muon updates the convolution weights in
    `muon_weights`, and AdamW updates all other parameters.

    A resumed run equals an uninterrupted one on two conditions. Only the sampler's tasks may draw
    random numbers, and any state that passes between steps must be a buffer of `model`.
    """
    model.train().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = MuonAdamW(model, muon_weights, weight_decay)
    start_step = 0
    if run.checkpoint_path and run.checkpoint_path.exists():
        start_step = _load_checkpoint(run.checkpoint_path, model, optimizer, device)
    with (
        closing(_iter_batches(sampler, run, start_step)) as batches,
        tqdm(batches, "training", run.step_count, initial=start_step, mininterval=1) as bar,
    ):
        for step, batch in enumerate(bar, start_step):
            completed_steps = step + 1
            schedule_factor = _compute_schedule_factor(completed_steps / run.step_count)
            loss = compute_loss(batch)
            optimizer.update_parameters(loss, learning_rate * schedule_factor)
            if step % _LOG_INTERVAL_STEPS == 0:
                bar.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)
            if run.checkpoint_path and (
                completed_steps % run.checkpoint_interval_steps == 0
                or completed_steps == run.step_count
            ):
                _save_checkpoint(run.checkpoint_path, model, optimizer, completed_steps)
    model.eval().cpu()
    # Export draws random numbers too, and must not depend on the step at which the run resumed.
    run.seed_generators(run.step_count)


def _compute_schedule_factor(progress: float) -> float:
    """Return the learning rate relative to its peak: linear warmup, then cosine decay."""
    floor = _FINAL_LEARNING_RATE_FRACTION
    cosine_decay = floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2
    return min(progress / _WARMUP_FRACTION, cosine_decay)


def _save_checkpoint(
    path: Path, model: nn.Module, optimizer: MuonAdamW, completed_steps: int
) -> None:
    """Replace `path` atomically, so that an interruption leaves the previous checkpoint."""
    temporary_path = path.with_suffix(".part")
    torch.save((completed_steps, model.state_dict(), optimizer.get_state()), temporary_path)
    temporary_path.replace(path)


def _load_checkpoint(
    path: Path, model: nn.Module, optimizer: MuonAdamW, device: torch.device
) -> int:
    """Restore `model` and `optimizer`, and return the number of completed steps."""
    completed_steps, model_state, optimizer_state = torch.load(path, device)
    model.load_state_dict(model_state)
    optimizer.load_state(optimizer_state)
    return int(completed_steps)


def _iter_batches(sampler: Sampler, run: RunConfig, start_step: int) -> Generator[TensorDict]:
    """Yield one batch for each step from `start_step`.

    Every checkpoint interval is seeded, prefetched and repeated independently of the others, so
    a resumed run gets the same batches.
    """
    for interval_start in range(start_step, run.step_count, run.checkpoint_interval_steps):
        run.seed_generators(interval_start)
        step_count = min(run.checkpoint_interval_steps, run.step_count - interval_start)
        batch_count = math.ceil(step_count / run.batch_repeats)
        with closing(_prefetch_batches(sampler, run, interval_start, batch_count)) as batches:
            # `cycle` retains every batch, so it is used only when batches are repeated.
            yield from islice(cycle(batches), step_count) if run.batch_repeats > 1 else batches


def _prefetch_batches(
    sampler: Sampler, run: RunConfig, start_step: int, batch_count: int
) -> Generator[TensorDict]:
    """Yield `batch_count` batches, while a background thread generates the next ones."""
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as executor:

        def submit_task(step: int) -> Future[TensorDict]:
            progress = (step + 1) / run.step_count
            return executor.submit(sampler(run.batch_size * _BATCHES_PER_TASK, progress))

        end_step = start_step + batch_count
        pending = submit_task(start_step)
        for step in range(start_step, end_step, _BATCHES_PER_TASK):
            samples = pending.result()
            if step + _BATCHES_PER_TASK < end_step:
                pending = submit_task(step + _BATCHES_PER_TASK)
            # A task may order its samples by class. Strided slices give each batch the same mix.
            for offset in range(min(_BATCHES_PER_TASK, end_step - step)):
                yield {name: values[offset::_BATCHES_PER_TASK] for name, values in samples.items()}
