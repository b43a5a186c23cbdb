"""uvicorn's HTTP/1.1 protocol, with the timeouts, limits and upgrade handling that it lacks."""

import asyncio
import logging
from typing import Any, cast, override

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from eyepoint.server.settings import MIN_BODY_BYTES_PER_SECOND
from eyepoint.server.transport import LingeringTransport

_MAX_PIPELINED_REQUESTS = 256  # uvicorn's queue of parsed requests is unbounded.
_logger = logging.getLogger(__name__)
_logger.setLevel(logging.ERROR)  # uvicorn would warn of each request that offers an h2c upgrade.


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, *args: Any, send_timeout: float, **kwargs: Any) -> None:
        """`send_timeout` is the number of seconds for which a response may stall."""
        super().__init__(*args, **kwargs)
        self.logger, self._send_timeout = _logger, send_timeout
        self._timer: asyncio.TimerHandle | None = None

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._lingering = LingeringTransport(transport, self.timeout_keep_alive)
        super().connection_made(cast(asyncio.Transport, self._lingering))
        self._restart_timer()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    @override
    def handle_websocket_upgrade(self) -> None:
        self._cancel_timer()
        super().handle_websocket_upgrade()

    @override
    def on_message_begin(self) -> None:
        self._lingering.is_client_sending = True
        if len(self.pipeline) >= _MAX_PIPELINED_REQUESTS:
            raise httptools.HttpParserError("Too many pipelined requests.")
        super().on_message_begin()

    @override
    def on_headers_complete(self) -> None:
        if not self._has_ignored_upgrade():
            super().on_headers_complete()

    @override
    def on_message_complete(self) -> None:
        if self._has_ignored_upgrade():
            self._parse_without_upgrade()
        else:
            self._lingering.is_client_sending = False
            super().on_message_complete()

    @override
    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    @override
    def pause_writing(self) -> None:
        super().pause_writing()
        self._restart_timer()

    @override
    def resume_writing(self) -> None:
        super().resume_writing()
        self._restart_timer()

    def _has_ignored_upgrade(self) -> bool:
        if not self.parser.should_upgrade():
            return False
        protocol = dict(self.headers).get(b"upgrade", b"").lower()
        return bool(protocol) and (protocol, self.url.split(b"?")[0]) != (b"websocket", b"/stream")

    def _parse_without_upgrade(self) -> None:
        """httptools skips the body of an upgrade request, such as Java's and curl's h2c offer."""
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.
        self.parser.feed_data(b"\r\n".join([*lines, b"", b""]))
        # uvicorn parses the data after an upgrade request only if `keep_alive` is set.
        self.loop.call_soon(setattr, self.cycle, "keep_alive", self.cycle.keep_alive)
        self.cycle.keep_alive = True

    def _restart_timer(self) -> None:
        """Time the client's reading if writing is paused, and otherwise its next request's headers.

        uvicorn's keep-alive timer does not cover the headers, as their first byte cancels it.
        """
        self._cancel_timer()
        if self.flow.write_paused:
            unsent_bytes = self.transport.get_write_buffer_size()
            self._timer = self.loop.call_later(self._send_timeout, self._check_send, unsent_bytes)
        else:
            self._timer = self.loop.call_later(self.timeout_keep_alive, self._abort_if_idle)

    def _check_send(self, initial_bytes: int) -> None:
        sent_bytes = initial_bytes - self.transport.get_write_buffer_size()
        if sent_bytes < MIN_BODY_BYTES_PER_SECOND * self._send_timeout:
            self.transport.abort()
        else:
            self._restart_timer()

    def _abort_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.abort()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
