"""Raw sockets, for the misbehaving clients of the tests and the endurance run."""

import socket

from benchmarks.processes import Server

WEBSOCKET_HANDSHAKE = (
    b"GET /stream HTTP/1.1\r\nHost: x\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)
_ETHERNET_SEGMENT_BYTES = 1460


def open_socket(server: Server, *, use_small_segments: bool = False) -> socket.socket:
    """Connect with a small receive buffer, so that unread data stays in the server.

    Linux sizes the server's send buffer by the TCP segment size. It holds megabytes on loopback,
    and with `use_small_segments` about 100 kB, so far fewer unread responses fill it.
    """
    connection = socket.socket()
    if use_small_segments:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _ETHERNET_SEGMENT_BYTES)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", server.port))
    return connection


def open_raw_stream(server: Server, *, use_small_segments: bool = False) -> socket.socket:
    """Return a socket that has completed the WebSocket handshake of `/stream`."""
    connection = open_socket(server, use_small_segments=use_small_segments)
    connection.sendall(WEBSOCKET_HANDSHAKE)
    if b" 101 " not in (response := connection.recv(1000)):
        raise ConnectionError(f"The handshake was rejected: {response!r}")
    return connection


def build_frame_header(payload_bytes: int, first_byte: int = 0x82) -> bytes:
    """Return the header of a WebSocket frame, binary and final by default, with a zero mask."""
    if payload_bytes < 126:  # A longer payload has the marker 127 and then a 64-bit length.
        return bytes([first_byte, 0x80 | payload_bytes]) + bytes(4)
    return bytes([first_byte, 0xFF]) + payload_bytes.to_bytes(8) + bytes(4)


def build_post(path: str, body: bytes, extra_headers: str = "") -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\n{extra_headers}Content-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def read_until_closed(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as reader:
        return reader.read()
