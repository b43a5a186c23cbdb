"""The interface that every format's decoder implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from numpy.typing import NDArray

from eyepoint.errors import UnsupportedFormatError
from eyepoint.inputs import Channels

FORMAT_NAMES = "JPEG, PNG, WebP, HEIC, AVIF, TIFF, BMP, GIF, PGM and PPM"
Strips = Iterator[NDArray[Any]]
"""Horizontal strips of an image, top first, as `imaging.pixels.convert_to_uint8` takes them."""


class Decoder(ABC):
    """The decoder of one file. The constructor parses the header and decodes no pixels.

    A damaged file may raise any exception, which `ImageFile` translates.
    """

    channel_order: ClassVar[Channels] = "rgb"
    downscale_factors: ClassVar[tuple[int, ...]] = (1,)
    """The factors by which the decoder can divide the width and height, in ascending order."""
    applies_orientation: ClassVar[bool] = False
    """True if the decoded pixels are already upright."""

    width: int
    height: int
    """The size of the decoded pixels at a downscale factor of 1."""
    orientation = 1
    """The EXIF orientation, from 1 to 8."""
    has_native_gray = False
    """True if `iter_strips` decodes directly to gray when `color` is False."""
    _icc_profile: bytes | None = None

    def __init__(self, data: bytes) -> None:
        self.data = data

    @property
    def memory_cost_pixels(self) -> int:
        """The memory that decoding needs, as an equivalent number of pixels."""
        return self.width * self.height

    @property
    def icc_profile(self) -> bytes | None:
        return self._icc_profile

    @abstractmethod
    def iter_strips(self, *, color: bool, downscale_factor: int) -> Strips:
        """Decode the pixels. `color` has an effect only if `has_native_gray` is True."""


def create_unsupported_error(description: str) -> UnsupportedFormatError:
    """Return the error for a file that `description` identifies, such as "a 12-bit JPEG"."""
    return UnsupportedFormatError(
        f"This is {description}, which we do not read. We read {FORMAT_NAMES}."
    )
