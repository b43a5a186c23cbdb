"""HEIC and AVIF files are displayed as their container specifies, regardless of their EXIF."""

import struct

import pytest

from benchmarks.inputs import encode_image
from tests.decoding.sample_files import RGB_IMAGE
from tests.support import EYES, assert_eyes, encode_with_orientation, transform_eyes


@pytest.mark.parametrize("format_name", ["HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", [3, 5, 6])
def test_reported_orientation_comes_from_the_container(locator, format_name, orientation):
    data = encode_with_orientation(RGB_IMAGE, orientation, format_name)
    for byte_order in "<>":
        # Zero the value of the EXIF entry with tag Orientation, type SHORT and count 1.
        entry = struct.pack(f"{byte_order}HHI", 0x0112, 3, 1)
        data = data.replace(entry + struct.pack(f"{byte_order}H", orientation), entry + bytes(2))
    result = locator.locate(data)
    assert result.exif_orientation == orientation
    assert_eyes(result)


def test_exif_alone_does_not_rotate_a_heic(locator):
    data = encode_with_orientation(RGB_IMAGE, 6, "HEIF").replace(b"irot\x03", b"irot\x00")
    result = locator.locate(data)
    assert (result.exif_orientation, result.width, result.height) == (1, 304, 400)


def test_avif_with_the_generic_mif1_brand_is_decoded(locator):
    assert_eyes(locator.locate(encode_image(RGB_IMAGE, "AVIF").replace(b"ftypavif", b"ftypmif1")))


@pytest.mark.parametrize("format_name", ["HEIF", "AVIF"])
def test_damaged_exif_is_ignored(locator, format_name):
    exif = b"Exif\0\0II*\0\x08\0\0\0\x01\0\x0f\x01\x02\0\x02\0\0\0A\0\0\0\0\0\0\0"
    data = encode_image(RGB_IMAGE, format_name, exif=exif)
    assert b"II*\0" in data
    assert_eyes(locator.locate(data.replace(b"II*\0", b"junk")))


def test_avif_clean_aperture_crops_the_image(locator):
    """Pillow cannot write a clap box, so one replaces a colr box of the same size."""
    data = encode_image(RGB_IMAGE, "AVIF", icc_profile=b"x" * 28)
    # The fields are four fractions: the width, the height, and the x and y offsets of the center.
    clap_box = b"clap" + struct.pack(">8i", 200, 1, 204, 1, 20, 1, -10, 1)
    result = locator.locate(data.replace(b"colrprof" + b"x" * 28, clap_box))
    assert (result.width, result.height) == (200, 204)
    assert_eyes(result, transform_eyes(EYES, lambda eye: eye - (120 + 40j)))
