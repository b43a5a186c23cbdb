"""One test image, encoded in every supported format and in many variants."""

import zlib
from functools import cache, partial

import cv2
import numpy as np
from PIL import Image

from benchmarks.inputs import encode_image
from tests.support import open_test_image

FORMAT_NAMES = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP", "GIF", "PPM")
RGB_IMAGE = open_test_image().crop(
    (0, 0, 400, 304)
)  # It is not square, so a wrong rotation is detected.
GRAY_IMAGE = RGB_IMAGE.convert("L")
# These hold values from 0 to 255, which each variant scales to its bit depth.
GRAY_UINT16 = np.asarray(GRAY_IMAGE).astype(np.uint16)
BGR_UINT16 = np.asarray(RGB_IMAGE)[..., ::-1].astype(np.uint16)
PNG_IHDR_END_OFFSET = 33


@cache
def encode_sample(format_name):
    return encode_image(RGB_IMAGE, format_name)


@cache
def create_zlib_bomb():
    return zlib.compress(b"x" * 80_000_000)


def encode_with_opencv(suffix, array):
    return cv2.imencode(suffix, array)[1].tobytes()


def encode_animation(format_name):
    return encode_image(
        RGB_IMAGE, format_name, save_all=True, append_images=[RGB_IMAGE.rotate(180)]
    )


def create_png_with_chunk(chunk_type, payload, crc=None):
    crc = crc or zlib.crc32(chunk_type + payload)
    chunk = len(payload).to_bytes(4) + chunk_type + payload + crc.to_bytes(4)
    png = encode_sample("PNG")
    return png[:PNG_IHDR_END_OFFSET] + chunk + png[PNG_IHDR_END_OFFSET:]


def add_hot_pixel(array):
    array[9, 9] = 65535
    return array


FILE_FACTORIES = {
    **{name: partial(encode_sample, name) for name in FORMAT_NAMES},
    "progressive": lambda: encode_image(RGB_IMAGE, progressive=True),
    "CMYK": lambda: encode_image(RGB_IMAGE.convert("CMYK")),
    "CMYK TIFF": lambda: encode_image(RGB_IMAGE.convert("CMYK"), "TIFF", compression="tiff_lzw"),
    "MPO": lambda: encode_image(
        RGB_IMAGE, "MPO", save_all=True, append_images=[RGB_IMAGE.rotate(90)]
    ),
    "motion photo": lambda: (
        encode_image(RGB_IMAGE) + b"\0\0\0\x18ftypmp42" + bytes(range(256)) * 999
    ),
    "damaged EXIF": lambda: encode_image(RGB_IMAGE, exif=b"Exif\0\0II*\0\xff\xff\xff\x7fbroken"),
    "damaged EXIF in PNG": lambda: encode_image(RGB_IMAGE, "PNG", exif=b"Exif\0\0broken"),
    **{f"animated {name}": partial(encode_animation, name) for name in ("GIF", "WEBP", "PNG")},
    "oversized XMP": lambda: create_png_with_chunk(
        b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + create_zlib_bomb()
    ),
    "oversized ICC profile": lambda: create_png_with_chunk(
        b"iCCP", b"icc\0\0" + create_zlib_bomb()
    ),
    "wrong CRC on a comment": lambda: create_png_with_chunk(b"tEXt", b"Comment\0hello", crc=1),
    "hot pixel": lambda: encode_with_opencv(".png", add_hot_pixel(GRAY_UINT16 * 2)),
    "6-bit PGM": lambda: b"P5 # a note\n400 304 63\n" + (np.asarray(GRAY_IMAGE) // 4).tobytes(),
    "PGM": lambda: encode_image(GRAY_IMAGE, "PPM"),
    "palette": lambda: encode_image(RGB_IMAGE.quantize(), "PNG"),
    "alpha": lambda: encode_image(RGB_IMAGE.convert("RGBA"), "PNG"),
    "gray with alpha": lambda: encode_image(GRAY_IMAGE.convert("LA"), "PNG"),
    "16-bit PNG": lambda: encode_with_opencv(".png", GRAY_UINT16 * 257),
    "10 of 16 bits": lambda: encode_with_opencv(".png", GRAY_UINT16 * 4),
    "12 of 16 bits, PGM": lambda: encode_with_opencv(".pgm", GRAY_UINT16 * 16),
    "12 of 16 bits, color PNG": lambda: encode_with_opencv(".png", BGR_UINT16 * 16),
    "10 of 16 bits, color TIFF": lambda: encode_with_opencv(".tiff", BGR_UINT16 * 4),
    "12 of 16 bits, with alpha": lambda: encode_with_opencv(
        ".png", np.dstack((BGR_UINT16, np.full_like(GRAY_UINT16, 255))) * 16
    ),
    "Lab TIFF": lambda: encode_image(RGB_IMAGE.convert("LAB"), "TIFF"),
    "little-endian TIFF": lambda: encode_image(Image.fromarray(GRAY_UINT16 * 16), "TIFF"),
    "big-endian TIFF": lambda: encode_image(
        Image.fromarray((GRAY_UINT16 * 16).astype(">u2")), "TIFF"
    ),
    "10-bit HEIC": lambda: encode_image(Image.fromarray(GRAY_UINT16 * 257), "HEIF"),
}


@cache
def encode_variant(name):
    return FILE_FACTORIES[name]()
