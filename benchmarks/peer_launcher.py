"""Starts `benchmarks.peer` under MediaPipe's interpreter, and communicates with it."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from benchmarks.processes import Server, find_free_port, run_server
from eyepoint.imaging.geometry import EyePair

_KEEP_ALIVE_SECONDS = 75  # The same as eyepoint's, so that idle benchmark connections stay open.


class PeerProcess:
    """A MediaPipe process that times its own inference, without decoding or transport."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        self.predictions: list[list[EyePair]] = []
        """For each image so far, the pupils of its face, or an empty list if none was found."""

    def time_images(self, images: Sequence[bytes]) -> Iterator[float]:
        """Yield the seconds that each encoded image takes."""
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin and stdout
        sizes_line = b"".join(b"%d " % len(image) for image in images) + b"\n"
        stdin.writelines([sizes_line, *images])
        stdin.flush()
        for seconds, *coordinates in json.loads(stdout.readline()):
            faces = []
            if coordinates:
                faces.append(EyePair(complex(*coordinates[:2]), complex(*coordinates[2:])))
            self.predictions.append(faces)
            yield seconds


class PeerLauncher(NamedTuple):
    python: str
    model_path: str = ""
    """The path of a Face Landmarker model. An empty string selects Face Mesh."""

    @contextlib.contextmanager
    def run_process(self, mode: Literal["image", "video"]) -> Iterator[PeerProcess]:
        with subprocess.Popen(
            [self.python, "-m", "benchmarks.peer", mode],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"LANDMARKER": self.model_path},
        ) as process:
            yield PeerProcess(process)

    def run_http_server(self) -> contextlib.AbstractContextManager[Server]:
        port = find_free_port()
        command = [self.python, "-m", "uvicorn", "benchmarks.peer:app", "--port", port]
        command += ["--no-access-log", "--timeout-keep-alive", _KEEP_ALIVE_SECONDS]
        return run_server(command, port, workers=1, env={"LANDMARKER": self.model_path})
