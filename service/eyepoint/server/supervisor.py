"""`eyepoint serve`: validates the configuration, and runs the workers under uvicorn."""

import contextlib
import logging
import math
import os
import signal
import socket
import sys
import tempfile
from functools import partial
from time import monotonic, sleep
from typing import Any, override
from weakref import WeakKeyDictionary

import uvicorn
from prometheus_client.multiprocess import mark_process_dead
from uvicorn.supervisors import Multiprocess
from uvicorn.supervisors.multiprocess import Process

from eyepoint.errors import EyepointError, SettingsError
from eyepoint.models.manifest import MANIFEST_FILE_NAME
from eyepoint.models.store import ModelStore, get_bundled_store_path
from eyepoint.server.http_protocol import HttpProtocol
from eyepoint.server.logging import configure_logging
from eyepoint.server.settings import METRICS_DIRECTORY_VARIABLE, Settings

_KEEP_ALIVE_SECONDS = 75  # Longer than proxies keep an idle connection, so they close it first.
_NON_CRASH_EXIT_CODES = (None, -9, -15)  # Running, or ended by SIGKILL or SIGTERM.
_EXIT_TIMEOUT_SECONDS = 3.0  # After the grace period, a worker that is still running is killed.
_STARTUP_TIMEOUT_SECONDS = 60  # For a new worker to respond to its first health check.
_EXIT_POLL_SECONDS = 0.02


def run_service() -> None:
    settings = Settings.from_environment()
    store = ModelStore.read(settings.model_store or get_bundled_store_path())
    if settings.default_method not in store.manifest.models:
        manifest_path = store.directory / MANIFEST_FILE_NAME
        raise SettingsError(
            f"EYEPOINT_DEFAULT_METHOD: {manifest_path} lacks {settings.default_method}."
        )
    # Only workers map the metrics files, and they have all exited when the directory is deleted.
    with (
        tempfile.TemporaryDirectory(prefix="eyepoint-", ignore_cleanup_errors=True) as directory,
        _bind_socket(settings) as listener,
        configure_logging(),
    ):
        os.environ[METRICS_DIRECTORY_VARIABLE] = directory
        supervisor = _Supervisor(settings, listener)
        supervisor.run()
    if not supervisor.has_stop_signal:
        raise EyepointError("A worker failed to start.")


def get_uvicorn_options(settings: Settings) -> dict[str, Any]:
    """Return the keyword arguments for `uvicorn.run` that enforce the connection-level limits."""
    return {
        "host": settings.host,
        "port": settings.port,
        "http": partial(HttpProtocol, send_timeout=settings.body_timeout),
        "timeout_keep_alive": _KEEP_ALIVE_SECONDS,
        "ws": "eyepoint.server.websocket_protocol:WebSocketProtocol",
        "ws_max_size": settings.max_message_bytes,
        "ws_per_message_deflate": False,
        "ws_ping_interval": None,  # A throttled client's pong would wait behind its frames.
        "access_log": False,
        "server_header": False,
        "proxy_headers": False,
    }


def _bind_socket(settings: Settings) -> socket.socket:
    """Bind without listening, so that connections are refused until a worker is ready."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise SettingsError(
            f"EYEPOINT_HOST and EYEPOINT_PORT: {settings.host}:{settings.port} cannot be used: "
            f"{error.strerror}."
        ) from None
    return listener


class _Supervisor(Multiprocess):
    """uvicorn's supervisor, which replaces dead and hung workers, with a bounded shutdown."""

    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        config = uvicorn.Config(
            "eyepoint.server.worker:create_worker_app",
            factory=True,
            workers=settings.workers,
            lifespan="on",
            log_config=None,
            timeout_worker_healthcheck=settings.worker_timeout,
            **get_uvicorn_options(settings),
        )
        is_nohup = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        super().__init__(config, [listener])
        if sys.platform != "win32" and is_nohup:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        self._settings, self._kill_time = settings, math.inf
        self._has_started = self.has_stop_signal = False
        self._startup_deadlines: WeakKeyDictionary[Process, float] = WeakKeyDictionary()

    @override
    def keep_subprocess_alive(self) -> None:
        previous_pids = {worker.pid for worker in self.processes}
        # A new worker cannot respond until it has imported its modules. On a throttled CPU, the
        # health check would kill it and then every replacement, so it is hidden from that check.
        starting_workers = [worker for worker in self.processes if self._poll_startup(worker)]
        self.processes = [worker for worker in self.processes if worker not in starting_workers]
        if not self._has_started:
            self._check_startup()
        super().keep_subprocess_alive()
        self.processes += starting_workers
        for pid in previous_pids - {worker.pid for worker in self.processes}:
            with contextlib.suppress(FileNotFoundError):  # A cleaner may delete it concurrently.
                mark_process_dead(pid)  # type: ignore[no-untyped-call]

    def _poll_startup(self, worker: Process) -> bool:
        """Return True if `worker` is running, has never responded, and may take longer to start."""
        now, deadlines = monotonic(), self._startup_deadlines
        # Send only one ping, because unread responses would stay in the pipe and mask a hang.
        if worker not in deadlines:
            has_responded = worker.ping(timeout=0)
        elif has_responded := worker.parent_conn.poll():
            worker.parent_conn.recv()
        if has_responded or worker.exitcode is not None:
            deadlines[worker] = now
        return now < deadlines.setdefault(worker, now + _STARTUP_TIMEOUT_SECONDS)

    def _check_startup(self) -> None:
        """Stop if a worker crashes before any is ready, since uvicorn would restart it forever."""
        if any(worker.exitcode not in _NON_CRASH_EXIT_CODES for worker in self.processes):
            self.should_exit.set()
        elif any(worker.is_ready(timeout=1) for worker in self.processes):
            self._has_started = True
            host = f"[{self.config.host}]" if ":" in self.config.host else self.config.host
            logging.getLogger(__name__).info("Serving on http://%s:%d", host, self.config.port)

    @override
    def handle_term(self) -> None:
        self.has_stop_signal = True
        self.should_exit.set()

    handle_hup = handle_break = handle_term  # uvicorn would restart the workers on SIGHUP.

    @override
    def handle_int(self) -> None:
        """Stop without a grace period. On Windows, the console sends Ctrl-C to the workers."""
        self.handle_term()
        self._kill_time = min(self._kill_time, monotonic() + _EXIT_TIMEOUT_SECONDS)
        for worker in self.processes:
            if os.name == "posix" and worker.pid and worker.exitcode is None:
                os.kill(worker.pid, signal.SIGINT)

    @override
    def terminate_all(self) -> None:
        self.sockets[0].close()  # An open copy would accept connections that no worker serves.
        timeout = self._settings.shutdown_grace + _EXIT_TIMEOUT_SECONDS
        self._kill_time = min(self._kill_time, monotonic() + timeout)
        super().terminate_all()

    @override
    def join_all(self) -> None:
        self.handle_signals()
        while monotonic() < self._kill_time and any(w.exitcode is None for w in self.processes):
            sleep(_EXIT_POLL_SECONDS)
            self.handle_signals()
        for worker in self.processes:
            worker.kill()
        super().join_all()
