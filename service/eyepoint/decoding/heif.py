"""HEIC decoding with pillow-heif, and AVIF decoding with libvips.

Each library bundles a libheif that has only one of the two codecs.
"""

import numpy as np
import pillow_heif
import pyvips

from eyepoint.decoding.base import Decoder, Strips, create_unsupported_error
from eyepoint.decoding.isobmff import HeifContainer
from eyepoint.decoding.vips import LOADER_OPTIONS, VipsDecoder


def create_heif_decoder(data: bytes) -> Decoder:
    """Choose the decoder by the file's codec configuration: hvcC is HEVC, and av1C is AV1."""
    container = HeifContainer(data)
    for box_type, decoder_class in ((b"hvcC", HeicDecoder), (b"av1C", AvifDecoder)):
        if container.has_property(box_type):
            decoder: Decoder = decoder_class(data)
            decoder.orientation = container.orientation
            return decoder
    raise create_unsupported_error("a HEIF file that is neither HEIC nor AVIF")


class HeicDecoder(Decoder):
    applies_orientation = True

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        header = pillow_heif.open_heif(data)
        self.width, self.height = header.size
        self._icc_profile = header.info.get("icc_profile")

    def iter_strips(self, *, color: bool, downscale_factor: int) -> Strips:
        yield np.asarray(pillow_heif.open_heif(self.data))


class AvifDecoder(VipsDecoder):
    applies_orientation = True

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._read_size()

    def _open_image(self) -> pyvips.Image:
        return pyvips.Image.heifload_buffer(self.data, **LOADER_OPTIONS)
