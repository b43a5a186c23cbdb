"""Creates the crops of `eyepoint align`, and writes them and their CSV index."""

from pathlib import Path
from typing import NamedTuple

from eyepoint.aligning import Aligner, Transform, encode_crop
from eyepoint.cli.output_paths import OutputPathAllocator
from eyepoint.cli.setup import InputFile
from eyepoint.errors import MethodUnavailableError, ProblemError
from eyepoint.inputs import format_path, read_image_bytes
from eyepoint.options import AlignQuery, CropFormat
from eyepoint.pipeline.image_pipeline import Pipeline
from eyepoint.results import Face, Problem
from eyepoint.tabular import create_csv_writer, escape_csv_formula

_FACE_COLUMNS = ("confidence", "eye_distance", "pitch", "roll", "yaw")
_INDEX_COLUMNS = ("source", "face", "crop", *Transform._fields, *_FACE_COLUMNS, "reason")
_SUFFIXES: dict[CropFormat, str] = {"png": ".png", "jpeg": ".jpg"}
_MAX_SOURCE_STEM_LENGTH = 150


class FaceCrop(NamedTuple):
    face: Face
    transform: Transform
    flaw: str | None
    content: bytes | None = None
    """The encoded crop, or None if the face was skipped because of `flaw`."""


class FaceCropper:
    """Locates and crops the faces in image files. Several threads may share one instance."""

    def __init__(self, pipeline: Pipeline, query: AlignQuery, *, include_flawed: bool) -> None:
        self._pipeline = pipeline
        self._query = query
        self._include_flawed = include_flawed
        self._aligner = Aligner(query.preset, query.size)

    def crop_file(self, path: Path) -> list[FaceCrop] | Problem:
        """Return an item for each face in the image, or the problem that prevented reading it."""
        try:
            return self._crop_faces(path)
        except MethodUnavailableError:
            raise  # The model store lacks a required output, so every other file would fail too.
        except ProblemError as error:
            return Problem.from_error(error)

    def _crop_faces(self, path: Path) -> list[FaceCrop]:
        file = self._pipeline.open_file(read_image_bytes(path), self._query)
        file.cache_color_pixels()
        faces = self._pipeline.process_image(file, self._query).faces
        crops = [
            FaceCrop(face, self._aligner.transform(face), self._aligner.flaw(face))
            for face in faces
        ]
        selected_indices = [
            index for index, crop in enumerate(crops) if self._include_flawed or not crop.flaw
        ]
        images = self._aligner.iter_file_crops(file, [faces[index] for index in selected_indices])
        for index, rgb in zip(selected_indices, images, strict=True):
            crops[index] = crops[index]._replace(content=encode_crop(rgb, self._query.format))
        return crops


class CropWriter:
    """Writes crops and their CSV index to `output_directory`.

    The index is line-buffered, so an interrupted run still leaves an index of its crops.
    """

    def __init__(self, output_directory: Path, crop_format: CropFormat) -> None:
        self._output_directory = output_directory
        self._suffix = _SUFFIXES[crop_format]
        self._allocator = OutputPathAllocator()
        self._index_path = self._allocator.reserve_unique_path(output_directory / "index", ".csv")
        self._index_file = self._index_path.open("w", encoding="utf-8", newline="", buffering=1)
        self._index_writer = create_csv_writer(self._index_file, _INDEX_COLUMNS)
        self._crop_count = 0
        self._skipped_face_count = 0
        self._faceless_image_count = 0
        self.failed_image_count = 0

    def write_outcome(self, input_file: InputFile, outcome: list[FaceCrop] | Problem) -> list[str]:
        """Write the crops and index rows of one image, and return the warnings to print.

        The image's directory relative to its search root is recreated in the output directory.
        """
        name = format_path(input_file.path)
        file_cells = {"source": escape_csv_formula(name)}
        if isinstance(outcome, Problem):
            self.failed_image_count += 1
            reason = escape_csv_formula(f"{outcome.code}: {outcome.detail}")
            self._index_writer.writerow(file_cells | {"reason": reason})
            return [f"{name!r}: {outcome.detail}"]
        if not outcome:
            self._faceless_image_count += 1
            self._index_writer.writerow(file_cells | {"reason": "no face"})
        relative_directory = input_file.path.relative_to(input_file.search_root).parent
        source_stem = input_file.path.stem[:_MAX_SOURCE_STEM_LENGTH]
        warnings = []
        for index, crop in enumerate(outcome):
            row = file_cells | crop.face.model_dump(include=set(_FACE_COLUMNS))
            row |= crop.transform._asdict()
            if crop.content:
                crop_path = self._save_crop(
                    relative_directory / f"{source_stem}-{index}", crop.content
                )
                row["crop"] = escape_csv_formula(format_path(crop_path.as_posix()))
            else:
                self._skipped_face_count += 1
                warnings.append(f"{name!r}, face {index}: {crop.flaw}")
            self._index_writer.writerow(row | {"face": index, "reason": crop.flaw})
        return warnings

    def format_summary(self) -> str:
        return (
            f"Crops: {self._crop_count:,}. Skipped faces: {self._skipped_face_count:,}. "
            f"Images with no face: {self._faceless_image_count:,}. "
            f"Unreadable images: {self.failed_image_count:,}. "
            f"The index is {format_path(self._index_path)}."
        )

    def close(self) -> None:
        self._index_file.close()

    def _save_crop(self, relative_stem: Path, content: bytes) -> Path:
        """Save `content`, and return its path relative to the output directory.

        An identical file from an earlier run is reused instead of duplicated.
        """
        path = self._allocator.reserve_unique_path(
            self._output_directory / relative_stem,
            self._suffix,
            can_reuse=lambda existing_path: existing_path.read_bytes() == content,
        )
        if not path.stat().st_size:
            path.write_bytes(content)
        self._crop_count += 1
        return path.relative_to(self._output_directory)
