"""The application from `create_app`, in process."""

import contextlib
import logging
import sys
import threading

import httpx
import pytest
import uvicorn
from fastapi import Response
from websockets.sync.client import connect

from benchmarks.inputs import encode_image
from benchmarks.processes import find_free_port, run_server
from eyepoint.decoding import ImageFile
from eyepoint.decoding.vips import VipsDecoder
from eyepoint.pipeline.image_pipeline import Pipeline
from eyepoint.server.app import create_app
from tests.support import JPEG, ROOT, get_metric, open_test_image, wait_until

IMAGE_PATHS = ("/locate", "/batch", "/align", "/preview")


@pytest.fixture
def app():
    return create_app()


@contextlib.contextmanager
def serve_app(app):
    """Run `app` on an unconfigured uvicorn, and yield a client for it."""
    server = uvicorn.Server(uvicorn.Config(app, port=find_free_port(), log_config=None))
    thread = threading.Thread(target=server.run, name="event-loop", daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started)
        with httpx.Client(base_url=f"http://127.0.0.1:{server.config.port}", timeout=60) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join(60)


def test_added_middleware_sees_every_route(app):
    @app.middleware("http")
    async def require_token(request, call_next):
        return await call_next(request) if "token" in request.headers else Response(None, 401)

    with serve_app(app) as client:
        assert client.get("/models").status_code == 401
        for path in IMAGE_PATHS:
            assert client.post(path, files={"image": JPEG}).status_code == 401
            assert client.post(path, files={"image": JPEG}, headers={"token": "1"}).is_success


def test_documented_middleware_example():
    page = (ROOT / "docs" / "deployment.md").read_text()
    code, port = page.partition("```python")[2].partition("```")[0], find_free_port()
    with run_server([sys.executable, "-c", code], port, env={"EYEPOINT_PORT": str(port)}) as server:
        url = f"{server.url}/locate"
        assert httpx.post(url, content=JPEG).status_code == 403
        assert httpx.post(url, content=JPEG, headers={"X-Tenant": "a"}).json()["faces"]


def test_decoding_and_inference_never_run_on_the_event_loop(app, monkeypatch):
    thread_names = []

    def record_thread(owner, name):
        function = getattr(owner, name)

        def call_function(*args, **kwargs):
            thread_names.append(threading.current_thread().name)
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, call_function)

    for name in ("__init__", "decode_gray", "decode_color", "decode_preview"):
        record_thread(ImageFile, name)
    record_thread(Pipeline, "localize_eyes")
    with serve_app(app) as client:
        assert all(client.post(path, files={"image": JPEG}).is_success for path in IMAGE_PATHS)
        with connect(f"ws://127.0.0.1:{client.base_url.port}/stream", proxy=None) as stream:
            stream.send(JPEG)
            assert "right_eye" in stream.recv(30)
    assert len(thread_names) > 12
    assert all(name.startswith("eyepoint-image") for name in thread_names)


def test_align_decodes_a_png_once(app, monkeypatch):
    decode_calls, iter_strips = [], VipsDecoder.iter_strips
    monkeypatch.setattr(
        VipsDecoder,
        "iter_strips",
        lambda *args, **kwargs: decode_calls.append(kwargs) or iter_strips(*args, **kwargs),
    )
    with serve_app(app) as client:
        response = client.post("/align", content=encode_image(open_test_image(), "PNG"))
    assert response.content.startswith(b"\x89PNG")
    assert len(decode_calls) == 1


def test_missing_face_counts_the_image_once(app):
    with serve_app(app) as client:
        assert client.post("/align?face=1", content=JPEG).json()["code"] == "no_such_face"
        assert get_metric(client, "eyepoint_images_total", outcome="face") == 1
        assert get_metric(client, "eyepoint_images_total") == 1


def test_internal_error_is_a_problem_that_quotes_no_data(app, caplog):
    def raise_error(*_):
        raise RuntimeError("PRIVATE")

    app.state.service.pipeline.process_image = raise_error
    with caplog.at_level(logging.INFO), serve_app(app) as client:
        response = client.post("/locate", content=JPEG)
        assert (response.status_code, response.json()["code"]) == (500, "internal")
        assert get_metric(client, "eyepoint_images_total", method="net", outcome="failed") == 1
        app.state.service.canceller.close()
        assert client.get("/health/ready").json()["code"] == "not_ready"
    assert "RuntimeError" in caplog.text
    assert "PRIVATE" not in caplog.text + response.text
