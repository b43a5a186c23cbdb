"""Tests of reading `labels.csv` and BioID labels, and of splitting a dataset by person."""

import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eyepoint.datasets.discovery import read_dataset, split_records
from eyepoint.datasets.labels import ImageRecord, LabeledFace
from eyepoint.errors import DatasetError
from eyepoint.imaging.geometry import EyePair
from tests.support import require_dataset

VALID_CSV = "image,right_x,right_y,left_x,left_y\nimages/é.jpg,10.5,20,50,21\n"
IMAGE_COUNT = 40
PERSON_COUNT = 60


@pytest.fixture
def read_csv(tmp_path):
    """Return a function that saves its text as `labels.csv` and reads the dataset."""
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "é.jpg").touch()

    def read_text(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return read_dataset(tmp_path)

    return read_text


def assert_one_split_per_person(person_split_pairs):
    people = {person for person, _ in person_split_pairs}
    assert len(person_split_pairs) == len(people)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("\ufeff" + VALID_CSV, id="byte_order_mark"),
        pytest.param(VALID_CSV.replace("\n", "\r\n"), id="crlf"),
        pytest.param(VALID_CSV.replace("\n", "\r"), id="cr"),
        pytest.param(VALID_CSV.replace(",", ";").replace("10.5", "10,5"), id="decimal_comma"),
        pytest.param("sep=;\n" + VALID_CSV.replace(",", ";"), id="excel_sep_line"),
        pytest.param(VALID_CSV.replace(",", "\t"), id="tabs"),
        pytest.param(VALID_CSV.replace("image,right_x", "Image, RIGHT_X "), id="header_case"),
        pytest.param(VALID_CSV.replace("\n", "\n,,,,\n\n"), id="empty_rows"),
        pytest.param(VALID_CSV.replace("\n", ",,\n"), id="empty_columns"),
        pytest.param(VALID_CSV.replace("/", "\\"), id="windows_path"),
    ],
)
def test_spreadsheet_dialects_give_the_same_labels(read_csv, text):
    assert read_csv(text) == read_csv(VALID_CSV)
    assert read_csv(text)[0].faces[0].eyes == EyePair(10.5 + 20j, 50 + 21j)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (VALID_CSV.replace("50", "fifty"), "row 2: left_x is 'fifty'"),
        (VALID_CSV.replace("50", "nan"), "row 2: left_x"),
        (VALID_CSV.replace("50", ""), "row 2: left_x is empty"),
        (VALID_CSV.replace("10.5", "10,5"), "row 2: more cells"),
        (VALID_CSV.replace("é", "b"), "row 2: there is no image file"),
        (VALID_CSV.replace("left_y", "y"), "no header row"),
    ],
)
def test_invalid_csv_error_names_the_row(read_csv, text, expected_message):
    with pytest.raises(DatasetError, match=expected_message):
        read_csv(text)


@given(
    image_person_pairs=st.lists(
        st.tuples(st.integers(0, IMAGE_COUNT - 1), st.integers(0, PERSON_COUNT - 1)),
        min_size=30,
        max_size=60,
    )
)
def test_splits_share_no_person(tmp_path, image_person_pairs):
    for image_id in range(IMAGE_COUNT):
        (tmp_path / f"{image_id}.jpg").touch()
    header = "image,person,right_x,right_y,left_x,left_y\n"
    rows = (f"{image_id}.jpg,p{person},10,20,50,21\n" for image_id, person in image_person_pairs)
    (tmp_path / "labels.csv").write_text(header + "".join(rows))
    split_by_image_id = {int(record.path.stem): record.split for record in read_dataset(tmp_path)}
    assert_one_split_per_person(
        {(person, split_by_image_id[image_id]) for image_id, person in image_person_pairs}
    )


@given(st.lists(st.integers(0, 10**6), min_size=3, max_size=25, unique=True))
def test_dataset_with_few_people_has_no_empty_split(people):
    face = LabeledFace(EyePair(0j, 9 + 0j))
    records = [
        ImageRecord(Path(f"{person}-{index}"), source="", identity=str(person), faces=[face])
        for person in people
        for index in range(3)
    ]
    identity_sets = [
        {record.identity for record in split} for split in split_records(records).values()
    ]
    assert all(identity_sets)
    assert sum(map(len, identity_sets)) == len(set().union(*identity_sets)) == len(people)


@pytest.mark.slow
@pytest.mark.parametrize("dataset_name", ["london", "pointing", "muct", "cuhk"])
def test_splits_of_real_datasets_share_no_person(dataset_name):
    directory = require_dataset(dataset_name)
    split_by_path = {record.path: record.split for record in read_dataset(directory)}
    with (directory / "labels.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["person"]]
    person_split_pairs = {(row["person"], split_by_path[directory / row["image"]]) for row in rows}
    assert_one_split_per_person(person_split_pairs)
    assert len({split for _, split in person_split_pairs}) > 1


def test_non_utf8_csv_is_rejected(read_csv):
    with pytest.raises(DatasetError, match="not UTF-8"):
        read_csv(VALID_CSV, encoding="cp1252")


def test_bioid_eye_file_is_read(tmp_path):
    (tmp_path / "BioID_0000.eye").write_bytes(b"#LX\tLY\tRX\tRY\r\n232\t110\t161\t110\r\n")
    (record,) = read_dataset(tmp_path)
    assert record.path.name == "BioID_0000.pgm"
    assert record.faces[0].eyes == EyePair(161 + 110j, 232 + 110j)
