"""Low-overhead clients that time requests and stream frames, and a wrk driver for saturation."""

import itertools
import re
import socket
import subprocess
import tempfile
from pathlib import Path
from time import perf_counter, sleep
from typing import NamedTuple, Self

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.protocol import Event
from websockets.uri import parse_uri

from benchmarks.clips import FRAME_RATE
from benchmarks.processes import Server

_SOCKET_TIMEOUT_SECONDS = 600
_RECEIVE_BYTES = 2**16
_COOLDOWN_SECONDS = 0.2  # Another server on the same core may still be processing its last load.
_WRK_CONNECTION_COUNT = 16
_WRK_SCRIPT_TEMPLATE = 'wrk.method = "POST"\nwrk.body = io.open("{}", "rb"):read("*a")\n'


class TimedResponse(NamedTuple):
    status: int
    seconds: float
    """From the request's first byte to the response's last."""


def _connect_socket(server: Server) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", server.port), _SOCKET_TIMEOUT_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


class HttpConnection:
    """A keep-alive HTTP/1.1 connection that sends one POST request at a time."""

    def __init__(self, server: Server) -> None:
        self._socket = _connect_socket(server)
        self._reader = self._socket.makefile("rb")

    def send_request(
        self, body: bytes, path: str = "/locate", content_type: str = "image/jpeg"
    ) -> float:
        """Send a request without reading its response. Return `perf_counter` at its first byte."""
        head = (
            f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: {content_type}\r\n"
            f"Content-Length: {len(body)}\r\n\r\n"
        )
        request = head.encode() + body
        start_time = perf_counter()
        self._socket.sendall(request)
        return start_time

    def post_body(
        self, body: bytes, path: str = "/locate", content_type: str = "image/jpeg"
    ) -> TimedResponse:
        start_time = self.send_request(body, path, content_type)
        status = int(self._reader.readline().split()[1])
        content_length = 0
        while (line := self._reader.readline()).strip():
            if line.startswith(b"content-length:"):
                content_length = int(line.split()[1])
        self._reader.read(content_length)
        return TimedResponse(status, perf_counter() - start_time)

    def time_request(
        self, body: bytes, path: str = "/locate", content_type: str = "image/jpeg"
    ) -> float:
        """Return the seconds that a request takes. Raise unless its status is 200."""
        response = self.post_body(body, path, content_type)
        if response.status != 200:
            raise RuntimeError(f"POST {path} returned status {response.status}, not 200.")
        return response.seconds

    def close(self) -> None:
        self._reader.close()
        self._socket.close()


class StreamConnection:
    """A synchronous `/stream` client. It starts no thread, which would disturb the timings."""

    def __init__(self, server: Server) -> None:
        self._socket = _connect_socket(server)
        self._protocol = ClientProtocol(parse_uri(f"ws://127.0.0.1:{server.port}/stream"))
        self._protocol.send_request(self._protocol.connect())
        self._frame_indices = itertools.count()
        self._time_round_trip()

    def time_frame(self, image: bytes) -> float:
        """Send `image` with the next frame's timestamp. Return the seconds until its response."""
        self._protocol.send_text(b'{"time": %f}' % (next(self._frame_indices) / FRAME_RATE))
        self._protocol.send_binary(image)
        return self._time_round_trip()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def _time_round_trip(self) -> float:
        """Send the protocol's pending data, and return the seconds until the server responds."""
        pending_data = b"".join(self._protocol.data_to_send())
        start_time = perf_counter()
        self._socket.sendall(pending_data)
        while not any(map(_is_response, self._protocol.events_received())):
            if not (data := self._socket.recv(_RECEIVE_BYTES)):
                raise RuntimeError("The server closed the stream before it responded.")
            self._protocol.receive_data(data)
        return perf_counter() - start_time


def _is_response(event: Event) -> bool:
    """Return True for the handshake response or a text message. Raise for a problem message."""
    if isinstance(event, Frame) and bytes(event.data).startswith(b'{"status"'):
        raise RuntimeError(bytes(event.data).decode())
    return not isinstance(event, Frame) or event.opcode is Opcode.TEXT


def measure_throughput(
    server: Server, body: bytes, seconds: int = 2, path: str = "/locate"
) -> float:
    """Saturate `server` with wrk for `seconds`, and return the requests per second."""
    sleep(_COOLDOWN_SECONDS)
    with tempfile.TemporaryDirectory() as directory:
        body_path = Path(directory, "image")
        body_path.write_bytes(body)
        script_path = Path(directory, "post.lua")
        script_path.write_text(_WRK_SCRIPT_TEMPLATE.format(body_path))
        command = ["wrk", "-t1", f"-c{_WRK_CONNECTION_COUNT}", f"-d{seconds}s"]
        command += ["-s", str(script_path), server.url + path]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in report:
        raise RuntimeError(report)
    return float(re.findall(r"Requests/sec: +([\d.]+)", report)[0])
