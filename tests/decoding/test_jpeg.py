"""A JPEG with missing data is rejected, and one with only padding or header defects is decoded."""

import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.inputs import encode_image, load_test_image
from eyepoint import errors
from eyepoint.decoding import ImageFile
from eyepoint.decoding.jpeg import JpegDecoder
from tests.support import JPEG, assert_eyes, open_test_image, require_executable

JPEG_WITH_RESTARTS = encode_image(open_test_image(), restart_marker_rows=1)
SOS_OFFSET = JPEG.index(b"\xff\xda")


def insert_padding(jpeg, padding):
    """Insert `padding` before each restart marker and before EOI, as webcams do."""
    return re.sub(rb"\xff[\xd0-\xd7\xd9]", lambda marker: padding + marker[0], jpeg)


def overwrite_with_zeros(jpeg, start, length):
    return jpeg[:start] + bytes(length) + jpeg[start + length :]


def decode_pixels(jpeg):
    return ImageFile(jpeg).decode_gray().stored_pixels


def encode_with_cjpeg(*options):
    ppm = encode_image(open_test_image(), "PPM")
    return subprocess.check_output([require_executable("cjpeg"), *options], input=ppm)


@pytest.mark.parametrize("quality", [60, 90, 98])
@pytest.mark.parametrize("optimize", [False, True])
def test_zeroed_disk_sector_is_rejected_at_any_offset(quality, optimize):
    jpeg = encode_image(
        load_test_image("grace_hopper", 320, 240), quality=quality, optimize=optimize
    )
    for start in range(1024, len(jpeg) - 600, 128):
        with pytest.raises(errors.DamagedImageError):
            decode_pixels(overwrite_with_zeros(jpeg, start, 512))


@pytest.mark.parametrize("is_padded", [False, True])
@given(start=st.integers(1000, 50_000), length=st.integers(300, 9000), zeroed_to_end=st.booleans())
def test_missing_data_is_rejected(is_padded, start, length, zeroed_to_end):
    jpeg = insert_padding(JPEG_WITH_RESTARTS, bytes(9)) if is_padded else JPEG
    suffix = bytes(len(jpeg) - start) if zeroed_to_end else jpeg[start + length :]
    with pytest.raises((errors.DamagedImageError, errors.UnsupportedFormatError)):
        decode_pixels(jpeg[:start] + suffix)


HARMLESS_DEFECTS = {
    "no EOI": JPEG[:-2],
    "11 bytes before EOI": insert_padding(JPEG, b"\x12" * 11),
    "4000 zeros before EOI": insert_padding(JPEG, bytes(4000)),
    "zeros after EOI": JPEG + bytes(4000) + b"more",
    "zeros instead of EOI": JPEG[:-2] + bytes(4000),
    "bytes between segments": JPEG[:SOS_OFFSET] + b"\0\0\0" + JPEG[SOS_OFFSET:],
    "wrong Ss, Se, Ah and Al": overwrite_with_zeros(JPEG, SOS_OFFSET + 11, 3),
    "damaged ICC profile": JPEG[:2] + b"\xff\xe2\0\x14ICC_PROFILE\0\x09\x01junk" + JPEG[2:],
    "unknown JFIF version": JPEG.replace(b"JFIF\0\1", b"JFIF\0\7"),
}


@pytest.mark.parametrize("name", HARMLESS_DEFECTS)
def test_harmless_defect_changes_no_pixel(name):
    assert HARMLESS_DEFECTS[name] != JPEG
    assert (decode_pixels(HARMLESS_DEFECTS[name]) == decode_pixels(JPEG)).all()


def test_padding_before_restart_markers_changes_no_pixel():
    padded_jpeg = insert_padding(JPEG_WITH_RESTARTS, bytes(9))
    assert (decode_pixels(padded_jpeg) == decode_pixels(JPEG_WITH_RESTARTS)).all()


@pytest.mark.parametrize("options", [{"optimize": True}, {"progressive": True}])
def test_flat_region_encoded_as_zeros_is_accepted(locator, options):
    page = Image.new("RGB", (1200, 1600), "white")
    page.paste(open_test_image())
    jpeg = encode_image(page, **options)
    assert bytes(200) in jpeg
    assert_eyes(locator.locate(jpeg))


def test_xmp_orientation_is_ignored_as_in_viewers(locator):
    result = locator.locate(encode_image(open_test_image(), xmp=b'<x tiff:Orientation="6"/>'))
    assert result.exif_orientation == 1
    assert_eyes(result)


@pytest.mark.parametrize("options", ["-arithmetic", "-rgb", "-sample 4x1", "-sample 1x2"])
def test_uncommon_encoding_is_decoded(locator, options):
    assert_eyes(locator.locate(encode_with_cjpeg(*options.split())))


def test_error_names_the_unsupported_variant():
    progressive_jpeg = encode_image(open_test_image(), progressive=True)
    last_scan = progressive_jpeg[progressive_jpeg.rindex(b"\xff\xda") : -2]
    for description, jpeg in {
        "subsampling": encode_with_cjpeg("-sample", "3x1"),
        "12-bit": JPEG.replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"),
        "lossless": JPEG.replace(b"\xff\xc0\0\x11", b"\xff\xc3\0\x11"),
        "100 scans": progressive_jpeg[:-2] + last_scan * 100,
    }.items():
        with pytest.raises(errors.UnsupportedFormatError, match=description):
            decode_pixels(jpeg)


def test_shortest_zero_run_is_detected_at_any_alignment():
    for start in range(SOS_OFFSET + 1000, SOS_OFFSET + 1056):
        assert JpegDecoder(overwrite_with_zeros(JPEG, start, 64))._has_zeroed_gap()  # noqa: SLF001
