"""A transport wrapper that closes a connection without data loss, and in bounded time."""

import asyncio
from typing import Any
from weakref import WeakSet

_open_transports: WeakSet[LingeringTransport] = WeakSet()


class LingeringTransport:
    """Delegates to an asyncio transport, and replaces its `close` with a lingering close.

    Closing a socket that has unread input resets the connection, and the client loses the error
    response. A plain `close` also waits forever for a client that does not read.
    """

    def __init__(self, transport: asyncio.Transport, close_timeout: float) -> None:
        self._transport, self.close_timeout = transport, close_timeout
        self.is_client_sending = self._is_lingering = False
        _open_transports.add(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def is_closing(self) -> bool:
        return self._is_lingering or self._transport.is_closing()

    def write(self, data: bytes) -> None:
        if not self.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        if self.is_closing():
            return
        loop, transport = asyncio.get_running_loop(), self._transport
        if self.is_client_sending:
            self._is_lingering = True
            loop.call_soon(transport.get_protocol().connection_lost, None)
            transport.set_protocol(asyncio.Protocol())  # It discards input, and closes at EOF.
            transport.resume_reading()
            transport.write_eof()
        else:
            transport.close()
        if self._is_lingering or transport.get_write_buffer_size():
            loop.call_later(self.close_timeout, transport.abort)


def abort_connections() -> None:
    for transport in list(_open_transports):
        transport.abort()
