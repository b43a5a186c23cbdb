"""TIFF variants are decoded as a viewer displays them, or rejected with a specific error."""

import io

import cv2
import numpy as np
import pytest
import tifffile

from benchmarks.inputs import encode_image
from eyepoint import errors
from tests.support import assert_eyes, open_test_image

RGB = np.asarray(open_test_image())
RGB_16_BIT = RGB.astype(np.uint16) * 257
GRAY = np.asarray(open_test_image().convert("L"))
GRAY_16_BIT = GRAY.astype(np.uint16) * 257
PLANAR_OPTIONS = {"photometric": "rgb", "planarconfig": "separate"}
DNG_VERSION_TAG = 50706
PACKBITS_COMPRESSION = 32773


def encode_tiff(array, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, array, **options)
    return buffer.getvalue()


def add_outliers(array, value):
    """Return a copy with isolated pixels, a 4x4 cluster and one column set to `value`."""
    modified = array.copy()
    modified[5::97, 3::89] = modified[300:304, 300:304] = modified[:, 40] = value
    return modified


def create_camera_raw():
    """Return a TIFF with a thumbnail in its first IFD, and the full image in a SubIFD."""
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        writer.write(RGB[::4, ::4], subfiletype=1, subifds=1)
        writer.write(GRAY_16_BIT)
    return buffer.getvalue()


SUPPORTED_TIFFS = {
    "planar 16-bit": encode_tiff(
        np.moveaxis(RGB_16_BIT, 2, 0), compression="zlib", **PLANAR_OPTIONS
    ),
    "white is zero": encode_tiff(~GRAY_16_BIT, photometric="miniswhite"),
    "float color": encode_tiff(RGB / np.float32(255), photometric="rgb"),
    "float with NaN": encode_tiff(add_outliers(GRAY / np.float32(255), np.nan)),
    "float with no-data values": encode_tiff(add_outliers(GRAY / np.float32(255), -3e38)),
    "hot pixels": encode_tiff(add_outliers(GRAY.astype(np.uint16) * 2, 65535)),
    "signed": encode_tiff(GRAY.astype(np.int16) * 9 - 1000),
    "32-bit": encode_tiff(GRAY.astype(np.uint32) << 20),
    "gray with alpha": encode_tiff(
        np.dstack((GRAY_16_BIT, np.full_like(GRAY_16_BIT, 65535))), extrasamples=[2]
    ),
    "unspecified extra sample": encode_tiff(
        np.dstack((RGB, np.zeros_like(GRAY))), extrasamples=[0]
    ),
    "tiled BigTIFF": encode_tiff(RGB, bigtiff=True, tile=(64, 64), byteorder=">"),
    "JPEG compression": encode_image(open_test_image(), "TIFF", compression="jpeg"),
    "tags that cause a libtiff warning": cv2.imencode(
        ".tif",
        np.dstack((RGB, np.full_like(GRAY, 255))),
        (cv2.IMWRITE_TIFF_COMPRESSION, PACKBITS_COMPRESSION),
    )[1].tobytes(),
}
# The keys are parts of the expected error messages.
UNSUPPORTED_TIFFS = {
    "camera RAW": create_camera_raw(),
    "camera RAW file,": encode_tiff(RGB, extratags=[(DNG_VERSION_TAG, "B", 4, (1, 4, 0, 0), True)]),
    "64-bit": encode_tiff(GRAY / 255),
    "LZMA": encode_tiff(RGB[:32, :32], compression="lzma"),
    "tiles and separate": encode_tiff(np.moveaxis(RGB, 2, 0), tile=(64, 64), **PLANAR_OPTIONS),
}


@pytest.mark.parametrize("name", SUPPORTED_TIFFS)
def test_supported_variant_gives_the_expected_eyes(locator, name):
    assert_eyes(locator.locate(SUPPORTED_TIFFS[name]))


@pytest.mark.parametrize("description", UNSUPPORTED_TIFFS)
def test_error_names_the_unsupported_variant(locator, description):
    with pytest.raises(errors.UnsupportedFormatError, match=description):
        locator.locate(UNSUPPORTED_TIFFS[description])


@pytest.mark.parametrize("compression", ["jpeg", "packbits", "tiff_lzw"])
def test_zeroed_data_is_rejected(locator, compression):
    tiff = encode_image(open_test_image(), "TIFF", compression=compression)
    offset = len(tiff) // 2
    with pytest.raises(errors.DamagedImageError):
        locator.locate(tiff[:offset] + bytes(512) + tiff[offset + 512 :])


def test_face_from_an_earlier_image_does_not_leak_into_the_next(locator):
    """Both images are small and of equal size, so the second reuses the first one's memory."""
    face_tiff = encode_tiff(RGB_16_BIT[:270, 60:330])
    no_face_rgb = np.asarray(open_test_image("coffee").resize((270, 270))).astype(np.uint16) * 257
    no_face_tiff = encode_tiff(np.moveaxis(no_face_rgb, 2, 0), compression="zlib", **PLANAR_OPTIONS)
    for _ in range(5):
        for _ in range(2):
            assert locator.locate(face_tiff).faces
        assert locator.locate(no_face_tiff).faces == []
