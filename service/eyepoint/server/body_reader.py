"""Reads and decompresses a request's body, within the limits on its size and transfer rate."""

import asyncio
import zlib
from collections.abc import Iterator

from starlette.requests import Request

from eyepoint import errors
from eyepoint.server.admission import Reservation
from eyepoint.server.settings import MIN_BODY_BYTES_PER_SECOND
from eyepoint.server.uploads import RequestBody

_MAX_DECOMPRESSED_BLOCK_BYTES = 2**18  # So that the size limits can stop a decompression bomb.
_GZIP_OR_ZLIB_WBITS = zlib.MAX_WBITS | 32


async def read_body(
    request: Request, body: RequestBody, reservation: Reservation, timeout: float
) -> None:
    """Append the decompressed body of `request` to `body`.

    `reservation` grows as bytes arrive, so an idle upload reserves nothing. `timeout` is the
    number of seconds for which the upload may stall, or lag behind the minimum rate.
    """
    content_length = int(request.headers.get("content-length", 0))
    body.check_size(content_length)
    reservation.check_capacity(content_length)
    encoding = request.headers.get("content-encoding", "").lower()
    decompressor = None if encoding in ("", "identity") else _Decompressor(encoding)
    loop = asyncio.get_running_loop()
    start_time, received_bytes = loop.time(), 0
    try:
        async with asyncio.timeout(timeout) as deadline:
            while (message := await request.receive())["type"] == "http.request":
                chunk, is_last = message.get("body", b""), not message.get("more_body")
                received_bytes += len(chunk)
                body.check_size(received_bytes)
                if decompressor:
                    for block in decompressor.decompress_chunk(chunk, is_last=is_last):
                        reservation.set_size(body.append_chunk(block))
                        await asyncio.sleep(0)  # Yield to other requests between blocks.
                else:
                    reservation.set_size(body.append_chunk(chunk))
                if is_last:
                    return
                time_at_min_rate = start_time + received_bytes / MIN_BODY_BYTES_PER_SECOND
                deadline.reschedule(min(loop.time(), time_at_min_rate) + timeout)
    except zlib.error:
        detail = "The body is cut off, or is not what Content-Encoding says."
        raise errors.MalformedRequestError(detail) from None
    except TimeoutError:
        raise errors.BodyTimeoutError(
            f"The body stalled for {timeout:g} s (EYEPOINT_BODY_TIMEOUT), or came slower than "
            f"{MIN_BODY_BYTES_PER_SECOND} bytes a second."
        ) from None
    raise errors.AbandonedError("The client disconnected.")


class _Decompressor:
    def __init__(self, encoding: str) -> None:
        if encoding not in ("gzip", "x-gzip", "deflate"):
            raise errors.UnsupportedFormatError("Content-Encoding must be gzip or deflate, if set.")
        self._stream = zlib.decompressobj(_GZIP_OR_ZLIB_WBITS)

    def decompress_chunk(self, chunk: bytes, *, is_last: bool) -> Iterator[bytes]:
        while chunk:
            if self._stream.eof:  # gzip allows concatenated members.
                self._stream = zlib.decompressobj(_GZIP_OR_ZLIB_WBITS)
            yield self._stream.decompress(chunk, _MAX_DECOMPRESSED_BLOCK_BYTES)
            chunk = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
        if is_last and not self._stream.eof:
            raise zlib.error("The stream is truncated.")
