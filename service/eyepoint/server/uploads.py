"""Extracts encoded images from raw, JSON and multipart request bodies."""

import codecs
from typing import NamedTuple

import pybase64
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from python_multipart.multipart import parse_options_header

from eyepoint import errors
from eyepoint.server.multipart import extract_files
from eyepoint.server.settings import Settings

_JSON, _MULTIPART = b"application/json", b"multipart/form-data"
_MAX_BASE64_EXPANSION = 1.5  # Four thirds, plus line breaks and escaped slashes.
_OVERHEAD_BYTES_PER_IMAGE = 2048  # For its name and part headers.
_MAX_JSON_VALUES_PER_IMAGE = 16
_MIN_CHUNK_BYTES = 4096  # Smaller chunks are joined, to limit the overhead of their objects.
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class LocateRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    image: str = Field(description="Base64, or a data URL.")


class NamedImage(LocateRequest):
    name: str | None = None


class BatchRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    images: list[str | NamedImage]


class Upload(NamedTuple):
    name: str | None
    content: bytes | str
    """The image file, or its base64 encoding."""


class RequestBody:
    """A body and its size limits. Call the `extract_` and `decode_` methods off the event loop."""

    def __init__(self, content_type: str | None, settings: Settings, *, is_batch: bool) -> None:
        media_type, parameters = parse_options_header(content_type)
        self._media_type, self._boundary = media_type.lower(), parameters.get(b"boundary", b"")
        self._settings, self._is_batch = settings, is_batch
        self._chunks: list[bytes] = []
        self._byte_count = 0
        self._max_images = settings.max_batch_images if is_batch else 1
        # This limit includes the encoding's overhead. The exact ones apply after decoding.
        self._max_bytes = settings.max_batch_bytes if is_batch else settings.max_image_bytes
        if self._media_type == _JSON:
            self._max_bytes = int(self._max_bytes * _MAX_BASE64_EXPANSION)
        if self._media_type in (_JSON, _MULTIPART):
            self._max_bytes += (self._max_images + 8) * _OVERHEAD_BYTES_PER_IMAGE

    def check_size(self, byte_count: int) -> None:
        if byte_count > self._max_bytes:
            raise self._create_size_error(is_batch=self._is_batch)

    def append_chunk(self, chunk: bytes) -> int:
        """Add `chunk` to the body, and return the body's size in bytes."""
        self._byte_count += len(chunk)
        self.check_size(self._byte_count)
        if self._chunks and len(self._chunks[-1]) < _MIN_CHUNK_BYTES:
            chunk = self._chunks.pop() + chunk
        self._chunks.append(chunk)
        return self._byte_count

    def close(self) -> None:
        """Free the chunks that have not been extracted."""
        self._chunks.clear()

    def extract_uploads(self) -> list[Upload]:
        """Consume the body, and return at least one upload."""
        if not self._byte_count:
            raise errors.NoImageError("The request has no body. Send an image.")
        if self._media_type == _MULTIPART:
            files = extract_files(
                self._chunks, self._boundary, self._max_images, self._create_count_error
            )
            uploads = [Upload(*file) for file in files]
        elif self._media_type == _JSON:
            uploads = self._parse_json(self._join_chunks().removeprefix(codecs.BOM_UTF8))
        elif self._is_batch:
            raise errors.MalformedRequestError(
                "Send a batch as multipart/form-data or application/json."
            )
        else:
            uploads = [Upload(None, self._join_chunks())]
        if not uploads:
            raise errors.NoImageError("The request holds no image.")
        if len(uploads) > self._max_images:
            raise self._create_count_error()
        if self._is_batch and sum(map(_get_decoded_size, uploads)) > self._settings.max_batch_bytes:
            raise self._create_size_error(is_batch=True)
        return uploads

    def extract_image(self) -> bytes:
        """Consume a body that is not a batch, and return its image file."""
        return self.decode_upload(self.extract_uploads()[0])

    def decode_upload(self, upload: Upload) -> bytes:
        content = upload.content
        data = content if isinstance(content, bytes) else _decode_base64(content)
        if len(data) > self._settings.max_image_bytes:
            raise self._create_size_error(is_batch=False)
        return data

    def _join_chunks(self) -> bytes:
        content = b"".join(self._chunks)
        self._chunks.clear()
        return content

    def _parse_json(self, content: bytes) -> list[Upload]:
        # Parsing millions of small values would use many times the body's size in memory.
        if content.count(b",") > _MAX_JSON_VALUES_PER_IMAGE * self._max_images:
            raise self._create_count_error()
        try:
            if not self._is_batch:
                return [Upload(None, LocateRequest.model_validate_json(content).image)]
            images = BatchRequest.model_validate_json(content).images
        except ValidationError as error:
            raise self._translate_json_error(error) from None
        return [
            Upload(None, image) if isinstance(image, str) else Upload(image.name, image.image)
            for image in images
        ]

    def _translate_json_error(self, error: ValidationError) -> errors.ProblemError:
        schema = '{"images": ["<base64>", ...]}' if self._is_batch else '{"image": "<base64>"}'
        details = error.errors(include_input=False)
        if details[0]["type"] == "json_invalid":
            return errors.MalformedRequestError("The body is not valid JSON.")
        if any(detail["type"] == "missing" and len(detail["loc"]) == 1 for detail in details):
            return errors.NoImageError(f"The JSON holds no image. Send {schema}.")
        return errors.MalformedRequestError(
            f"The JSON must be {schema}. Options go in the query string."
        )

    def _create_count_error(self) -> errors.ProblemError:
        if not self._is_batch:
            return errors.MalformedRequestError(
                "This route takes one image. Send several to /batch."
            )
        return errors.BatchTooLargeError(
            f"The batch has over {self._max_images} images (EYEPOINT_MAX_BATCH_IMAGES)."
        )

    def _create_size_error(self, *, is_batch: bool) -> errors.ProblemError:
        if is_batch:
            limit = f"{self._settings.max_batch_bytes:,} bytes (EYEPOINT_MAX_BATCH_BYTES)"
            return errors.BatchTooLargeError(f"The batch is over {limit}.")
        limit = f"{self._settings.max_image_bytes:,} bytes (EYEPOINT_MAX_IMAGE_BYTES)"
        return errors.ImageTooLargeError(f"The image is over {limit}.")


def _get_decoded_size(upload: Upload) -> int:
    """Return the size of the image file in bytes, without decoding its base64."""
    content = upload.content
    if isinstance(content, bytes):
        return len(content)
    padding_length = content[-4:].count("=") + content.count("\n") + content.count("\r")
    return (len(content) - content.find(",", 0, 256) - 1 - padding_length) * 3 // 4


def _decode_base64(text: str) -> bytes:
    """Decode either alphabet, with or without a data URL prefix, line breaks or padding."""
    start = text.find(",", 0, 256) + 1 if text.lstrip()[:5].lower() == "data:" else 0
    encoded = text[start:].encode().translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return pybase64.b64decode(encoded + b"=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise errors.MalformedRequestError(
            "The image is not base64 or a data URL. The service fetches no URL and opens no path."
        ) from None
