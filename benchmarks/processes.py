"""Starts real servers on loopback, for the benchmarks and the tests."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

_TIMEOUT_SECONDS = 120
_POLL_SECONDS = 0.01


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    log_path: Path
    """The file that receives the standard output and error of the process."""

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def list_workers(self) -> list[psutil.Process]:
        """Return the worker processes, or the process itself if it serves without any."""
        parent = psutil.Process(self.process.pid)
        workers = []
        for child in parent.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "spawn_main" in " ".join(child.cmdline()):
                    workers.append(child)
        return workers or [parent]

    def count_connections(self) -> list[int]:
        """Return the number of open connections of each worker."""
        return [
            sum(bool(connection.raddr) for connection in worker.net_connections())
            for worker in self.list_workers()
        ]

    def get_memory_bytes(self) -> int:
        """Return the resident memory of the process and its children."""
        parent = psutil.Process(self.process.pid)
        return sum(process.memory_info().rss for process in (parent, *parent.children()))

    def count_worker_starts(self) -> int:
        """Return the number of workers that have become ready, replacements included."""
        return self.log_path.read_text().count("Application startup complete")

    def wait_until_ready(self, start_count: int) -> None:
        """Wait until the port is open and `count_worker_starts` has reached `start_count`."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            if self.count_worker_starts() >= start_count:
                with (
                    contextlib.suppress(OSError),
                    socket.create_connection(("127.0.0.1", self.port)),
                ):
                    return
            time.sleep(_POLL_SECONDS)
        raise RuntimeError(f"The server did not start:\n{self.log_path.read_text()}")


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def run_server(
    command: Sequence[object], port: int, *, workers: int = 0, env: dict[str, str] | None = None
) -> Iterator[Server]:
    """Run a program that listens on `port`, and wait until `workers` uvicorn workers have started.

    It inherits no EYEPOINT_* variable, and `env` adds to its environment.
    """
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("EYEPOINT_")
    }
    environment |= env or {}
    arguments = list(map(str, command))
    with (
        tempfile.NamedTemporaryFile("ab") as log_file,
        subprocess.Popen(arguments, stdout=log_file, stderr=log_file, env=environment) as process,
    ):
        try:
            server = Server(process, port, Path(log_file.name))
            server.wait_until_ready(workers)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(_TIMEOUT_SECONDS)
            finally:
                process.kill()


def run_service(
    *,
    workers: int = 1,
    port: int = 0,
    python: str = sys.executable,
    env: dict[str, str] | None = None,
    **settings: object,
) -> contextlib.AbstractContextManager[Server]:
    """Run `eyepoint serve`. `settings` are fields of `Settings`, and `env` adds variables."""
    port = port or find_free_port()
    command = [python, "-m", "eyepoint", "serve", "--port", port, "--workers", workers]
    variables = {f"EYEPOINT_{name.upper()}": str(value) for name, value in settings.items()}
    return run_server(command, port, workers=workers, env=variables | (env or {}))


@contextlib.contextmanager
def pin_to_core(index: int) -> Iterator[None]:
    """Pin this thread, and each process that it starts, to the available core at `index`."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(cores)[index]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
