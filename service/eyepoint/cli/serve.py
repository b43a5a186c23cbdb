"""`eyepoint serve` runs the HTTP service."""

import os
from typing import Annotated

from typer import Option


def start_service(
    host: Annotated[
        str | None, Option("--host", description="The address to bind. Defaults to 127.0.0.1.")
    ] = None,
    port: Annotated[
        int | None, Option("--port", description="The TCP port. Defaults to 8000.")
    ] = None,
    worker_count: Annotated[
        int | None,
        Option("--workers", description="The number of worker processes. Defaults to one per CPU."),
    ] = None,
) -> None:
    """Run the HTTP service. Every setting is available as an EYEPOINT_* environment variable."""
    from eyepoint.server.supervisor import run_service

    # The worker processes read their settings from the environment, which they inherit.
    for name, value in {"HOST": host, "PORT": port, "WORKERS": worker_count}.items():
        if value is not None:
            os.environ[f"EYEPOINT_{name}"] = str(value)
    run_service()
