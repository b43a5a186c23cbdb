"""Runs `eyepoint train` in the test's process, so that PyTorch is imported only once."""

import contextlib
import io
import subprocess
import sys
from unittest.mock import patch

import pytest

from eyepoint.cli import main


def run_training(*arguments):
    """Return the exit status and the output, as `subprocess.run` would."""
    argv = ["eyepoint", "train", *map(str, arguments)]
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", argv),
        patch.dict("os.environ"),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    return subprocess.CompletedProcess(
        argv, exit_info.value.code, stdout.getvalue(), stderr.getvalue()
    )
