"""Reads labels from COCO keypoints JSON, as CVAT, Label Studio and `eyepoint locate` write it."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from eyepoint.coco import SEEN, UNLABELED, Annotation, CocoImage, Document
from eyepoint.datasets.label_parsing import BOX_COLUMNS, PUPIL_COLUMNS, LabelRow
from eyepoint.decoding import ImageFile
from eyepoint.errors import DatasetError, ProblemError
from eyepoint.inputs import image_files

_PUPIL_KEYPOINT_PATTERN = re.compile(r"(?:eye_|pupil_)(right|left)|(right|left)_(?:eye|pupil)")
_PUPIL_POINT_NAMES = frozenset({"right", "left"})
_IDENTITY_ATTRIBUTES = ("person", "track_id")
_VALUES_PER_KEYPOINT = 3  # The values are x, y and visibility.


def find_coco_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, else the keypoint files in it or in `path/annotations`."""
    if path.is_file():
        return [path]
    json_paths = sorted([*path.glob("[!.]*.json"), *path.glob("annotations/[!.]*.json")])
    return list(filter(_has_keypoints, json_paths))


def _has_keypoints(json_path: Path) -> bool:
    # Windows PowerShell's `>` writes UTF-16, which pads each ASCII character with a zero byte.
    return b'"keypoints"' in json_path.read_bytes().replace(b"\0", b"")


def get_image_root(path: Path) -> Path:
    """Return the directory to search for images, given a dataset directory or a COCO file."""
    if not path.is_file():
        return path
    parent_directory = path.resolve().parent
    return parent_directory.parent if parent_directory.name == "annotations" else path.parent


def read_coco_rows(json_path: Path, image_root: Path) -> Iterator[LabelRow]:
    """Yield one row for each annotation in `json_path`.

    An image without annotations yields no row. It may not have been labeled yet, so it cannot be
    used as a background image.
    """
    document = _read_document(json_path)
    point_names_by_category = {
        category.id: list(map(_normalize_keypoint_name, category.keypoints))
        for category in document.categories
    }
    if not any(_PUPIL_POINT_NAMES.issubset(names) for names in point_names_by_category.values()):
        raise DatasetError(f"{json_path}: no category has keypoints named right_eye and left_eye.")
    images_by_id = {image.id: image for image in document.images}
    resolver = _ImagePathResolver(image_root, json_path)
    for annotation in document.annotations:
        source_location = f"{json_path}, annotation {annotation.id}"
        try:
            if annotation.image_id not in images_by_id:
                raise ValueError(f"no image has the id {annotation.image_id}")
            point_names = point_names_by_category.get(annotation.category_id, [])
            cells = _convert_to_cells(annotation, point_names)
            cells["image"] = resolver.resolve_path(images_by_id[annotation.image_id])
            yield LabelRow(source_location, cells)
        except (ValueError, ProblemError) as error:
            raise DatasetError(f"{source_location}: {str(error).rstrip('.')}.") from error


def _read_document(json_path: Path) -> Document:
    try:
        return Document.model_validate(json.loads(json_path.read_bytes()))
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        raise DatasetError(
            f"{json_path} is not COCO keypoints: {field_path}: {first_error['msg']}."
        ) from None
    except ValueError as error:
        raise DatasetError(f"{json_path} is not JSON, or is not in Unicode: {error}.") from None


def _normalize_keypoint_name(keypoint_name: str) -> str:
    """Return the prefix of the keypoint's `labels.csv` columns: "Right Eye" gives "right"."""
    name = re.sub(r"[\s-]+", "_", keypoint_name.strip().lower())
    if pupil_match := _PUPIL_KEYPOINT_PATTERN.fullmatch(name):
        return pupil_match[1] or pupil_match[2]
    return name


def _convert_to_cells(annotation: Annotation, point_names: list[str]) -> dict[str, str]:
    """Return the `labels.csv` cells, other than `image`, that are equivalent to `annotation`."""
    values = annotation.keypoints
    if values and len(values) != _VALUES_PER_KEYPOINT * len(point_names):
        raise ValueError(
            f"keypoints has {len(values)} numbers for its category's {len(point_names)} points"
        )
    cells = dict(zip(BOX_COLUMNS, map(str, annotation.bbox), strict=False))
    offsets = range(0, len(values), _VALUES_PER_KEYPOINT)
    for offset, name in zip(offsets, point_names, strict=False):
        x, y, visibility = values[offset : offset + _VALUES_PER_KEYPOINT]
        # A pupil must be visible. Any other landmark is also accepted when it is occluded.
        if visibility == SEEN or (visibility != UNLABELED and name not in _PUPIL_POINT_NAMES):
            cells |= {f"{name}_x": str(x), f"{name}_y": str(y)}
    if annotation.iscrowd or not all(column in cells for column in PUPIL_COLUMNS):
        cells["eyes_by"] = "nobody"
    for attribute in _IDENTITY_ATTRIBUTES:
        if person := str(annotation.attributes.get(attribute, "")):
            cells["person"] = person
            break
    return cells


class _ImagePathResolver:
    """Finds the image file for each `file_name` of a COCO file.

    Labeling tools write `file_name` relative to a directory of their own, which the COCO file does
    not record.
    """

    def __init__(self, image_root: Path, json_path: Path) -> None:
        self._image_root = image_root
        self._subset_name = json_path.stem.removeprefix("person_keypoints_")
        self._resolved_paths: dict[str, str] = {}

    def resolve_path(self, image: CocoImage) -> str:
        """Return the POSIX path of `image` relative to the image root, and validate its size."""
        if image.file_name not in self._resolved_paths:
            path = self._find_file(PurePosixPath(image.file_name.replace("\\", "/")))
            _validate_image_size(self._image_root / path, image)
            self._resolved_paths[image.file_name] = path.as_posix()
        return self._resolved_paths[image.file_name]

    def _find_file(self, file_name: PurePosixPath) -> Path:
        """Try the literal path, CVAT's layout, and then the file with the longest common suffix."""
        cvat_path = Path("images", self._subset_name, file_name)
        for path in (Path(file_name), cvat_path):
            with contextlib.suppress(OSError):
                if (self._image_root / path).is_file():
                    return path
        candidates = self._paths_by_base_name[file_name.name]
        for part_count in range(len(file_name.parts), 0, -1):
            suffix = file_name.parts[-part_count:]
            matches = [path for path in candidates if path.parts[-part_count:] == suffix]
            if len(matches) > 1:
                raise ValueError(
                    f"file_name {str(file_name)!r} may be {matches[0]} or {matches[1]}"
                )
            if matches:
                return matches[0]
        raise ValueError(f"there is no image file {str(file_name)!r} under {self._image_root}")

    @cached_property
    def _paths_by_base_name(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for path in image_files(self._image_root):
            paths[path.name].append(path.relative_to(self._image_root))
        return paths


def _validate_image_size(path: Path, image: CocoImage) -> None:
    """Raise ValueError if the file at `path` does not have the size that `image` declares.

    Width and height may be swapped. For an image with an EXIF rotation, Label Studio exports the
    stored size, although its keypoints are in upright coordinates.
    """
    if image.width and image.height:
        image_file = ImageFile(path.read_bytes())
        if sorted((image_file.width, image_file.height)) != sorted((image.width, image.height)):
            raise ValueError(
                f"{path} is {image_file.width}x{image_file.height}, "
                f"but was labeled at {image.width}x{image.height}"
            )
