"""The image sources that the library and the client accept: bytes, paths and arrays."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from eyepoint.errors import InvalidParameterError, NoImageError

if TYPE_CHECKING:
    from numpy.typing import NDArray

Channels = Literal["rgb", "bgr"]
type Image = bytes | bytearray | memoryview | str | os.PathLike[str] | NDArray[Any]

_IMAGE_SUFFIX_PATTERN = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|png|webp|hei[cf]|hif|avif|tiff?|bmp|gif|p[gpn]m)", re.IGNORECASE
)
_MAX_QUOTED_PATH_LENGTH = 255


def read_image_bytes(image: object) -> bytes:
    """Return the encoded bytes of `image`, which must be a bytes-like object or a path."""
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, str | os.PathLike):
        raise InvalidParameterError(
            f"image must be bytes, a path or a NumPy array, not {type(image).__name__}."
        )
    try:
        return Path(image).read_bytes()
    except OSError as error:
        name = format_path(image)[:_MAX_QUOTED_PATH_LENGTH]
        raise NoImageError(f"{name} cannot be read: {error.strerror}.") from error


def format_path(path: str | os.PathLike[str]) -> str:
    """Return `path` as valid Unicode, with backslash escapes for bytes that are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def image_files(path: Path, skip: Path | None = None) -> list[Path]:
    """List the image files under the directory `path` recursively, or return `[path]` for a file.

    Hidden entries and the directory `skip` are excluded. Symbolic links are followed unless they
    form a cycle. An unreadable directory or a broken link is included in the list, so that the
    caller reports it like any other unreadable file.
    """
    if not os.path.isdir(path):  # noqa: PTH112 (`Path.is_dir` raises if permission is denied)
        return [path]
    excluded_directories = frozenset([os.path.realpath(skip)] if skip else [])
    return list(_iter_image_files(path, excluded_directories))


def _iter_image_files(directory: Path, excluded_directories: frozenset[str]) -> Iterator[Path]:
    """Yield the files of `directory` in sorted order, and then those of its subdirectories."""
    excluded_directories |= {os.path.realpath(directory)}  # Excluding ancestors prevents cycles.
    try:
        paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    except OSError:
        yield directory
        return
    subdirectories = []
    for path in paths:
        try:
            mode = path.stat().st_mode
        except OSError:
            # A name without a suffix may be a broken link to a directory of images.
            if not path.suffix or _IMAGE_SUFFIX_PATTERN.fullmatch(path.suffix):
                yield path
            continue
        if stat.S_ISDIR(mode):
            subdirectories.append(path)
        elif stat.S_ISREG(mode) and _IMAGE_SUFFIX_PATTERN.fullmatch(path.suffix):
            yield path
    for subdirectory in subdirectories:
        if os.path.realpath(subdirectory) not in excluded_directories:
            yield from _iter_image_files(subdirectory, excluded_directories)
