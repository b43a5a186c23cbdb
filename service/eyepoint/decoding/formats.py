"""Detection of a file's format from the signature in its first bytes."""

import re
from collections.abc import Callable
from typing import NamedTuple

from eyepoint.decoding import png
from eyepoint.decoding.base import FORMAT_NAMES, Decoder, create_unsupported_error
from eyepoint.decoding.bmp import BmpDecoder
from eyepoint.decoding.gif import GifDecoder
from eyepoint.decoding.heif import create_heif_decoder
from eyepoint.decoding.jpeg import JpegDecoder
from eyepoint.decoding.opencv import NetpbmDecoder, WebPDecoder
from eyepoint.decoding.tiff import TiffDecoder
from eyepoint.errors import UnsupportedFormatError

_PREFIX_BYTES = 256


class ImageFormat(NamedTuple):
    name: str
    create_decoder: Callable[[bytes], Decoder]


def _compile_regex(pattern: bytes) -> re.Pattern[bytes]:
    return re.compile(pattern, re.DOTALL)


# In both tables, the first signature that matches applies.
_SUPPORTED_FORMATS = {
    # An SOI marker, followed by any marker except SOF55, which starts a JPEG-LS frame.
    _compile_regex(rb"\xff\xd8\xff(?!\xf7)"): ImageFormat("JPEG", JpegDecoder),
    _compile_regex(re.escape(png.SIGNATURE)): ImageFormat("PNG", png.PngDecoder),
    _compile_regex(rb"RIFF....WEBP"): ImageFormat("WebP", WebPDecoder),
    # An ftyp box with one of these four-byte brands as its major brand or a compatible brand.
    _compile_regex(rb"....ftyp(....){0,12}(avif|avis)"): ImageFormat("AVIF", create_heif_decoder),
    _compile_regex(rb"....ftyp(....){0,12}(hei.|hev[cxms]|mif.|msf1)"): ImageFormat(
        "HEIC", create_heif_decoder
    ),
    # The byte order, then 42 (TIFF) or 43 (BigTIFF). Canon's CR2 has the same header, then "CR".
    _compile_regex(rb"(II[*+]\0|MM\0[*+])(?!....CR\x02)"): ImageFormat("TIFF", TiffDecoder),
    # Text may also start with "BM", so the DIB header size at offset 14 must be less than 256.
    _compile_regex(rb"BM.{12}.\0\0\0"): ImageFormat("BMP", BmpDecoder),
    _compile_regex(rb"GIF8[79]a"): ImageFormat("GIF", GifDecoder),
    _compile_regex(rb"P[1-6]\s+[#\d]"): ImageFormat("PGM or PPM", NetpbmDecoder),
}
# These are recognized only so that the error message can name them.
_UNSUPPORTED_DESCRIPTIONS = {
    # Canon CR2 and CR3, Fujifilm RAF, Olympus ORF, Panasonic RW2 and Sigma X3F.
    _compile_regex(
        rb"II\*\0....CR|....ftypcrx |FUJIFILMCCD|IIR[OS]|MMOR|IIU\0|FOVb"
    ): "a camera RAW file",
    # MP4 or QuickTime, Matroska or WebM, and AVI.
    _compile_regex(rb"....(ftyp|moov|mdat|wide)|\x1aE\xdf\xa3|RIFF....AVI "): "a video",
    _compile_regex(rb"\xff\x0a|....JXL "): "a JPEG XL image",
    _compile_regex(rb"....jP  |\xffO\xffQ"): "a JPEG 2000 image",
    _compile_regex(rb"\xff\xd8\xff\xf7"): "a JPEG-LS image",
    _compile_regex(rb"II\xbc"): "a JPEG XR image",
    _compile_regex(rb"8BPS"): "a Photoshop file",
    _compile_regex(rb"gimp xcf"): "a GIMP file",
    _compile_regex(rb"v/1\x01"): "an OpenEXR image",
    _compile_regex(rb"#\?(RADIANCE|RGBE)"): "a Radiance HDR image",
    _compile_regex(rb"P[7Ff]\s"): "a PAM or PFM image",
    _compile_regex(rb"qoif"): "a QOI image",
    _compile_regex(rb"\0\0\x01\0[^\0]\0|icns"): "an icon file",
    _compile_regex(rb".{128}DICM"): "a DICOM file",
    _compile_regex(rb"%PDF"): "a PDF document",
    _compile_regex(rb"%!PS|\xc5\xd0\xd3\xc6"): "a PostScript file",
    # Markup may start with a byte order mark of up to three bytes.
    _compile_regex(rb"(?i).{0,3}\s*<(!doctype html|html)"): "a web page",
    _compile_regex(rb".{0,3}\s*<(.*<)?svg"): "an SVG drawing",
    _compile_regex(rb"\x1f\x8b"): "a gzip file",
    _compile_regex(rb"PK\x03\x04"): "a ZIP archive",
    # A data URL, or the base64 encoding of the JPEG or PNG signature.
    _compile_regex(rb"data:|/9j/|iVBORw0"): "base64 text",
    _compile_regex(rb'\s*\{\s*"'): "JSON text",
}


def detect_format(data: bytes) -> ImageFormat:
    """Return the format of the file `data`, or raise `UnsupportedFormatError`."""
    prefix = data[:_PREFIX_BYTES]
    for signature, image_format in _SUPPORTED_FORMATS.items():
        if signature.match(prefix):
            return image_format
    for signature, description in _UNSUPPORTED_DESCRIPTIONS.items():
        if signature.match(prefix):
            raise create_unsupported_error(description)
    raise UnsupportedFormatError(
        f"This is not an image format that we read. We read {FORMAT_NAMES}."
    )


def has_image_signature(prefix: bytes) -> bool:
    """Return True if `prefix`, the first bytes of a file, has a supported format's signature."""
    return any(signature.match(prefix) for signature in _SUPPORTED_FORMATS)
