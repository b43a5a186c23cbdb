"""ASGI middleware for request ids, logging, metrics and error responses."""

import random
import re
from http import HTTPStatus
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from eyepoint.errors import HeadersTooLargeError
from eyepoint.server.error_handlers import build_problem_response, translate_error
from eyepoint.server.logging import RequestLogEntry, current_log_entry
from eyepoint.server.metrics import Metrics

_MAX_HEADER_BYTES = 2**16  # The same as uvicorn's limit.
_PROBE_PATHS = frozenset(("/health/live", "/health/ready", "/metrics"))
_LABELED_PATHS = frozenset(
    ("/locate", "/batch", "/align", "/stream", "/preview", "/models", "/", "/docs", "/openapi.json")
)
_RESPONSE_START_TYPES = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_VALID_REQUEST_ID = re.compile(rb"[\w.-]{1,64}")


class TelemetryMiddleware:
    """Gives each request an id, a log line and metrics. Probes are recorded only if they fail."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        start_time, path, is_http = perf_counter(), scope["path"], scope["type"] == "http"
        request_id = dict(scope["headers"]).get(b"x-request-id", b"")
        if not _VALID_REQUEST_ID.fullmatch(request_id):
            request_id = random.randbytes(8).hex().encode()
        entry = RequestLogEntry(request_id.decode(), path if path in _LABELED_PATHS else "other")
        current_log_entry.set(entry)

        async def send_with_request_id(message: Message) -> None:
            if message["type"] in _RESPONSE_START_TYPES:
                entry.status = message.get("status", HTTPStatus.SWITCHING_PROTOCOLS.value)
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id)]
            await send(message)

        in_progress_count = int(is_http and path not in _PROBE_PATHS)
        self._metrics.adjust_gauge("requests_in_progress", in_progress_count)
        try:
            await self._app(scope, receive, send_with_request_id)
        finally:
            self._metrics.adjust_gauge("requests_in_progress", -in_progress_count)
            if path not in _PROBE_PATHS or entry.fault:
                seconds = perf_counter() - start_time
                self._metrics.requests.labels(entry.route, entry.status).inc()
                if is_http:  # The duration of a stream is not a latency.
                    self._metrics.request_duration.labels(entry.route).observe(seconds)
                entry.write_line(seconds)


class ErrorMiddleware:
    """Rejects oversized headers, and responds to every exception with a problem.

    Starlette's handler for `Exception` re-raises it, and uvicorn would then log its message.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        start_messages: list[Message] = []

        async def send_with_deferred_start(message: Message) -> None:
            """`FileResponse` opens its file after the start message, and may fail to."""
            if message["type"] == "http.response.start":
                start_messages.append(message)
                return
            if start_messages:
                await send(start_messages.pop())
            await send(message)

        try:
            _check_header_size(scope)
            await self._app(scope, receive, send_with_deferred_start)
        except Exception as error:
            problem = translate_error(error)
            if not current_log_entry.get().status:
                await build_problem_response(problem)(scope, receive, send)


def _check_header_size(scope: Scope) -> None:
    """uvicorn applies its limit only between reads, so a larger head can pass in a single read."""
    header_bytes = sum(len(name) + len(value) + len(": \r\n") for name, value in scope["headers"])
    if len(scope["path"]) + len(scope["query_string"]) + header_bytes > _MAX_HEADER_BYTES:
        raise HeadersTooLargeError(f"The URL and headers are over {_MAX_HEADER_BYTES:,} bytes.")
