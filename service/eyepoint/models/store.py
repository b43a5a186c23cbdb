"""The model store: a directory of ONNX files, and a manifest that describes them."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from eyepoint.errors import ModelStoreError
from eyepoint.models.manifest import FORMAT_VERSION, MANIFEST_FILE_NAME, Manifest, ModelEntry
from eyepoint.models.migrations import migrate_format_1

_FILE_NAME_HEX_DIGITS = 8


def get_bundled_store_path() -> Path:
    """Return the directory of the models that are installed with eyepoint."""
    return Path(str(files("eyepoint.model_store") / MANIFEST_FILE_NAME)).parent


@dataclass
class ModelStore:
    """The manifest and the serialized ONNX models of a store, in memory."""

    directory: Path
    manifest: Manifest = field(default_factory=Manifest)
    weights: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the store in `directory`, and verify the checksum of every model."""
        store = cls(directory, _read_manifest(directory / MANIFEST_FILE_NAME))
        for name, entry in store.manifest.models.items():
            path = directory / entry.file
            store.weights[name] = _read_file(path)
            if hashlib.sha256(store.weights[name]).hexdigest() != entry.sha256:
                raise ModelStoreError(
                    f"{path} is damaged: its SHA-256 differs from the manifest's."
                )
        return store

    @classmethod
    @contextlib.contextmanager
    def open_for_update(
        cls, directory: Path, default: ModelStore | None = None
    ) -> Iterator[ModelStore]:
        """Yield the store in `directory`, or `default` if there is none, and write it on success.

        A file lock is held throughout, so that concurrent writers do not lose each other's changes.
        """
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / ".lock"):
            store = (
                default
                if default and not (directory / MANIFEST_FILE_NAME).exists()
                else cls.read(directory)
            )
            yield store
            store.write(directory)

    def get_entry(self, name: str) -> ModelEntry:
        if name not in self.manifest.models:
            raise ModelStoreError(
                f"{self.directory / MANIFEST_FILE_NAME} lists no model named {name}."
            )
        return self.manifest.models[name]

    def put_model(self, name: str, onnx: bytes, **fields: Any) -> None:
        """Add or replace a model, in memory. `fields` are the other fields of its `ModelEntry`."""
        checksum = hashlib.sha256(onnx).hexdigest()
        file_name = f"{name}-{checksum[:_FILE_NAME_HEX_DIGITS]}.onnx"
        self.manifest.models[name] = ModelEntry(file=file_name, sha256=checksum, **fields)
        self.weights[name] = onnx

    def write(self, directory: Path) -> None:
        """Write the store to `directory`, and delete the model files that it replaces.

        Model files are named by their content and the manifest is written last, so an interrupted
        write leaves the previous store intact.
        """
        manifest_path = directory / MANIFEST_FILE_NAME
        old_manifest = _read_manifest(manifest_path) if manifest_path.exists() else Manifest()
        directory.mkdir(parents=True, exist_ok=True)
        for name, entry in self.manifest.models.items():
            _write_atomically(directory / entry.file, self.weights[name])
        _write_atomically(manifest_path, f"{self.manifest.model_dump_json(indent=2)}\n".encode())
        old_file_names = {entry.file for entry in old_manifest.models.values()}
        new_file_names = {entry.file for entry in self.manifest.models.values()}
        for file_name in old_file_names - new_file_names:
            (directory / file_name).unlink(missing_ok=True)


def _read_manifest(path: Path) -> Manifest:
    try:
        document = json.loads(_read_file(path))
        if document["format_version"] > FORMAT_VERSION:
            raise ModelStoreError(
                f"{path} has format {document['format_version']}, and this eyepoint reads up to "
                f"format {FORMAT_VERSION}. Upgrade eyepoint."
            )
        if document["format_version"] == 1:
            return migrate_format_1(document)
        return Manifest.model_validate(document)
    except (ValueError, KeyError, TypeError) as error:
        raise ModelStoreError(f"{path} is damaged: {error}") from error


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelStoreError(f"{path} cannot be read: {error.strerror}.") from error


def _write_atomically(path: Path, content: bytes) -> None:
    temporary_path = path.with_suffix(".part")
    with temporary_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
