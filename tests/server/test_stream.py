"""The `/stream` WebSocket route, through real sockets."""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys
import threading
from functools import partial

import httpx
import pytest
from PIL import Image
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from benchmarks.inputs import encode_image
from benchmarks.processes import find_free_port, run_service
from eyepoint import Tracker, errors
from eyepoint.client import AsyncClient, Client
from eyepoint.datasets.metrics import get_eye_pair
from eyepoint.results import FrameResult
from tests.helpers.videos import FRAME_RATE, render_two_people, write_video
from tests.support import JPEG, ROOT, assert_eyes, get_metric, run_nginx, wait_until

AUTHORIZATION = {"Authorization": "Bearer secret"}


def open_stream(server, query="", **options):
    return connect(f"ws://127.0.0.1:{server.port}/stream{query}", proxy=None, **options)


def send_and_receive(stream, *messages):
    for message in messages:
        stream.send(message)
    return json.loads(stream.recv(30))


def get_handshake_error_code(server, query="", **options):
    with pytest.raises(InvalidStatus) as rejection:
        open_stream(server, query, **options)
    problem = json.loads(rejection.value.response.body)
    assert problem["status"] == rejection.value.response.status_code
    return problem["code"]


def receive_close_code(stream):
    with pytest.raises(ConnectionClosed) as closure:
        stream.recv(30)
    return closure.value.rcvd.code


def dump_without_timing(result):
    return result.model_dump(exclude={"timing_ms"})


@pytest.fixture(scope="module")
def limited_server():
    with run_service(max_streams=2, max_message_bytes=200_000, api_key="secret") as server:
        yield server


@pytest.fixture
def limited_client(limited_server):
    """After the test, wait until its streams no longer count against `max_streams`."""
    with httpx.Client(base_url=limited_server.url, headers=AUTHORIZATION, timeout=60) as client:
        yield client
        wait_until(lambda: get_metric(client, "eyepoint_streams_open") == 0)


def test_sync_and_async_clients_give_the_tracker_results(server, locator):
    frames = [(frame, index / FRAME_RATE) for index, frame in enumerate(render_two_people())]
    tracker = Tracker(locator)
    expected = [dump_without_timing(tracker.update(*frame)) for frame in frames]
    assert sum(len(result["blinks"]) for result in expected) == 1

    async def run_async_client():
        async with AsyncClient(server.url) as client, client.stream() as stream:
            return [dump_without_timing(await stream.update(*frame)) for frame in frames]

    with Client(server.url) as client, client.stream() as stream:
        assert [dump_without_timing(stream.update(*frame)) for frame in frames] == expected
        with pytest.raises(errors.UnsupportedFormatError):
            stream.update(b"text")
        assert stream.update(JPEG).frame == len(frames)
    assert asyncio.run(run_async_client()) == expected


def test_stream_applies_the_client_options(server, locator):
    tracker = Tracker(locator, method="ipd", max_faces=1)
    with Client(server.url) as client, client.stream(method="ipd", max_faces=1) as stream:
        for index, frame in enumerate(render_two_people()):
            actual, expected = (
                source.update(frame, index / FRAME_RATE) for source in (stream, tracker)
            )
            assert (actual.method, actual.blinks) == ("ipd", expected.blinks)
            assert_eyes(actual, get_eye_pair(expected.faces[0]), 0.001)


def test_frame_json_matches_the_result_model(server):
    with open_stream(server) as stream:
        for index, frame in enumerate(render_two_people()):
            stream.send(json.dumps({"time": index / FRAME_RATE}))
            stream.send(encode_image(Image.fromarray(frame)))
            response = stream.recv(30)
            assert FrameResult.model_validate_json(response).model_dump_json() == response


def test_each_image_gets_one_response_in_order(server):
    messages = ['{"time": 1.25}', JPEG, b"", JPEG[:5000], "soon", JPEG, '{"time": NaN}', JPEG, JPEG]
    with open_stream(server) as stream:
        for message in messages:
            stream.send(message)
        first, *problems, last = (json.loads(stream.recv(30)) for _ in range(6))
    assert (first["frame"], first["time"], first["faces"][0]["id"]) == (0, 1.25, 0)
    codes = ["no_image", "damaged_image", "malformed_request", "malformed_request"]
    assert [problem["code"] for problem in problems] == codes
    assert last["frame"] == 1
    assert 0 < last["time"] != 1.25


def test_invalid_handshake_gets_a_problem(server, http):
    assert get_handshake_error_code(server, "?method=best") == "invalid_parameter"
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
    assert http.post("/locate", content=JPEG, headers=upgrade).json()["faces"]
    assert http.get("/stream").json()["code"] == "upgrade_required"
    for origin in ("https://evil.example", "null", f"{server.url}.evil.example"):
        assert get_handshake_error_code(server, origin=origin) == "forbidden_origin"
    with open_stream(server, origin=server.url) as stream:
        assert send_and_receive(stream, JPEG)["faces"]


def test_stream_requires_the_key_in_a_header_or_its_first_message(strict_server):
    server = strict_server
    invalid_headers = {"Authorization": "Bearer guess"}
    assert get_handshake_error_code(server, additional_headers=invalid_headers) == "unauthorized"
    assert get_handshake_error_code(server, "?api_key=secret") == "invalid_parameter"
    for first_message in (JPEG, '{"api_key": "guess"}', '{"time": 1}'):
        with open_stream(server) as stream:
            assert send_and_receive(stream, first_message)["code"] == "unauthorized"
            assert receive_close_code(stream) == 1008
    with open_stream(server, origin="https://app.example") as stream:
        assert send_and_receive(stream, '{"api_key": "secret"}', JPEG)["faces"]
    with pytest.raises(errors.UnauthorizedError), Client(server.url).stream() as stream:
        stream.update(JPEG)
    assert "secret" not in server.log_path.read_text()


def test_image_limits_apply_to_frames(strict_server):
    with open_stream(strict_server, additional_headers=AUTHORIZATION) as stream:
        assert send_and_receive(stream, bytes(150_001))["code"] == "image_too_large"
        large_image = encode_image(Image.new("L", (700, 700)))
        assert send_and_receive(stream, large_image)["code"] == "too_many_pixels"
        assert send_and_receive(stream, JPEG)["frame"] == 0


def test_streams_over_the_limit_are_rejected(limited_server, limited_client):
    open_authorized_stream = partial(open_stream, limited_server, additional_headers=AUTHORIZATION)
    with open_authorized_stream(), open_authorized_stream():
        code = get_handshake_error_code(limited_server, additional_headers=AUTHORIZATION)
        assert code == "overloaded"
    wait_until(lambda: get_metric(limited_client, "eyepoint_streams_open") == 0)
    with open_authorized_stream() as stream:
        assert send_and_receive(stream, JPEG)["faces"]


@pytest.mark.usefixtures("limited_client")
def test_streams_without_a_key_have_their_own_limit(limited_server):
    open_authorized_stream = partial(open_stream, limited_server, additional_headers=AUTHORIZATION)
    with open_stream(limited_server) as unauthenticated_stream, open_stream(limited_server):
        assert get_handshake_error_code(limited_server) == "overloaded"
        with open_authorized_stream() as stream, open_authorized_stream():
            problem = send_and_receive(unauthenticated_stream, '{"api_key": "secret"}')
            assert problem["code"] == "overloaded"
            assert receive_close_code(unauthenticated_stream) == 1008
            assert send_and_receive(stream, JPEG)["faces"]


@pytest.mark.usefixtures("limited_client")
def test_oversized_message_closes_the_stream(limited_server):
    with Client(limited_server.url, api_key="secret").stream() as stream:
        with pytest.raises(errors.ImageTooLargeError, match="EYEPOINT_MAX_MESSAGE_BYTES"):
            stream.update(bytes(9_000_000))
        with pytest.raises(errors.EyepointError):
            stream.update(JPEG)


def test_stream_is_logged_and_counted_in_metrics(limited_server, limited_client):
    get_value = partial(get_metric, limited_client)
    initial_image_count = get_value("eyepoint_images_total", outcome="face")
    initial_frame_count = get_value("eyepoint_stream_frames_total")
    headers = AUTHORIZATION | {"X-Request-ID": "stream-1"}
    with open_stream(limited_server, "?max_faces=77", additional_headers=headers) as stream:
        assert stream.response.headers["x-request-id"] == "stream-1"
        for image in (JPEG, JPEG, b"text"):
            send_and_receive(stream, image)
        assert get_value("eyepoint_streams_open") == 1
        assert get_value("eyepoint_images_total", outcome="face") == initial_image_count + 2
        assert get_value("eyepoint_stream_frames_total") == initial_frame_count + 3
    wait_until(lambda: '"stream-1"' in limited_server.log_path.read_text())
    assert get_value("eyepoint_streams_open") == 0
    assert get_value("eyepoint_request_duration_seconds_count") == 0
    log = limited_server.log_path.read_text()
    entry = json.loads(next(line for line in log.splitlines() if '"stream-1"' in line))
    assert entry.items() >= {"route": "/stream", "status": 101, "frames": 3}.items()
    assert "max_faces" not in log
    assert "ERROR" not in log


def test_sigterm_closes_streams_cleanly():
    def send_continuously(stream):
        with contextlib.suppress(ConnectionClosed):
            while True:
                stream.send(JPEG)

    with (
        run_service() as server,
        open_stream(server) as idle_stream,
        open_stream(server) as busy_stream,
    ):
        threading.Thread(target=send_continuously, args=[busy_stream], daemon=True).start()
        frame_indices = [json.loads(busy_stream.recv(30))["frame"] for _ in range(5)]
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionClosed) as closure:
            while True:
                frame_indices.append(json.loads(busy_stream.recv(30))["frame"])
        assert (closure.value.rcvd.code, receive_close_code(idle_stream)) == (1012, 1012)
        assert frame_indices == list(range(len(frame_indices)))
        assert server.process.wait(20) == 0
        assert "ERROR" not in server.log_path.read_text()


def test_stream_works_through_the_bundled_nginx_configuration(server, tmp_path):
    port = find_free_port()
    site = (ROOT / "deploy" / "nginx" / "eyepoint.conf").read_text()
    for default_port, test_port in {8001: server.port, 8002: server.port, 8080: port}.items():
        site = site.replace(f":{default_port}", f":{test_port}")
    with run_nginx(site.replace("/dev/shm/eyepoint-nginx", "body"), port, tmp_path) as proxy:
        assert get_handshake_error_code(proxy, origin="https://evil.example") == "forbidden_origin"
        with open_stream(proxy, "?method=zep", origin=proxy.url) as stream:
            assert send_and_receive(stream, JPEG)["method"] == "zep"


def test_blinks_example_prints_each_blink(server, tmp_path):
    video = write_video(tmp_path / "video.mp4", render_two_people(2))
    command = [sys.executable, ROOT / "examples" / "blinks.py", video, server.url]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert lines == ["id 1: both, 0.40 to 0.60 s", "id 1: both, 1.40 to 1.60 s"]
