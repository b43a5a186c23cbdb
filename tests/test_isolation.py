"""eyepoint contacts no remote host, and changes no setting of the program that imports it."""

import os
import re
import subprocess
import sys

import pytest

from tests.decoding.sample_files import FORMAT_NAMES, encode_sample
from tests.support import IMAGE_DIRECTORY, require_executable

IMAGE_PATH = str(IMAGE_DIRECTORY / "astronaut.jpg")
# ONNX Runtime would send its first telemetry a few seconds after it loads its first model.
WAIT_FOR_TELEMETRY = "import time; time.sleep(12)"
SCRIPTS = {
    "library": f"""
from eyepoint import Locator
assert Locator().locate({IMAGE_PATH!r}).faces
{WAIT_FOR_TELEMETRY}
""",
    "command": f"""
import atexit, sys
from eyepoint.cli import main
atexit.register(exec, {WAIT_FOR_TELEMETRY!r})
sys.argv = ["eyepoint", "locate", {IMAGE_PATH!r}]
main()
""",
    "service": f"""
import subprocess, sys, httpx
from eyepoint.client import Client
with subprocess.Popen([sys.executable, "-m", "eyepoint", "serve", "--workers", "1"]) as service:
    try:
        assert Client(retries=12).locate({IMAGE_PATH!r}).faces
        assert httpx.get("http://127.0.0.1:8000/docs").is_success
        {WAIT_FOR_TELEMETRY}
    finally:
        service.terminate()
""",
    # This proves that strace sees a DNS query from native code. No packet leaves the namespace.
    "control": "import socket, contextlib\n"
    "with contextlib.suppress(OSError): socket.getaddrinfo('eyepoint.invalid', 80)",
}


@pytest.fixture(scope="module")
def trace_directories(tmp_path_factory):
    """Run all scripts concurrently under strace, each in a network namespace with only loopback.

    Return each script's directory, which contains its file `trace` and its home directory `home`.
    """
    directories = {name: tmp_path_factory.mktemp(name) for name in SCRIPTS}
    processes = []
    for name, directory in directories.items():
        (directory / "home").mkdir()
        command = [require_executable("unshare"), "--map-root-user", "--net", "sh", "-c"]
        command += [f'{require_executable("ip")} link set lo up && exec "$@"', "sh"]
        command += [require_executable("strace"), "-f", "--seccomp-bpf", "-o", directory / "trace"]
        command += ["-e", "trace=connect,sendto,sendmsg,sendmmsg"]
        command += [sys.executable, "-c", SCRIPTS[name]]
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(directory / "home"),
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        }
        processes.append(subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL))
    assert [process.wait(300) for process in processes] == [0] * len(processes)
    return directories


def read_destinations(directory):
    """Return the port and address of each traced destination, except the service itself."""
    trace = (directory / "trace").read_text()
    destinations = re.findall(r"sin6?_port=htons\((\d+)\).*?\"(.*?)\"", trace)
    return set(destinations) - {("8000", "127.0.0.1")}


@pytest.mark.parametrize("name", ["library", "command", "service"])
def test_no_remote_host_is_contacted_and_no_device_id_is_stored(trace_directories, name):
    assert read_destinations(trace_directories["control"])
    assert read_destinations(trace_directories[name]) == set()
    assert list((trace_directories[name] / "home").rglob("*")) == []


HOST_SCRIPT = """
import logging, os, signal, sys, warnings
import cv2, numpy, onnxruntime, pillow_heif, pyvips
from PIL import Image, ImageFile
Image.init()
cv2.setNumThreads(3)

def get_settings():
    return repr((
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, Image.registered_extensions(),
        cv2.getNumThreads(), cv2.utils.logging.getLogLevel(), pyvips.cache_get_max(),
        vars(pillow_heif.options), warnings.filters, numpy.geterr(), dict(os.environ),
        logging.root.level, logging.root.handlers, [*map(signal.getsignal, (2, 15))],
    ))

Image.MAX_IMAGE_PIXELS = 1000  # eyepoint must neither change nor obey this limit.
initial_settings = get_settings()
from eyepoint import Locator
for path in sys.argv[1:]:
    assert Locator().locate(path).faces, path
assert get_settings() == initial_settings
"""


def test_host_program_settings_are_unchanged(tmp_path):
    for image_format in FORMAT_NAMES:
        (tmp_path / image_format).write_bytes(encode_sample(image_format))
    env = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, "-c", HOST_SCRIPT, *tmp_path.iterdir()], env=env, check=True)
