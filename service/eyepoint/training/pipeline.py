"""`eyepoint train`: from directories of labeled faces to a model store."""

import copy
import re
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from eyepoint.datasets.dataset import Dataset
from eyepoint.datasets.discovery import read_dataset, split_records
from eyepoint.datasets.labels import ImageRecord
from eyepoint.detection.detector import FaceDetector
from eyepoint.detection.proposal_network import ProposalNetwork
from eyepoint.detection.refinement_network import RefinementNetwork
from eyepoint.errors import DatasetError, ModelStoreError
from eyepoint.localization import LOCALIZERS_BY_METHOD
from eyepoint.models.manifest import MANIFEST_FILE_NAME
from eyepoint.models.store import ModelStore, get_bundled_store_path
from eyepoint.training import checks, ipd, threshold_search, zep
from eyepoint.training.augmentation.sampler import DeviceDataset
from eyepoint.training.calibration import calibrate_localizer
from eyepoint.training.config import DETECTOR_MODELS, TrainingConfig
from eyepoint.training.export.onnx_export import TrainedModel
from eyepoint.training.hard_negative_mining import mine_hard_negatives
from eyepoint.training.loop import RunConfig, select_device
from eyepoint.training.networks import cnn, proposal_network, refinement_network
from eyepoint.training.validation import HeldOutSet, ValidationScore

# With fewer calibration faces, a fine-tuned model keeps the bundled thresholds and confidence.
_MIN_FACES_TO_RECALIBRATE = 500


class ModelComparison(NamedTuple):
    """The held-out scores of a trained model and of the model that it would replace."""

    model_name: str
    """A localizer's name, or "finder" for the detector's models together."""
    face_count: int
    before: ValidationScore | None
    """None if the store had no model of that name."""
    after: ValidationScore

    @property
    def is_regression(self) -> bool:
        return self.before is not None and self.after.is_worse_than(self.before)


class _Splits(NamedTuple):
    train: Dataset
    validation: Dataset
    calibration: Dataset


class TrainingPipeline:
    """The constructor validates the inputs, `run` trains in memory, and `write` saves the store."""

    def __init__(self, config: TrainingConfig, output_directory: Path) -> None:
        checks.check_writable(output_directory)
        if config.checkpoint_directory:
            checks.check_writable(config.checkpoint_directory)
        self._config = config
        self._output_directory = output_directory
        self._bundled_store = ModelStore.read(get_bundled_store_path())
        self._initial_store = self._bundled_store
        if (output_directory / MANIFEST_FILE_NAME).exists():
            self._initial_store = ModelStore.read(output_directory)
        self._store = copy.deepcopy(self._initial_store)
        self._trained_names = [config.get_store_name(name) for name in config.model_names]
        self._splits = _load_splits(config)
        faces = [
            (image.record.path, face)
            for dataset in self._splits
            for image in dataset.images
            for face in image.faces
        ]
        checks.check_labels(faces, FaceDetector.load(self._bundled_store))

    def run(self) -> list[ModelComparison]:
        """Train, calibrate and score the requested models."""
        # With one thread, a seed gives the same weights on any number of cores.
        torch.set_num_threads(1)
        for model_name in self._config.model_names:
            self._train_model(model_name)
        self._calibrate_store(self._store)
        return self._compare_models()

    def write(self) -> None:
        """Save the trained models, merging them with any that a concurrent run has saved."""
        with ModelStore.open_for_update(
            self._output_directory, default=self._store
        ) as target_store:
            if target_store is self._store:  # The directory had no store.
                return
            self._check_write_conflict(target_store)
            is_unchanged = target_store.manifest.version == self._initial_store.manifest.version
            # Calibration may have updated the entries of models that were not trained.
            for name in self._store.weights if is_unchanged else self._trained_names:
                target_store.manifest.models[name] = self._store.get_entry(name)
                target_store.weights[name] = self._store.weights[name]
            if not is_unchanged:
                self._calibrate_store(target_store)

    @cached_property
    def _device_dataset(self) -> DeviceDataset:
        """The training split as tensors, built lazily because `ipd` and `zep` do not use it."""
        return DeviceDataset(self._splits.train, select_device())

    def _train_model(self, model_name: str) -> None:
        """Train one model and put it in the in-memory store, where later models can use it."""
        config = self._config
        run = self._create_run(model_name)
        model = self._run_trainer(model_name, run)
        is_fine_tuned = config.is_fine_tuned(model_name)
        bundled_entry = self._bundled_store.get_entry(model_name) if is_fine_tuned else None
        fields = config.build_provenance(model_name, run.step_count, bundled_entry)
        fields |= model.build_manifest_fields()
        if bundled_entry:
            fields |= bundled_entry.model_dump(include={"thresholds", "confidence"})
        self._store.put_model(config.get_store_name(model_name), model.onnx, **fields)

    def _create_run(self, model_name: str) -> RunConfig:
        config = self._config
        face_count = len(self._splits.train.faces)
        run = RunConfig(
            config.get_step_count(model_name, face_count),
            config.seed,
            batch_size=config.get_batch_size(model_name),
            batch_repeats=config.get_batch_repeats(model_name),
        )
        if config.checkpoint_directory:
            config.checkpoint_directory.mkdir(parents=True, exist_ok=True)
            # The file name holds the settings, so a run with other settings does not resume it.
            stem = f"{model_name}-{run.step_count}x{run.batch_size}-{run.seed}-{face_count}"
            if config.is_fine_tuned(model_name):
                stem += "-tuned"
            run.checkpoint_path = config.checkpoint_directory / f"{stem}.pt"
        return run

    def _run_trainer(self, model_name: str, run: RunConfig) -> TrainedModel:
        config = self._config
        dataset = self._splits.train
        bundled_onnx = None
        if config.is_fine_tuned(model_name):
            bundled_onnx = self._bundled_store.weights[model_name]
        match model_name:
            case "proposals" | "turned":
                network_config = proposal_network.NETWORK_CONFIGS[model_name]
                return proposal_network.train(
                    network_config, self._device_dataset, run, bundled_onnx
                )
            case "verifier":
                negatives = mine_hard_negatives(
                    dataset, ProposalNetwork(self._store), run.python_rng
                )
                return refinement_network.train(self._device_dataset, run, negatives, bundled_onnx)
            case "net":
                return cnn.train(self._device_dataset, run, bundled_onnx)
            case "zep":
                return zep.train(
                    dataset, run, RefinementNetwork(self._store), config.moment_orders, bundled_onnx
                )
            case _:
                return ipd.train(
                    dataset, run, RefinementNetwork(self._store), config.landmark, bundled_onnx
                )

    def _calibrate_store(self, store: ModelStore) -> None:
        """Fit the thresholds and confidence weights that depend on the trained models."""
        config = self._config
        dataset = self._splits.calibration
        has_enough_faces = len(dataset.faces) >= _MIN_FACES_TO_RECALIBRATE
        stale_names = {
            config.get_store_name(name)
            for name in config.model_names
            if has_enough_faces or not config.is_fine_tuned(name)
        }
        if stale_names & DETECTOR_MODELS:
            entry = store.get_entry("verifier")
            entry.thresholds |= threshold_search.search_thresholds(store, dataset, config.seed)
            entry.confidence = threshold_search.fit_face_confidence(store, dataset, config.seed)
            # A localizer's confidence features include outputs of the detector.
            stale_names |= set(LOCALIZERS_BY_METHOD)
        for name in store.manifest.models:
            if name in stale_names - DETECTOR_MODELS:
                calibrate_localizer(store, name, dataset, self._splits.validation, config.seed)

    def _compare_models(self) -> list[ModelComparison]:
        held_out = HeldOutSet(self._splits.validation.images + self._splits.calibration.images)
        # The detector's models are scored once, together, under the localizer name None.
        localizer_names = dict.fromkeys(
            None if name in DETECTOR_MODELS else name for name in self._trained_names
        )
        comparisons = []
        for name in localizer_names:
            has_baseline = name is None or name in self._initial_store.weights
            before = held_out.score_model(self._initial_store, name) if has_baseline else None
            after = held_out.score_model(self._store, name)
            comparisons.append(
                ModelComparison(name or "finder", len(held_out.faces), before, after)
            )
        return comparisons

    def _check_write_conflict(self, target_store: ModelStore) -> None:
        """If a concurrent run replaced a model that this run trained, save elsewhere and raise."""
        for name in self._trained_names:
            expected = (None, self._initial_store.weights.get(name), self._store.weights[name])
            if target_store.weights.get(name) not in expected:
                directory = self._output_directory.resolve()
                fallback = directory.with_name(f"{directory.name}-{self._store.manifest.version}")
                self._store.write(fallback)
                raise ModelStoreError(
                    f"A concurrent run wrote the model {name} to {self._output_directory}, "
                    f"so this run's store was written to {fallback}."
                )


def _load_splits(config: TrainingConfig) -> _Splits:
    records = [
        record for directory in config.dataset_directories for record in read_dataset(directory)
    ]
    if config.landmark:
        records = _filter_by_landmark(records, config.landmark)
    records_by_split = split_records(records)
    if not all(any(record.faces for record in split) for split in records_by_split.values()):
        raise DatasetError(
            "The data has too few labeled faces for training, validation and calibration splits. "
            "It is split by the person column, or by image where that is empty, so at least three "
            "people or images are required."
        )
    return _Splits(
        train=Dataset(records_by_split["train"]),
        validation=Dataset(records_by_split["validation"]),
        calibration=Dataset(records_by_split["calibration"]),
    )


def _filter_by_landmark(records: list[ImageRecord], landmark: str) -> list[ImageRecord]:
    """Remove the faces that lack `landmark`, in place, and return the records that retain one."""
    for record in records:
        record.faces = [face for face in record.faces if face.get_point(landmark) is not None]
    records = [record for record in records if record.faces]
    # The landmark's name becomes part of a file name in the store.
    if not records or not re.fullmatch(r"\w+", landmark, re.ASCII):
        raise DatasetError(f"No row has values in the columns {landmark}_x and {landmark}_y.")
    return records
