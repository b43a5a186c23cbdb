"""Non-blocking logging. No line contains an upload, a filename, a query or a client address."""

import contextlib
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue
from typing import cast, override

_MAX_QUEUED_LINES = 10_000
_FLUSH_TIMEOUT_SECONDS = 1.0
_IDLE_SLEEP_SECONDS = 0.05  # Waking the writer for each line would cost more than the line.
_LOGGERS_THAT_QUOTE_UPLOADS = ("pyvips", "python_multipart")
_request_logger = logging.getLogger("eyepoint.requests")


@dataclass
class RequestLogEntry:
    """The log line of one request or stream. The field names are its JSON keys."""

    time: float = field(default=0.0, kw_only=True)
    request_id: str
    route: str
    status: int = 0
    method: str | None = None
    code: str | None = None
    fault: list[str] | None = None
    frames: int | None = None
    ms: float = 0.0

    def write_line(self, seconds: float) -> None:
        self.time, self.ms = time.time(), round(seconds * 1000, 2)
        _request_logger.info(self)

    def __str__(self) -> str:
        timestamp = datetime.fromtimestamp(self.time, UTC).isoformat(timespec="milliseconds")
        fields = {key: value for key, value in vars(self).items() if value is not None}
        return json.dumps(fields | {"time": timestamp})


current_log_entry: ContextVar[RequestLogEntry] = ContextVar("current_log_entry")


@contextlib.contextmanager
def configure_logging(on_dropped_line: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Send request lines to standard output, and all other records to standard error."""
    logging.captureWarnings(True)
    for name in _LOGGERS_THAT_QUOTE_UPLOADS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    records: SimpleQueue[logging.LogRecord] = SimpleQueue()
    handler = _BoundedQueueHandler(records, on_dropped_line)
    logging.basicConfig(level=logging.INFO, format="%(levelname)s: %(message)s", handlers=[handler])
    writer = _LogWriter(records)
    writer.start()
    try:
        yield
    finally:  # `stop` has no timeout, and never returns if nothing reads the output.
        flusher = threading.Thread(target=writer.stop, daemon=True)
        flusher.start()
        flusher.join(_FLUSH_TIMEOUT_SECONDS)


class _BoundedQueueHandler(QueueHandler):
    def __init__(
        self, records: SimpleQueue[logging.LogRecord], on_dropped_line: Callable[[], None]
    ) -> None:
        super().__init__(records)
        self._records, self._on_dropped_line = records, on_dropped_line

    @override
    def emit(self, record: logging.LogRecord) -> None:
        if self._records.qsize() >= _MAX_QUEUED_LINES:
            self._on_dropped_line()
        elif record.name == _request_logger.name:
            self.enqueue(record)  # The writer's thread formats it.
        else:
            super().emit(record)


class _LogWriter(QueueListener):
    """Writes to file descriptors, since a blocked `StreamHandler` holds locks that exit needs."""

    @override
    def dequeue(self, block: bool) -> logging.LogRecord:
        if cast(SimpleQueue[object], self.queue).empty():
            time.sleep(_IDLE_SLEEP_SECONDS)
        return super().dequeue(block)

    @override
    def handle(self, record: logging.LogRecord) -> None:
        stream = sys.stdout if record.name == _request_logger.name else sys.stderr
        # One write for each line keeps the lines of several workers from interleaving.
        with contextlib.suppress(OSError):  # The reader may have closed the pipe or terminal.
            os.write(stream.fileno(), f"{record.getMessage()}\n".encode(errors="replace"))
