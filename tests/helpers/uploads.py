"""Requests whose body the test sends in steps."""

from http.client import HTTPConnection


def start_partial_request(server, content_length, body_prefix=b"", path="/locate", **headers):
    """Send the headers and `body_prefix`. Continue with the connection's `send` or `getresponse`.

    A `content_length` of None selects chunked encoding. Underscores in `headers` become hyphens.
    """
    connection = HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.putrequest("POST", path)
    if content_length:
        length_header = {"Content-Length": content_length}
    else:
        length_header = {"Transfer-Encoding": "chunked"}
    for name, value in (length_header | headers).items():
        connection.putheader(name.replace("_", "-"), value)
    connection.endheaders(body_prefix)
    return connection
