"""Compatibility with third-party HTTP clients, and with the protocol features that they use."""

import gzip
import json
import socket
import subprocess
import urllib.error
import urllib.request
import zlib

import pytest

from tests.server.test_requests import MULTIPART_HEADERS, assert_problem
from tests.support import IMAGE_DIRECTORY, JPEG, require_executable

IMAGE_PATH = IMAGE_DIRECTORY / "astronaut.jpg"
JAVA_SOURCE = """
import java.net.URI;
import java.net.http.*;
import java.nio.file.Path;
class Post {
    public static void main(String[] args) throws Exception {
        var request = HttpRequest.newBuilder(URI.create(args[0]))
            .POST(HttpRequest.BodyPublishers.ofFile(Path.of(args[1]))).build();
        var client = HttpClient.newHttpClient();
        for (int i = 0; i < 2; i++)
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""


def test_java_client_can_reuse_its_connection(server, tmp_path):
    (tmp_path / "Post.java").write_text(JAVA_SOURCE)
    # These options reduce the CPU time of a short-lived JVM.
    command = [require_executable("java"), "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
    command += [tmp_path / "Post.java", f"{server.url}/locate", IMAGE_PATH]
    responses = subprocess.check_output(command).splitlines()
    assert [len(json.loads(response)["faces"]) for response in responses] == [1, 1]


@pytest.mark.parametrize("header", ["X: x", "Transfer-Encoding: chunked", "Expect: 100-continue"])
def test_curl_http_2_upgrade_offer_is_ignored(server, header):
    command = [require_executable("curl"), "--silent", "--http2", "--header", header]
    command += ["--data-binary", f"@{IMAGE_PATH}", f"{server.url}/locate"]
    assert json.loads(subprocess.check_output(command))["faces"]


@pytest.mark.parametrize(("path", "status"), [("locate", 413), ("locate?x=1", 422), ("no", 404)])
def test_urllib_receives_an_early_error_response(strict_server, path, status):
    headers = {"Authorization": "Bearer secret"}
    request = urllib.request.Request(f"{strict_server.url}/{path}", bytes(40_000_000), headers)
    with pytest.raises(urllib.error.HTTPError) as rejection:
        urllib.request.urlopen(request)
    assert json.load(rejection.value)["status"] == status


def test_http_1_0_connection_is_closed_after_the_response(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(
            b"POST /locate HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(JPEG) + JPEG
        )
        assert b"right_eye" in connection.makefile("rb").read()


def test_expect_continue_head_and_chunked_requests_share_a_connection(server):
    post_head = b"POST /locate HTTP/1.1\r\nHost: x\r\n"
    fragments = [JPEG[start : start + 7] for start in range(0, len(JPEG), 7)]
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(fragment), fragment) for fragment in [*fragments, b""])
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as connection:
        connection.sendall(
            post_head + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(JPEG)
        )
        assert connection.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(JPEG + b"HEAD /static/page.css HTTP/1.1\r\nHost: x\r\n\r\n")
        connection.sendall(
            post_head + b"Connection: close\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks
        )
        responses = connection.makefile("rb").read().split(b"HTTP/1.1 200 OK")
    _, continued_response, head_response, chunked_response = responses
    assert b"text/css" in head_response
    continued_faces, chunked_faces = (
        json.loads(response.partition(b"\r\n\r\n")[2])["faces"]
        for response in (continued_response, chunked_response)
    )
    assert continued_faces == chunked_faces != []


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("gzip", gzip.compress(JPEG + bytes(3_000_000))),
        ("gzip", gzip.compress(JPEG[:999]) + gzip.compress(JPEG[999:])),
        ("deflate", zlib.compress(JPEG)),
    ],
    ids=["gzip", "two streams", "deflate"],
)
def test_compressed_body_gives_the_library_result(http, locator, encoding, body):
    response = http.post("/locate", content=body, headers={"Content-Encoding": encoding})
    assert response.json()["faces"] == locator.locate(JPEG).model_dump()["faces"]


def test_invalid_compressed_bodies_are_rejected(strict):
    def post_body(body, encoding="gzip"):
        return strict.post("/locate", content=body, headers={"Content-Encoding": encoding})

    assert_problem(post_body(gzip.compress(bytes(50_000_000))), 413, "image_too_large")
    assert_problem(post_body(gzip.compress(JPEG)[:-99]), 400, "malformed_request", "cut off")
    assert_problem(post_body(JPEG), 400, "malformed_request", "Content-Encoding")
    assert_problem(post_body(JPEG, "br"), 415, "unsupported_format", "Content-Encoding")
    assert_problem(
        post_body(gzip.compress(JPEG), "identity"), 415, "unsupported_format", "gzip file"
    )


def test_batch_reads_every_filename_encoding(http):
    filename_parameters = [
        b'filename="a"',
        b"filename*=UTF-8''%C3%A9.jpg",
        b"filename=e; filename*=utf-8''%C3%A8",
    ]
    head = b'--b\r\nContent-Disposition: form-data; name="photo"; %s\r\n\r\n'
    parts = [head % parameter + JPEG + b"\r\n" for parameter in [*filename_parameters, b"x=y"]]
    body = b"".join(parts) + b"--b--\r\n"
    entries = http.post("/batch", content=body, headers=MULTIPART_HEADERS).json()["results"]
    assert [entry["name"] for entry in entries] == ["a", "é.jpg", "è", None]
