"""Reads named outputs from a flat row of values. Names are resolved once, not for each row."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from eyepoint.imaging.geometry import AffineTransform

OutputRow = list[float]
"""All of a model's outputs for one patch or cell, concatenated."""


class OutputLayout:
    """The index at which each output starts in an `OutputRow`.

    The readers that it creates return None for an output that the model lacks.
    """

    def __init__(self, starts: Mapping[str, int]) -> None:
        self._starts = starts

    def get_start(self, name: str) -> int:
        return self._starts[name]

    def create_value_reader(
        self, *names: str, index: int = 0
    ) -> Callable[[OutputRow], Sequence[Any]]:
        """Return a function that reads the value at `index` within each of the named outputs."""
        columns = [self._starts[name] + index if name in self._starts else None for name in names]
        # `itemgetter` is faster, but returns no sequence for a single column.
        if len(columns) > 1 and None not in columns:
            return itemgetter(*columns)
        return lambda row: [None if column is None else row[column] for column in columns]

    def create_point_reader(
        self, *names: str
    ) -> Callable[[OutputRow, AffineTransform], Sequence[Any]]:
        """Return a function that reads the named (x, y) outputs as complex points.

        Its second argument is the transform that maps them from patch pixels to image pixels.
        """
        starts = [self._starts.get(name) for name in names]
        return lambda row, transform: transform.to_image_points(row, starts)
