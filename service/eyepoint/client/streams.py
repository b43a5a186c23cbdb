"""Clients of the `/stream` WebSocket. Their `update` calls a `Tracker` that the service holds."""

import asyncio
import contextlib
import json
from collections.abc import Iterator

from pydantic import ValidationError
from websockets import CloseCode, ConnectionClosed, InvalidStatus, WebSocketException
from websockets.asyncio.client import ClientConnection as AsyncConnection
from websockets.sync.client import ClientConnection

from eyepoint import errors
from eyepoint.client.batching import serialize_image
from eyepoint.inputs import Channels, Image
from eyepoint.options import validate_timestamp
from eyepoint.results import FrameResult, Problem


class Stream:
    """The open WebSocket that `Client.stream` yields."""

    def __init__(self, connection: ClientConnection, timeout_seconds: float | None) -> None:
        self._connection = connection
        self._timeout_seconds = timeout_seconds

    def update(
        self, image: Image, time: float | None = None, *, channels: Channels | None = None
    ) -> FrameResult:
        """Send the next frame, and return its result. The arguments are those of `Tracker.update`.

        An invalid image raises an error, but the stream remains usable.
        """
        messages = _build_frame_messages(image, time, channels)
        with translate_websocket_errors():
            try:
                for message in messages:
                    self._connection.send(message)
                response = self._connection.recv(self._timeout_seconds)
            except BaseException:
                # If the connection stayed open, the next frame would receive this one's response.
                self._connection.close()
                raise
        return _parse_frame_result(response)


class AsyncStream:
    """The asyncio equivalent of `Stream`. Concurrent calls to `update` run sequentially."""

    def __init__(self, connection: AsyncConnection, timeout_seconds: float | None) -> None:
        self._connection = connection
        self._timeout_seconds = timeout_seconds
        self._update_lock = asyncio.Lock()

    async def update(
        self, image: Image, time: float | None = None, *, channels: Channels | None = None
    ) -> FrameResult:
        async with self._update_lock:
            messages = await asyncio.to_thread(_build_frame_messages, image, time, channels)
            with translate_websocket_errors():
                try:
                    async with asyncio.timeout(self._timeout_seconds):
                        for message in messages:
                            await self._connection.send(message)
                        response = await self._connection.recv()
                except BaseException:
                    self._connection.transport.abort()
                    raise
        return _parse_frame_result(response)


@contextlib.contextmanager
def translate_websocket_errors() -> Iterator[None]:
    """Convert the exceptions of websockets and of the operating system to `EyepointError`s."""
    try:
        yield
    except InvalidStatus as error:
        description = f"The handshake response with status {error.response.status_code}"
        raise _parse_error(bytes(error.response.body), description) from None
    except ConnectionClosed as error:
        if error.rcvd and error.rcvd.code == CloseCode.MESSAGE_TOO_BIG:
            raise errors.ImageTooLargeError(
                "The frame exceeds EYEPOINT_MAX_MESSAGE_BYTES, so the service closed the stream."
            ) from None
        raise errors.TransportError(f"The stream is closed ({error}).") from error
    except (OSError, WebSocketException) as error:
        cause = f"{type(error).__name__}: {error}"
        raise errors.TransportError(f"The service did not respond ({cause}).") from error


def _build_frame_messages(
    image: Image, time: float | None, channels: Channels | None
) -> list[str | bytes]:
    """Return the binary image message, preceded by a JSON timestamp message if `time` is given."""
    content = serialize_image(image, channels)
    return [content] if time is None else [json.dumps({"time": validate_timestamp(time)}), content]


def _parse_frame_result(response: str | bytes) -> FrameResult:
    try:
        return FrameResult.model_validate_json(response)
    except ValidationError:
        raise _parse_error(response, "The response") from None


def _parse_error(content: str | bytes, description: str) -> errors.EyepointError:
    """Return the exception for the problem in `content`, or a `TransportError` if it has none."""
    try:
        return Problem.model_validate_json(content).to_error()
    except ValidationError:
        return errors.TransportError(f"{description} does not match eyepoint's schema.")
