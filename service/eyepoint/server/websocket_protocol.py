"""uvicorn's WebSocket protocol, with bounded buffers, private logs and a graceful shutdown."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast, override

from starlette.types import Scope
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets import CloseCode
from websockets.protocol import OPEN

from eyepoint.errors import ProblemError
from eyepoint.results import Problem
from eyepoint.server.transport import LingeringTransport

CLOSE_TIMEOUT_SECONDS = 1.0
_HOOKS_KEY = "eyepoint.connection_hooks"
_logger = logging.getLogger(__name__)
_logger.setLevel(logging.CRITICAL)  # uvicorn's records contain client addresses and queries.


@dataclass
class ConnectionHooks:
    """The connection events that a route needs, and that ASGI does not provide."""

    disconnected: asyncio.Event = field(default_factory=asyncio.Event)
    """Set even while earlier messages are waiting to be received."""
    on_buffer_size: Callable[[int], None] = lambda byte_count: None
    """Called with the size of the buffered input. A `ProblemError` closes the connection."""


def get_connection_hooks(scope: Scope) -> ConnectionHooks:
    """Return the hooks of the connection. Under another protocol class they never fire."""
    return scope.get("state", {}).get(_HOOKS_KEY) or ConnectionHooks()


class WebSocketProtocol(WebSocketsSansIOProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.logger = self.conn.logger = _logger
        self.close_timeout, self._hooks = CLOSE_TIMEOUT_SECONDS, ConnectionHooks()
        self.app_state = self.app_state | {_HOOKS_KEY: self._hooks}
        self._buffered_bytes = 0

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        lingering = cast(LingeringTransport, transport)
        lingering.close_timeout, lingering.is_client_sending = CLOSE_TIMEOUT_SECONDS, True
        super().connection_made(transport)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        """Free all buffered input now. Reference cycles would keep it until a full collection."""
        self.conn.fail(CloseCode.ABNORMAL_CLOSURE)
        self.data = b""
        while not self.queue.empty():
            self.queue.get_nowait()
        self._set_buffered_bytes(0)
        self._hooks.disconnected.set()
        super().connection_lost(exc)

    @override
    def data_received(self, data: bytes) -> None:
        try:
            self._set_buffered_bytes(self._buffered_bytes + len(data))
        except ProblemError as error:
            if self.conn.state is OPEN:
                self.conn.send_text(Problem.from_error(error).model_dump_json().encode())
            self.conn.fail(CloseCode.POLICY_VIOLATION, error.title)
            self.transport.write(b"".join(self.conn.data_to_send()))
            self.transport.close()
        else:
            super().data_received(data)

    @override
    async def receive(self) -> Any:
        message = await super().receive()
        if self.queue.empty():  # The parser references its last message until the next one ends.
            content = message.get("bytes") or message.get("text") or ""
            self._set_buffered_bytes(min(len(cast(bytes, content)), self._buffered_bytes))
        return message

    @override
    def handle_ping(self) -> None:
        if self.writable.is_set():
            super().handle_ping()
        else:  # Pongs to a client that does not read would grow the write buffer without limit.
            self.conn.data_to_send()

    @override
    def shutdown(self) -> None:
        """Let the route process the messages that have arrived, and then close the stream."""
        code, reason = CloseCode.SERVICE_RESTART, "The service is stopping."
        self.queue.put_nowait({"type": "websocket.disconnect", "code": code, "reason": reason})

    def _set_buffered_bytes(self, byte_count: int) -> None:
        self._hooks.on_buffer_size(byte_count)
        self._buffered_bytes = byte_count
