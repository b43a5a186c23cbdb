"""Detects a dataset's label format, reads it, and splits it by person.

The formats are `labels.csv`, COCO keypoints JSON and BioID's `.eye` files.
"""

from collections.abc import Sequence
from pathlib import Path

from eyepoint.datasets.coco import find_coco_files, get_image_root, read_coco_rows
from eyepoint.datasets.csv_reader import read_csv_rows
from eyepoint.datasets.label_parsing import parse_records
from eyepoint.datasets.labels import ImageRecord, LabeledFace, Split
from eyepoint.errors import DatasetError
from eyepoint.imaging.geometry import EyePair

# Each split should hold at least this fraction of the images that have pupil labels.
_MIN_SPLIT_FRACTION = 0.04


def read_dataset(path: Path) -> list[ImageRecord]:
    """Read the labels at `path`, which is a dataset directory or a COCO file."""
    if (path / "labels.csv").is_file():
        records = parse_records(list(read_csv_rows(path / "labels.csv")), path)
    elif eye_file_paths := sorted(path.glob("*.eye")):
        records = list(map(_read_eye_file, eye_file_paths))
    else:
        image_root = get_image_root(path)
        rows = [
            row
            for json_path in find_coco_files(path)
            for row in read_coco_rows(json_path, image_root)
        ]
        records = parse_records(rows, image_root)
    if not records:
        raise DatasetError(f"{path} has no rows in a labels.csv, COCO keypoints or .eye files.")
    return records


def split_records(records: Sequence[ImageRecord]) -> dict[Split, list[ImageRecord]]:
    """Group `records` by `ImageRecord.split`, and rebalance any split that is nearly empty.

    With few people, hashing can leave a split below `_MIN_SPLIT_FRACTION`. That split then receives
    whole identities from the split that has the largest number of them.
    """
    records_by_split: dict[Split, list[ImageRecord]] = {
        "train": [],
        "validation": [],
        "calibration": [],
    }
    for record in records:
        records_by_split[record.split].append(record)
    min_image_count = _MIN_SPLIT_FRACTION * _count_images_with_faces(records)
    for recipient in records_by_split.values():
        while _count_images_with_faces(recipient) < min_image_count:
            donor = max(records_by_split.values(), key=lambda split: len(_get_identities(split)))
            donor_identities = _get_identities(donor)
            if donor is recipient or len(donor_identities) < 2:
                break
            _, identity = max(donor_identities)
            recipient.extend(record for record in donor if record.identity == identity)
            donor[:] = [record for record in donor if record.identity != identity]
    return records_by_split


def _count_images_with_faces(records: Sequence[ImageRecord]) -> int:
    return sum(bool(record.faces) for record in records)


def _get_identities(records: list[ImageRecord]) -> set[tuple[int, str]]:
    """Return the (hash bucket, identity) pairs of the records that have pupil labels."""
    return {(record.hash_bucket, record.identity) for record in records if record.faces}


def _read_eye_file(path: Path) -> ImageRecord:
    """Read a BioID `.eye` file, which labels the `.pgm` image that has the same stem."""
    try:
        left_x, left_y, right_x, right_y = map(float, path.read_text().splitlines()[1].split())
    except (IndexError, ValueError) as error:
        raise DatasetError(f"{path}: the second line must be 'LX LY RX RY'.") from error
    face = LabeledFace(EyePair(complex(right_x, right_y), complex(left_x, left_y)))
    return ImageRecord(
        path.with_suffix(".pgm"), source=path.parent.name, identity=path.stem, faces=[face]
    )
