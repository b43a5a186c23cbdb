"""Benchmark inputs, generated from the public-domain images in tests/photos."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import pillow_heif
from PIL import Image, ImageOps

PORTRAIT_NAMES = ("astronaut", "grace_hopper")
NO_FACE_NAMES = ("coffee", "cat")
_IMAGE_DIRECTORY = Path(__file__).parent.parent / "tests" / "photos"
_NOISE_STD_GRAY_LEVELS = 3.0
_JPEG_QUALITY = 90
_CROP_CENTERING = (0.5, 0.15)  # Near the top, so that a wide crop keeps the face.
_ASTRONAUT_SIDE_PIXELS = 512
_ASTRONAUT_EYE_DISTANCE_PIXELS = 43
_ASTRONAUT_FACE_BOX = (145, 40, 305, 200)  # Left, top, right and bottom, in pixels.
_TEXTURE_BLOB_PIXELS = 4

pillow_heif.register_heif_opener()


def load_test_image(
    name: str, width: int, height: int, noise_std: float = _NOISE_STD_GRAY_LEVELS
) -> Image.Image:
    """Load the test image `name` as RGB, cropped and resized to `width` x `height`.

    Gaussian noise with a standard deviation of `noise_std` gray levels simulates a sensor, so that
    an upscaled image is as slow to decode as a real one.
    """
    with Image.open(_IMAGE_DIRECTORY / f"{name}.jpg") as file:
        image = ImageOps.fit(file.convert("RGB"), (width, height), centering=_CROP_CENTERING)
    return _add_noise(image, noise_std) if noise_std else image


def create_small_face_image(width: int, height: int, eye_distance: int) -> Image.Image:
    """Return an image with one face, whose eyes are at a third of its height."""
    side = round(_ASTRONAUT_SIDE_PIXELS * eye_distance / _ASTRONAUT_EYE_DISTANCE_PIXELS)
    eye_offset = side // 5
    image = load_test_image("coffee", width, height, 0)
    image.paste(load_test_image("astronaut", side, side, 0), (width // 4, height // 3 - eye_offset))
    return _add_noise(image, _NOISE_STD_GRAY_LEVELS)


def _add_noise(image: Image.Image, noise_std: float) -> Image.Image:
    shape = image.height, image.width, 1
    noise = np.random.default_rng(0).standard_normal(shape, np.float32) * noise_std
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def create_face_grid(columns: int, rows: int) -> Image.Image:
    """Return a grid of 160x160 cells, each with a face whose eye distance is 43 pixels."""
    portrait = load_test_image("astronaut", _ASTRONAUT_SIDE_PIXELS, _ASTRONAUT_SIDE_PIXELS, 0)
    face = np.asarray(portrait.crop(_ASTRONAUT_FACE_BOX))
    return Image.fromarray(np.tile(face, (rows, columns, 1)))


def create_texture(width: int, height: int) -> Image.Image:
    """Return eye-sized random blobs, like foliage or gravel, with many proposals and no face."""
    shape = height // _TEXTURE_BLOB_PIXELS, width // _TEXTURE_BLOB_PIXELS
    blobs = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    return Image.fromarray(blobs).resize((width, height), Image.Resampling.BICUBIC)


def encode_image(image: Image.Image, image_format: str = "JPEG", **options: Any) -> bytes:
    """Return `image` as the bytes of a file. `options` are those of Pillow's `Image.save`."""
    defaults = {"quality": _JPEG_QUALITY} if image_format == "JPEG" else {}
    file = io.BytesIO()
    image.save(file, image_format, **(defaults | options))
    return file.getvalue()


def create_jpegs(width: int, height: int, names: tuple[str, ...] = PORTRAIT_NAMES) -> list[bytes]:
    """Return a JPEG file of `width` x `height` for each test image in `names`."""
    return [encode_image(load_test_image(name, width, height)) for name in names]


def build_multipart_body(images: list[bytes]) -> tuple[bytes, str]:
    """Return a multipart request body and its content type."""
    request = httpx.Request("POST", "/", files=[("images", image) for image in images])
    return request.read(), request.headers["content-type"]


def build_json_body(image: bytes) -> bytes:
    return json.dumps({"image": base64.b64encode(image).decode()}).encode()
