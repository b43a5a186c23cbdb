"""The application factory of a worker process, and its hooks into uvicorn's stock server."""

import asyncio
import contextlib
import faulthandler
import gc
import math
import multiprocessing
import signal
import sys
from collections.abc import Callable
from time import monotonic
from types import FrameType
from typing import cast

from fastapi import FastAPI
from uvicorn.config import STARTUP_FAILURE
from uvicorn.server import HANDLED_SIGNALS

from eyepoint.errors import EyepointError
from eyepoint.runtime.process import configure_malloc
from eyepoint.server.app import create_app
from eyepoint.server.logging import configure_logging
from eyepoint.server.state import ServiceState
from eyepoint.server.transport import abort_connections

_HEARTBEAT_SECONDS = 0.25
_ABORT_DELAY_SECONDS = 1.0  # For cancelled requests to send their 503 responses.
_THREAD_TIMEOUT_FACTOR = 10  # Times `worker_timeout`, since one decoder call can take many seconds.


def create_worker_app() -> FastAPI:
    """uvicorn calls this on its event loop, after it has installed its signal handlers."""
    configure_malloc()
    try:
        app = create_app()
    except EyepointError as error:
        print(f"eyepoint: {error}", file=sys.stderr)
        sys.exit(STARTUP_FAILURE)
    state: ServiceState = app.state.service
    state.resources.enter_context(configure_logging(lambda: state.metrics.dropped_log_lines.inc()))
    _install_signal_handlers(state)
    state.resources.callback(asyncio.create_task(_run_heartbeat(state)).cancel)
    gc.freeze()  # Collections then skip all imported objects, which keeps their pauses short.
    return app


def _install_signal_handlers(state: ServiceState) -> None:
    """Extend uvicorn's handler, so that requests get status 503 when the grace period ends."""
    loop = asyncio.get_running_loop()
    start_shutdown = cast(Callable[..., None], signal.getsignal(signal.SIGTERM))

    def cancel_requests() -> None:
        state.canceller.close()
        loop.call_later(_ABORT_DELAY_SECONDS, abort_connections)

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        grace = 0 if signal_number == signal.SIGINT else state.settings.shutdown_grace
        loop.call_soon_threadsafe(loop.call_later, grace, cancel_requests)
        # uvicorn treats a second SIGINT as a forced exit, and Ctrl-C reaches a worker twice.
        start_shutdown(signal.SIGTERM, frame)

    for signal_number in HANDLED_SIGNALS:
        signal.signal(signal_number, handle_signal)
    if hasattr(signal, "SIGHUP"):  # The supervisor handles a closed terminal.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


async def _run_heartbeat(state: ServiceState) -> None:
    """Stop with the parent process, keep the metrics files, and reset the watchdog timer.

    uvicorn's health check runs on its own thread, so it misses a blocked event loop or pool
    thread. The watchdog then prints every thread's stack and ends the process.
    """
    parent, timeout = multiprocessing.parent_process(), state.settings.worker_timeout
    while True:
        oldest_cancellation = min(state.executor.cancellation_times.values(), default=math.inf)
        if monotonic() - oldest_cancellation < _THREAD_TIMEOUT_FACTOR * timeout:
            faulthandler.dump_traceback_later(timeout, exit=True)
        if parent and not parent.is_alive():
            parent = None
            signal.raise_signal(signal.SIGTERM)
        with contextlib.suppress(EyepointError):  # /metrics reports a persistent error.
            state.metrics.restore_files()
        await asyncio.sleep(_HEARTBEAT_SECONDS)
