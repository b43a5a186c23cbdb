"""BMP decoding with Pillow."""

import io

import numpy as np
from PIL.BmpImagePlugin import BmpImageFile

from eyepoint.decoding.base import Decoder, Strips, create_unsupported_error
from eyepoint.runtime.cancellation import raise_if_cancelled


class _CancellableBytesIO(io.BytesIO):
    """A stream that checks for cancellation on every read.

    Pillow decodes a run-length encoded BMP in a Python loop, which can take many seconds.
    """

    def read(self, size: int | None = -1) -> bytes:
        raise_if_cancelled()
        return super().read(size)


class BmpDecoder(Decoder):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.width, self.height = self._open_image().size

    def iter_strips(self, *, color: bool, downscale_factor: int) -> Strips:
        image = self._open_image()
        yield np.asarray(image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGB"))

    def _open_image(self) -> BmpImageFile:
        # `Image.open` would enforce `Image.MAX_IMAGE_PIXELS`, which is the host program's setting.
        try:
            return BmpImageFile(_CancellableBytesIO(self.data))
        except OSError as error:
            if str(error).startswith("Unsupported BMP"):
                description = "a BMP with an unusual header, depth or compression"
                raise create_unsupported_error(description) from None
            raise
