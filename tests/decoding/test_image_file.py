"""Every supported file gives the same eyes as a baseline JPEG, and other files a specific error."""

import contextlib
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.inputs import encode_image
from eyepoint import errors
from eyepoint.datasets.metrics import get_eye_pair
from eyepoint.decoding import ImageFile
from tests.decoding.sample_files import (
    FILE_FACTORIES,
    FORMAT_NAMES,
    GRAY_IMAGE,
    PNG_IHDR_END_OFFSET,
    RGB_IMAGE,
    encode_sample,
    encode_variant,
)
from tests.support import EYES, JPEG, assert_eyes, encode_with_orientation, transform_eyes

TOLERANCE_EYE_DISTANCES = 0.015
# The keys are parts of the expected error messages.
UNSUPPORTED_FILES = {
    "not an image format": b"BMW: some words",
    "PDF": b"%PDF-1.7\n",
    "SVG": b'<?xml version="1.0"?>\n<svg/>',
    "PostScript": b"%!PS-Adobe-3.0 EPSF-3.0\n",
    "icon": encode_image(RGB_IMAGE.resize((32, 32)), "ICO"),
    "JPEG 2000": encode_image(RGB_IMAGE.resize((32, 32)), "JPEG2000"),
    "camera RAW": b"II*\0\x10\0\0\0CR\x02\0",
    "video": b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom",
    "base64": b"/9j/4AAQSkZJRg",
}


@pytest.fixture(scope="module")
def baseline_eyes(locator):
    return get_eye_pair(locator.locate(encode_image(RGB_IMAGE)).faces[0])


@pytest.mark.parametrize("name", FILE_FACTORIES)
def test_format_variant_gives_the_baseline_eyes(locator, baseline_eyes, name):
    assert_eyes(locator.locate(encode_variant(name)), baseline_eyes, TOLERANCE_EYE_DISTANCES)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF"])
def test_orientation_is_applied_once(locator, baseline_eyes, format_name, orientation):
    data = encode_with_orientation(RGB_IMAGE, orientation, format_name)
    result = locator.locate(data)
    assert (result.width, result.height, result.exif_orientation) == (400, 304, orientation)
    assert_eyes(result, baseline_eyes, TOLERANCE_EYE_DISTANCES)
    assert (
        np.abs(np.asarray(ImageFile(data).decode_upright(), int) - np.asarray(RGB_IMAGE)).mean() < 6
    )


@pytest.mark.parametrize("mode", ["L", "I;16"])
def test_orientation_is_applied_to_a_gray_tiff(locator, baseline_eyes, mode):
    tiff = encode_with_orientation(GRAY_IMAGE.convert(mode), 6, "TIFF")
    assert_eyes(locator.locate(tiff), baseline_eyes, TOLERANCE_EYE_DISTANCES)


def test_png_exif_chunk_may_follow_the_pixels(locator, baseline_eyes):
    png = encode_with_orientation(RGB_IMAGE, 6, "PNG")
    empty_chunk_size = 12  # The length, the type and the CRC.
    exif_start = png.index(b"eXIf") - 4
    exif_end = exif_start + empty_chunk_size + int.from_bytes(png[exif_start : exif_start + 4])
    iend_start = len(png) - empty_chunk_size
    reordered = (
        png[:exif_start] + png[exif_end:iend_start] + png[exif_start:exif_end] + png[iend_start:]
    )
    assert_eyes(locator.locate(reordered), baseline_eyes, TOLERANCE_EYE_DISTANCES)


@pytest.mark.parametrize(
    ("format_name", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("WEBP", "RGBA")]
)
def test_face_in_transparent_pixels_is_not_detected(locator, format_name, mode):
    transparent_image = RGB_IMAGE.convert(mode)
    transparent_image.putalpha(0)
    assert locator.locate(encode_image(transparent_image, format_name, exact=True)).faces == []


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (30_000, 2), (17, 16)])
def test_tiny_or_thin_image_gives_no_faces(locator, size):
    result = locator.locate(encode_image(Image.new("L", size), "PNG"))
    assert ((result.width, result.height), result.faces) == (size, [])


def test_small_face_in_a_panorama_loses_no_precision(locator, baseline_eyes):
    panorama = Image.new("RGB", (15_001, 1203))
    panorama.paste(RGB_IMAGE, (12_000, 400))
    expected = transform_eyes(baseline_eyes, lambda eye: eye + 12_000 + 400j)
    assert_eyes(
        locator.locate(encode_with_orientation(panorama, 6)), expected, TOLERANCE_EYE_DISTANCES
    )


def test_200_megapixel_jpeg_is_accepted(locator):
    large_image = GRAY_IMAGE.resize((16_400, 12_464), Image.Resampling.BILINEAR)
    assert_eyes(
        locator.locate(encode_image(large_image)), transform_eyes(EYES, lambda eye: eye * 41)
    )


def test_pixel_limit_is_checked_before_decoding(locator):
    ihdr = b"IHDR" + struct.pack(">IIBBBBB", 50_000, 50_000, 8, 0, 0, 0, 0)
    png = encode_image(GRAY_IMAGE, "PNG")
    oversized_png = png[:12] + ihdr + zlib.crc32(ihdr).to_bytes(4) + png[PNG_IHDR_END_OFFSET:]
    with pytest.raises(errors.TooManyPixelsError, match="50000x50000"):
        locator.locate(oversized_png)


@pytest.mark.parametrize("description", UNSUPPORTED_FILES)
def test_error_names_the_unsupported_format(locator, description):
    with pytest.raises(errors.UnsupportedFormatError, match=f"{description}.*We read JPEG, PNG"):
        locator.locate(UNSUPPORTED_FILES[description])


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_decode_calls_are_repeatable(format_name):
    file = ImageFile(encode_sample(format_name))
    assert (file.decode_gray().stored_pixels == file.decode_gray().stored_pixels).all()
    assert file.decode_upright().size == (file.width, file.height)


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_truncated_file_is_rejected(locator, format_name):
    data = encode_sample(format_name)
    with pytest.raises(errors.DamagedImageError, match="cut off"):
        locator.locate(data[: len(data) * 2 // 3])


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
@given(st.lists(st.tuples(st.integers(0, 400) | st.integers(0), st.integers(0, 255)), min_size=1))
def test_mutated_file_gives_a_valid_result_or_a_documented_error(locator, format_name, mutations):
    data = bytearray(JPEG if format_name == "JPEG" else encode_sample(format_name))
    for offset, value in mutations:
        data[offset % len(data)] = value
    with contextlib.suppress(
        errors.DamagedImageError, errors.UnsupportedFormatError, errors.TooManyPixelsError
    ):
        for face in locator.locate(data).faces:
            assert 0 <= face.left_eye.confidence <= 1
