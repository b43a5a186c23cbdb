"""Runs an `eyepoint` command in the test's process, to avoid importing the libraries again."""

import contextlib
import gc
import io
import subprocess

import pytest

from eyepoint.cli import run_command


def run_in_process(*arguments, cwd="."):
    """Return the exit status and output of `eyepoint *arguments` as a `CompletedProcess`.

    Output that native libraries write directly to the file descriptors is not captured.
    """
    arguments = [str(argument) for argument in arguments]
    stdout_buffer = io.BytesIO()
    stdout = io.TextIOWrapper(stdout_buffer)  # The commands call `reconfigure` on it.
    stderr = io.StringIO()
    try:
        with (
            contextlib.chdir(cwd),
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
            pytest.raises(SystemExit) as exit_info,
        ):
            run_command(arguments)
    finally:
        gc.unfreeze()  # `load_pipeline` exempts every existing object from garbage collection.
    stdout.flush()
    return subprocess.CompletedProcess(
        arguments, exit_info.value.code, stdout_buffer.getvalue().decode(), stderr.getvalue()
    )
