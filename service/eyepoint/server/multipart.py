"""Parses multipart bodies in memory, because Starlette's parser spools uploads to disk."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from email.message import Message
from email.utils import collapse_rfc2231_value
from functools import cached_property

from python_multipart.multipart import MultipartParser, parse_options_header

from eyepoint.decoding.formats import has_image_signature
from eyepoint.errors import InvalidParameterError, MalformedRequestError, ProblemError
from eyepoint.options import Options

_MAX_TEXT_FIELDS = 32
_IMAGE_FIELD_NAMES = frozenset(("image", "images", "file", "files"))
_SNIFF_BYTES = 256
_BINARY_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


@dataclass
class _Part:
    headers: list[tuple[bytearray, bytearray]] = field(default_factory=list)
    chunks: list[bytes] = field(default_factory=list)
    field_name: str = ""
    filename: str | None = None

    def parse_disposition(self) -> None:
        """Set `field_name` and `filename` from the Content-Disposition header."""
        headers = {bytes(name).lower(): bytes(value) for name, value in self.headers}
        disposition = headers.get(b"content-disposition", b"")
        parameters = parse_options_header(disposition)[1]
        names = {key.lower(): value.decode(errors="replace") for key, value in parameters.items()}
        self.field_name = names.get(b"name", "")
        self.filename = _parse_extended_filename(disposition) or names.get(b"filename")

    @cached_property
    def prefix(self) -> bytes:
        return b"".join(chunk[:_SNIFF_BYTES] for chunk in self.chunks[:_SNIFF_BYTES])

    def pop_content(self) -> bytes:
        chunks, self.chunks = self.chunks, []
        return b"".join(chunks)


def extract_files(
    chunks: list[bytes],
    boundary: bytes,
    max_files: int,
    create_count_error: Callable[[], ProblemError],
) -> list[tuple[str | None, bytes]]:
    """Consume `chunks`, and return the filename and content of each part that is a file."""
    try:
        parts = _parse_parts(chunks, boundary, max_files + _MAX_TEXT_FIELDS, create_count_error)
    except ValueError:
        raise MalformedRequestError(
            "The multipart body is broken or cut off, or its Content-Type lacks the boundary."
        ) from None
    for part in parts:
        if part.filename is None and part.field_name in Options.model_fields:
            raise InvalidParameterError(
                f"Send {part.field_name} in the query string, not as a form field."
            )
    return [(part.filename or None, part.pop_content()) for part in _select_file_parts(parts)]


def _select_file_parts(parts: list[_Part]) -> list[_Part]:
    """Separate files from other form fields, although clients often send no filename.

    A part that shares its field name with an image is a file even if it is unreadable, so that
    the entries of a batch keep their indices.
    """
    parts = [part for part in parts if part.filename or part.chunks]
    has_filenames = any(part.filename for part in parts)
    image_fields = _IMAGE_FIELD_NAMES | {
        part.field_name
        for part in parts
        if part.filename is None and has_image_signature(part.prefix)
    }
    files = [
        part
        for part in parts
        if part.filename is not None
        or part.field_name in image_fields
        or (not has_filenames and _BINARY_BYTE.search(part.prefix))
    ]
    if files or not parts:
        return files
    # Every part is text. The decoder's error for the longest one names its type, such as base64.
    longest = max(parts, key=lambda part: sum(map(len, part.chunks)))
    return [part for part in parts if part.field_name == longest.field_name]


def _parse_extended_filename(disposition: bytes) -> str | None:
    """Return RFC 5987's `filename*=`, which .NET sends and `parse_options_header` drops."""
    if b"*" not in disposition:
        return None
    message = Message()
    message["Content-Disposition"] = disposition.decode(errors="replace")
    for key, value in message.get_params([], "Content-Disposition"):
        if key == "filename" and isinstance(value, tuple):
            return collapse_rfc2231_value(value).encode(errors="replace").decode()
    return None


def _parse_parts(
    chunks: list[bytes],
    boundary: bytes,
    max_parts: int,
    create_count_error: Callable[[], ProblemError],
) -> list[_Part]:
    parts: list[_Part] = []
    end_markers = []

    def start_part() -> None:
        if len(parts) == max_parts:
            raise create_count_error()
        parts.append(_Part())

    parser = MultipartParser(
        boundary,
        {
            "on_part_begin": start_part,
            "on_header_begin": lambda: parts[-1].headers.append((bytearray(), bytearray())),
            "on_header_field": lambda data, i, j: parts[-1].headers[-1][0].extend(data[i:j]),
            "on_header_value": lambda data, i, j: parts[-1].headers[-1][1].extend(data[i:j]),
            "on_headers_finished": lambda: parts[-1].parse_disposition(),
            "on_part_data": lambda data, i, j: parts[-1].chunks.append(data[i:j]),
            "on_end": lambda: end_markers.append(True),
        },
    )
    chunks.reverse()
    while chunks:  # Popping frees each chunk as soon as it has been parsed.
        parser.write(chunks.pop())
    if not (boundary and end_markers):
        raise ValueError("The closing boundary is missing.")
    return parts
