"""Chooses output paths that do not overwrite unrelated files."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

_MAX_STEM_BYTES = 200  # File systems limit the whole name, with its number and suffix, to 255.


class OutputPathAllocator:
    """Allocates the output paths of one run of a command. It never returns a file twice."""

    def __init__(self) -> None:
        self._counters: dict[Path, Iterator[int]] = {}
        self._reserved_file_ids: set[tuple[int, int]] = set()

    def reserve_unique_path(
        self, stem: Path, suffix: str, can_reuse: Callable[[Path], bool] = lambda _: False
    ) -> Path:
        """Return the first available path of `<stem><suffix>`, `<stem>.2<suffix>` and so on.

        An empty file is created atomically, so that a concurrent run cannot choose the same path.
        A file that already exists is returned only if `can_reuse` returns True for it.
        """
        stem.parent.mkdir(parents=True, exist_ok=True)
        name = stem.name.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
        counter = self._counters.setdefault(stem.with_name(name + suffix), itertools.count(1))
        while True:
            number = next(counter)
            path = stem.with_name(f"{name}.{number}{suffix}" if number > 1 else name + suffix)
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                is_unreserved = path.is_file() and _get_file_id(path) not in self._reserved_file_ids
                if not (is_unreserved and can_reuse(path)):
                    continue
            self._reserved_file_ids.add(_get_file_id(path))
            return path


def _get_file_id(path: Path) -> tuple[int, int]:
    """Return (device, inode), which identifies a file even on a case-insensitive file system."""
    file_stat = path.stat()
    return file_stat.st_dev, file_stat.st_ino
