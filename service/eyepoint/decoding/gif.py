"""GIF decoding with libvips."""

import pyvips

from eyepoint.decoding.vips import LOADER_OPTIONS, VipsDecoder


class GifDecoder(VipsDecoder):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._read_size()

    def _open_image(self) -> pyvips.Image:
        return pyvips.Image.gifload_buffer(self.data, **LOADER_OPTIONS)
