"""Aligned face crops. `eyepoint align`, `POST /align` and `align` all use `Aligner`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from eyepoint.alignment.crops import ColorImage, convert_to_srgb, warp_crop
from eyepoint.alignment.presets import PRESETS
from eyepoint.decoding import ImageFile
from eyepoint.imaging.geometry import AffineTransform
from eyepoint.imaging.pixels import convert_to_uint8, validate_image_array
from eyepoint.inputs import Channels, Image, read_image_bytes
from eyepoint.options import MAX_PIXELS, CropFormat, CropOptions, PresetName, check_pixel_count
from eyepoint.results import Face

# Beyond these angles, a 2D transform cannot map the landmarks near their template positions.
_MAX_YAW_DEGREES = 40
_MAX_PITCH_DEGREES = 35
# Beyond these limits, the crop has too little detail.
_MIN_EYE_DISTANCE_PIXELS = 24
_MAX_UPSCALE_FACTOR = 8

_TRANSFORM_DECIMALS = 8
_JPEG_QUALITY = 95
_ENCODER_PARAMETERS: dict[CropFormat, tuple[int, ...]] = {
    # Photographs have few repeated byte sequences, so searching for matches would gain little.
    "png": (cv2.IMWRITE_PNG_STRATEGY, cv2.IMWRITE_PNG_STRATEGY_HUFFMAN_ONLY),
    "jpeg": (
        *(cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY),
        *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
    ),
}


class Transform(NamedTuple):
    """Maps the point (x, y) of the upright image to (ax + by + c, dx + ey + f) in the crop."""

    a: float
    b: float
    c: float
    d: float
    e: float
    f: float


class Aligner:
    """Crops faces to `size` x `size` pixels, positioned by `preset`, which has a default size."""

    def __init__(self, preset: PresetName = "eyes", size: int | None = None) -> None:
        options = CropOptions.parse_values({"preset": preset, "size": size})
        self._preset = PRESETS[options.preset]
        self.size = options.size or self._preset.default_size

    def transform(self, face: Face) -> Transform:
        """Return the affine transform from the upright image to the crop of `face`."""
        coefficients = self._compute_crop_to_image(face).compute_inverse().coefficients
        return Transform(*(round(value, _TRANSFORM_DECIMALS) for value in coefficients))

    def flaw(self, face: Face) -> str | None:
        """Return the reason why the pose or size of `face` gives a low-quality crop, or None."""
        for name, degrees, max_degrees in (
            ("yaw", face.yaw, _MAX_YAW_DEGREES),
            ("pitch", face.pitch, _MAX_PITCH_DEGREES),
        ):
            if degrees is not None and abs(degrees) > max_degrees:
                return f"too turned: {name} is {degrees:g} degrees, and the limit is {max_degrees}"
        if face.eye_distance < _MIN_EYE_DISTANCE_PIXELS:
            return (
                f"too small: eye_distance is {face.eye_distance:g} px, "
                f"and the minimum is {_MIN_EYE_DISTANCE_PIXELS}"
            )
        upscale_factor = 1 / abs(self._compute_crop_to_image(face).x_basis)
        if upscale_factor > _MAX_UPSCALE_FACTOR:
            return (
                f"too small: size {self.size} would upscale the face {upscale_factor:.1f} times, "
                f"and the limit is {_MAX_UPSCALE_FACTOR}"
            )
        return None

    def iter_file_crops(self, file: ImageFile, faces: Sequence[Face]) -> Iterator[ColorImage]:
        """Yield a (size, size, 3) sRGB crop for each of `faces`, decoding `file` only once."""
        if not faces:
            return
        # These map each crop to the stored pixels, to which no EXIF orientation has been applied.
        transforms = [
            self._compute_crop_to_image(face).compose_transform(file.upright_to_stored)
            for face in faces
        ]
        image = file.decode_color()
        for transform in transforms:
            crop = warp_crop(image, transform, self.size, self._preset.padding)
            yield convert_to_srgb(crop, file.icc_profile)

    def crop_array(self, array: NDArray[Any], face: Face) -> ColorImage:
        """Return a (size, size, 3) crop of `face`, in the channel order of `array`."""
        # Declaring the array as RGB leaves its channels in their order, even if it is BGR.
        validate_image_array(array, "rgb")
        image = convert_to_uint8([array], "rgb", color=True)
        return warp_crop(image, self._compute_crop_to_image(face), self.size, self._preset.padding)

    def _compute_crop_to_image(self, face: Face) -> AffineTransform:
        return self._preset.compute_square(face).to_transform(self.size)


def align(
    image: Image,
    face: Face,
    preset: PresetName = "eyes",
    size: int | None = None,
    *,
    channels: Channels | None = None,
    max_pixels: int = MAX_PIXELS,
) -> ColorImage:
    """Return the crop of `face`, which was located in `image`, as a (size, size, 3) uint8 array.

    The crop of an array has that array's channel order. The crop of a file has the order
    `channels`, which is RGB by default.
    """
    aligner = Aligner(preset, size)
    if isinstance(image, np.ndarray):
        return aligner.crop_array(image, face)
    file = ImageFile(read_image_bytes(image))
    check_pixel_count(file.width, file.height, max_pixels)
    (crop,) = aligner.iter_file_crops(file, [face])
    return crop[..., ::-1].copy() if channels == "bgr" else crop


def encode_crop(rgb: ColorImage, file_format: CropFormat) -> bytes:
    """Encode the crop `rgb` as a PNG or JPEG file without metadata."""
    bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    _, buffer = cv2.imencode(f".{file_format}", bgr, _ENCODER_PARAMETERS[file_format])
    return buffer.tobytes()
