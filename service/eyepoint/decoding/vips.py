"""Decoding with libvips in strips, which bounds memory use and allows cancellation."""

from abc import abstractmethod
from typing import Any

import numpy as np
import pyvips
from numpy.typing import NDArray

from eyepoint.decoding.base import Decoder, Strips
from eyepoint.runtime.cancellation import raise_if_cancelled
from eyepoint.runtime.vips import clear_vips_cache_on_exit

LOADER_OPTIONS = {"access": "sequential", "fail_on": "error"}
"""These make a loader buffer few rows, and raise an error instead of filling in damaged pixels."""

# A strip of this size stays in the CPU cache until it is converted to gray.
_STRIP_PIXELS = 2**17
_DTYPES_BY_BAND_FORMAT = {
    "uchar": np.uint8,
    "char": np.int8,
    "ushort": np.uint16,
    "short": np.int16,
    "uint": np.uint32,
    "int": np.int32,
    "float": np.float32,
    "double": np.float64,
}
_ICC_PROFILE_FIELD = "icc-profile-data"


class VipsDecoder(Decoder):
    @abstractmethod
    def _open_image(self) -> pyvips.Image:
        """Open the file with this format's loader, so that its content cannot select another."""

    @property
    def icc_profile(self) -> bytes | None:
        with clear_vips_cache_on_exit():
            return get_icc_profile(self._open_image())

    def iter_strips(self, *, color: bool, downscale_factor: int) -> Strips:
        with clear_vips_cache_on_exit():
            image = self._open_image()
            # A region is computed on the calling thread, so libvips starts no threads.
            region = pyvips.Region.new(image)
            strip_height = max(_STRIP_PIXELS // image.width, 1)
            for top in range(0, image.height, strip_height):
                raise_if_cancelled()
                buffer = region.fetch(0, top, image.width, min(strip_height, image.height - top))
                strip: NDArray[Any] = np.frombuffer(buffer, _DTYPES_BY_BAND_FORMAT[image.format])
                yield strip.reshape(-1, image.width, image.bands)

    def _read_size(self) -> None:
        with clear_vips_cache_on_exit():
            image = self._open_image()
            self.width, self.height = image.width, image.height


def get_icc_profile(image: pyvips.Image) -> bytes | None:
    if _ICC_PROFILE_FIELD not in image.get_fields():
        return None
    return bytes(image.get(_ICC_PROFILE_FIELD))
