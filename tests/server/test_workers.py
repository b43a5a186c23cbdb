"""Worker supervision, shutdown, and recovery from failures of the environment."""

import contextlib
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from benchmarks.processes import find_free_port, run_service
from eyepoint.server.settings import METRICS_DIRECTORY_VARIABLE
from tests.decoding.sample_files import FORMAT_NAMES, encode_sample
from tests.helpers.fault_injection import MARKED_QUERY, run_faulty_service, run_patched_service
from tests.helpers.uploads import start_partial_request
from tests.support import JPEG, get_metric, require_executable, wait_until

SERVE_COMMAND = [sys.executable, "-m", "eyepoint", "serve"]


def create_client(server):
    """Return a client that opens a new connection for each request."""
    limits = httpx.Limits(max_keepalive_connections=0)
    return httpx.Client(base_url=server.url, limits=limits, timeout=60)


def is_port_closed(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def has_exited(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def start_marked_request(server):
    return start_partial_request(server, len(JPEG), JPEG, f"/locate?{MARKED_QUERY}")


def get_metrics_directory(worker):
    return Path(worker.environ()[METRICS_DIRECTORY_VARIABLE])


@contextlib.contextmanager
def expect_replacements(server, worker_count):
    """On exit, wait until `worker_count` more workers have become ready."""
    expected_start_count = server.count_worker_starts() + worker_count
    yield
    server.wait_until_ready(expected_start_count)


@contextlib.contextmanager
def run_loading_service(directory, command_prefix=()):
    """Yield the parent process of a service whose only worker never finishes loading."""
    code = 'import sys, time\nif "--multiprocessing-fork" in sys.orig_argv: time.sleep(999)'
    (directory / "sitecustomize.py").write_text(code)
    search_path = os.pathsep.join([str(directory), *os.environ.get("PYTHONPATH", "").split()])
    env = os.environ | {"PYTHONPATH": search_path, "EYEPOINT_WORKER_TIMEOUT": "1"}
    command = [*command_prefix, *SERVE_COMMAND, "--port", str(find_free_port()), "--workers", "1"]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(psutil.Process(process.pid).children)
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def gate_path(tmp_path_factory):
    return tmp_path_factory.mktemp("workers") / "gate"


@pytest.fixture(scope="module")
def two_worker_server(gate_path):
    """No worker starts to load while `gate_path` exists. Each test must leave both ready."""
    code = f"import os, time\nwhile os.path.exists({str(gate_path)!r}): time.sleep(0.01)"
    with run_patched_service(code, workers=2, worker_timeout=5) as server:
        metrics_directory = get_metrics_directory(server.list_workers()[0])
        yield server
    assert not metrics_directory.exists()  # Even though a test has made the workers re-create it.


@pytest.fixture
def two_worker_client(two_worker_server, gate_path):
    with create_client(two_worker_server) as client:
        yield client
        gate_path.unlink(missing_ok=True)
        wait_until(lambda: get_metric(client, "eyepoint_requests_in_progress") == 0)


def test_killed_workers_are_replaced_and_metrics_stay_correct(two_worker_server, two_worker_client):
    server, client = two_worker_server, two_worker_client

    def count_successes():
        return get_metric(client, "eyepoint_requests_total", status="200")

    def count_images():
        return get_metric(client, "eyepoint_images_total", method="net", outcome="face")

    def count_eyes():
        return get_metric(client, "eyepoint_eye_confidence_count")

    initial_success_count = count_successes()
    initial_image_count = count_images()
    initial_eye_count = count_eyes()
    for _ in range(10):
        client.post("/locate", content=JPEG)
    partial_request = start_partial_request(server, 1000)
    wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 1)
    wait_until(lambda: count_successes() == initial_success_count + 10)
    with expect_replacements(server, 2):
        for worker in server.list_workers():
            worker.kill()
    partial_request.close()
    client.post("/locate", content=JPEG)
    wait_until(lambda: count_successes() == initial_success_count + 11)
    assert count_images() == initial_image_count + 11
    assert count_eyes() == initial_eye_count + 22
    assert get_metric(client, "eyepoint_model_info", model="net") == 1
    assert get_metric(client, "eyepoint_queue_capacity") == 512
    assert get_metric(client, "eyepoint_queue_depth") == 0
    assert get_metric(client, "eyepoint_requests_in_progress") == 0


def test_replacement_that_is_killed_while_loading_is_replaced(
    two_worker_server, two_worker_client, gate_path
):
    server = two_worker_server
    original_workers = set(server.list_workers())
    with expect_replacements(server, 1):
        gate_path.touch()
        next(iter(original_workers)).kill()
        wait_until(lambda: set(server.list_workers()) - original_workers)
        (set(server.list_workers()) - original_workers).pop().kill()
        gate_path.unlink()
    assert two_worker_client.post("/locate", content=JPEG).is_success


def test_worker_that_starts_slowly_is_not_killed(tmp_path):
    start_log = tmp_path / "starts"
    code = f"import time\nprint(file=open({str(start_log)!r}, 'a'), flush=True)\ntime.sleep(5)"
    with run_patched_service(code, worker_timeout=2) as server, create_client(server) as client:
        assert client.post("/locate", content=JPEG).is_success
    assert len(start_log.read_text().splitlines()) == 1


def test_suspended_worker_is_replaced_while_another_is_starting(
    two_worker_server, two_worker_client, gate_path
):
    server = two_worker_server
    killed_worker, suspended_worker = original_workers = server.list_workers()
    with expect_replacements(server, 2):
        gate_path.touch()
        killed_worker.kill()
        wait_until(lambda: set(server.list_workers()) - set(original_workers))
        (starting_worker,) = set(server.list_workers()) - set(original_workers)
        suspended_worker.suspend()
        wait_until(lambda: has_exited(suspended_worker))
        gate_path.unlink()
    assert starting_worker in server.list_workers()


def test_suspended_worker_is_bypassed_and_replaced(two_worker_server, two_worker_client):
    suspended_worker = two_worker_server.list_workers()[0]
    with expect_replacements(two_worker_server, 1):
        suspended_worker.suspend()
        assert all(two_worker_client.post("/locate", content=JPEG).is_success for _ in range(5))
        wait_until(lambda: has_exited(suspended_worker))


def test_service_survives_the_deletion_of_its_metrics_directory(
    two_worker_server, two_worker_client
):
    server, client = two_worker_server, two_worker_client
    directory = get_metrics_directory(server.list_workers()[0])
    with contextlib.closing(start_partial_request(server, 1000)):
        wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 1)
        # Renaming is atomic, unlike a recursive delete.
        shutil.rmtree(directory.rename(directory.with_suffix(".deleted")))
        assert client.get("/metrics").is_success
        wait_until(lambda: get_metric(client, "eyepoint_queue_capacity") == 512)
        assert get_metric(client, "eyepoint_queue_depth") == 1
    wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 0)
    with expect_replacements(server, 2):
        for worker in server.list_workers():
            worker.kill()
        shutil.rmtree(directory)
    assert client.post("/locate", content=JPEG).is_success
    assert get_metric(client, "eyepoint_images_total", outcome="face") == 1
    for path in directory.iterdir():
        os.utime(path, (0, 0))
    wait_until(lambda: all(path.stat().st_mtime > 0 for path in directory.iterdir()))


def test_process_that_deletes_the_metrics_files_does_not_map_them(two_worker_server):
    """Windows cannot delete a mapped file."""

    def has_mapped_metrics(process):
        return any(mapping.path.endswith(".db") for mapping in process.memory_maps())

    assert has_mapped_metrics(two_worker_server.list_workers()[0])
    assert not has_mapped_metrics(psutil.Process(two_worker_server.process.pid))


@pytest.fixture(scope="module")
def blocking_server():
    """A marked request blocks its pool thread, and SIGUSR1 blocks a worker's event loop.

    A Python signal handler runs on the main thread, which is the event loop's. Only the worker's
    own watchdog has a short timeout, since the parent's health check also limits a slow start-up.
    """
    setup = """import os, signal, time, eyepoint.server.worker as worker
os.environ["EYEPOINT_WORKER_TIMEOUT"] = "3"
signal.signal(signal.SIGUSR1, lambda *_: time.sleep(999))
worker._THREAD_TIMEOUT_FACTOR = 0.1
"""
    with run_faulty_service(
        "time.sleep(999)", setup, worker_timeout=30, request_timeout=1
    ) as server:
        yield server


@pytest.mark.parametrize("blocked_thread", ["event loop", "pool thread"])
def test_worker_with_a_blocked_thread_is_replaced(blocking_server, blocked_thread):
    (worker,) = blocking_server.list_workers()
    initial_log_length = len(blocking_server.log_path.read_text())
    with expect_replacements(blocking_server, 1), contextlib.ExitStack() as stack:
        if blocked_thread == "event loop":
            worker.send_signal(signal.SIGUSR1)
        else:
            stack.enter_context(contextlib.closing(start_marked_request(blocking_server)))
        wait_until(lambda: has_exited(worker))
    with create_client(blocking_server) as client:
        assert client.post("/locate", content=JPEG).is_success
    assert "most recent call first" in blocking_server.log_path.read_text()[initial_log_length:]


def test_exhausted_file_descriptors_give_503():
    with run_service() as server, httpx.Client(base_url=server.url, timeout=60) as client:
        assert client.get("/health/live").is_success
        (worker,) = server.list_workers()
        original_limits = worker.rlimit(resource.RLIMIT_NOFILE)
        worker.rlimit(resource.RLIMIT_NOFILE, (3, original_limits[1]))
        for path in ("/metrics", "/", "/docs", "/static/page.js"):
            response = client.get(path)
            assert (response.status_code, response.headers["retry-after"]) == (503, "1"), path
            assert "file descriptors" in response.json()["detail"]
        # A crop of this size exceeds the pixel budget, so the worker must open its lock file.
        assert client.post("/align?size=4096", content=JPEG).status_code == 503
        for image_format in FORMAT_NAMES:
            for path in ("/locate", "/align", "/preview"):
                assert client.post(path, content=encode_sample(image_format)).status_code in (
                    200,
                    503,
                ), image_format
        worker.rlimit(resource.RLIMIT_NOFILE, original_limits)
        assert all(client.get(path).is_success for path in ("/metrics", "/"))
        assert all(
            client.post("/preview", content=encode_sample(image_format)).is_success
            for image_format in FORMAT_NAMES
        )


@pytest.mark.parametrize(
    ("stop_signal", "grace_seconds"), [(signal.SIGTERM, 0.3), (signal.SIGINT, 999)]
)
def test_requests_get_503_after_the_grace_period_or_ctrl_c(stop_signal, grace_seconds):
    with run_faulty_service(shutdown_grace=grace_seconds) as server:
        running_request = start_marked_request(server)
        stalled_request = start_partial_request(server, 1000)
        with create_client(server) as client:
            wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 2)
        server.process.send_signal(stop_signal)
        assert json.load(running_request.getresponse())["code"] == "not_ready"
        assert server.process.wait(60) == 0
        with pytest.raises(ConnectionError):
            stalled_request.getresponse()
        assert "Traceback" not in server.log_path.read_text()


@pytest.mark.parametrize(
    ("stop_signal", "worker_count"), [(signal.SIGTERM, 2), (signal.SIGHUP, 1), (signal.SIGKILL, 1)]
)
def test_stopping_the_parent_closes_the_port_and_finishes_requests(stop_signal, worker_count):
    with run_service(workers=worker_count) as server, create_client(server) as client:
        workers = server.list_workers()
        accepted_request = start_partial_request(server, len(JPEG), JPEG[:100])
        wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 1)
        server.process.send_signal(stop_signal)
        wait_until(lambda: is_port_closed(server))
        accepted_request.send(JPEG[100:])
        assert b"right_eye" in accepted_request.getresponse().read()
        assert server.process.wait(60) == (-stop_signal if stop_signal == signal.SIGKILL else 0)
        wait_until(lambda: all(map(has_exited, workers)))


def test_worker_gets_its_grace_period_after_a_console_break():
    """On Windows, uvicorn stops a worker with SIGBREAK. SIGUSR1 simulates it here."""
    setup = "import signal, uvicorn.server\nuvicorn.server.HANDLED_SIGNALS += (signal.SIGUSR1,)\n"
    with run_faulty_service(setup=setup, shutdown_grace=0.3) as server:
        with create_client(server) as client:
            running_request = start_marked_request(server)
            wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 1)
        server.list_workers()[0].send_signal(signal.SIGUSR1)
        assert json.load(running_request.getresponse())["code"] == "not_ready"


def test_worker_that_ignores_shutdown_is_killed():
    with run_faulty_service("time.sleep(999)", shutdown_grace=0, worker_timeout=999) as server:
        (worker,) = server.list_workers()
        with contextlib.closing(start_marked_request(server)), create_client(server) as client:
            wait_until(lambda: get_metric(client, "eyepoint_queue_depth") == 1)
            server.process.terminate()
            assert server.process.wait(60) == 0
        assert has_exited(worker)


def test_sighup_is_ignored_under_nohup(tmp_path):
    """The parent has installed its signal handlers by the time it starts a worker."""
    with run_loading_service(tmp_path, [require_executable("nohup")]) as process:
        status = Path(f"/proc/{process.pid}/status").read_text()
        ignored_mask = int(status.partition("SigIgn:")[2].split()[0], 16)
        assert ignored_mask & 1 << (signal.SIGHUP - 1)


def test_sigterm_stops_a_service_whose_worker_is_still_loading(tmp_path):
    with run_loading_service(tmp_path) as process:
        process.terminate()
        assert process.wait(60) == 0


def test_worker_that_crashes_at_start_up_stops_the_service():
    with (
        pytest.raises(RuntimeError, match="eyepoint: A worker failed to start"),
        run_patched_service("import os; os._exit(1)"),
    ):
        pass


def test_full_temporary_directory_stops_start_up_and_is_named(tmp_path):
    command = [require_executable("unshare"), "--map-root-user", "--mount", "sh", "-c"]
    command += ['mount -t tmpfs -o size=8k tmpfs "$TMPDIR" && exec "$@"', "sh", *SERVE_COMMAND]
    command += ["--port", str(find_free_port()), "--workers", "2"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    process = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert process.returncode == 2
    assert f"{tmp_path}: No space left" in process.stderr
    assert "Traceback" not in process.stderr
