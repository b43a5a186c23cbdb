"""Matches detected blinks against those that people labeled in video clips."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_MATCH_TOLERANCE_SECONDS = 0.2
# Blinks that are cut off by the start or end of a clip were not labeled.
_CLIP_MARGIN_SECONDS = 0.35


class BlinkInterval(NamedTuple):
    """The time of one blink, in seconds from the start of its clip."""

    start: float
    end: float


class BlinkCounts(NamedTuple):
    """True positives, false positives and false negatives. The field names are column names."""

    matched: int = 0
    false: int = 0
    missed: int = 0

    @classmethod
    def sum_counts(cls, clip_counts: Sequence[BlinkCounts]) -> BlinkCounts:
        """Add up the counts of several clips."""
        return cls(*map(sum, zip(*clip_counts, strict=True)))

    @property
    def f1(self) -> float:
        """The F1 score, as a percentage."""
        return 200 * self.matched / (2 * self.matched + self.false + self.missed)


def read_blinks(directory: Path) -> dict[Path, list[BlinkInterval]]:
    """Return the labeled blinks of each MP4 clip in `directory`.

    They are read from `blinks.csv`, whose columns are `clip`, `start` and `end`. A clip with no
    row in that file has no blinks.
    """
    blinks_by_name = defaultdict(list)
    with (directory / "blinks.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            blinks_by_name[row["clip"]].append(
                BlinkInterval(float(row["start"]), float(row["end"]))
            )
    return {path: blinks_by_name[path.name] for path in sorted(directory.glob("*.mp4"))}


def match_blinks(
    detected: Sequence[BlinkInterval], labeled: Sequence[BlinkInterval], duration_seconds: float
) -> BlinkCounts:
    """Match each detected blink to the first overlapping label that is still unmatched.

    An unmatched blink or label near either end of the clip does not count as an error.
    """
    unmatched_labels = list(labeled)
    false_positives = []
    for blink in detected:
        label = next((label for label in unmatched_labels if _is_overlapping(blink, label)), None)
        if label is None:
            false_positives.append(blink)
        else:
            unmatched_labels.remove(label)
    return BlinkCounts(
        matched=len(labeled) - len(unmatched_labels),
        false=_count_outside_margins(false_positives, duration_seconds),
        missed=_count_outside_margins(unmatched_labels, duration_seconds),
    )


def _is_overlapping(blink: BlinkInterval, label: BlinkInterval) -> bool:
    return (
        label.start - _MATCH_TOLERANCE_SECONDS <= blink.end
        and blink.start <= label.end + _MATCH_TOLERANCE_SECONDS
    )


def _count_outside_margins(blinks: Sequence[BlinkInterval], duration_seconds: float) -> int:
    latest_end = duration_seconds - _CLIP_MARGIN_SECONDS
    return sum(blink.start > _CLIP_MARGIN_SECONDS and blink.end < latest_end for blink in blinks)
