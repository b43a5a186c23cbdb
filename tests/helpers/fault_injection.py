"""Runs the real service with a fault injected, so that no test depends on the machine's speed."""

import contextlib
import os
import tempfile
from pathlib import Path

from benchmarks.processes import run_service

MARKED_QUERY = "max_faces=9999"
"""Only the requests with this query trigger the injected fault."""
ENDLESS_SEARCH = "while True: detect_faces(self, pyramid, options); time.sleep(0.05)"
"""Repeats the real detector until one of its cancellation points raises."""

PATCH_TEMPLATE = """
import os, sys, time
from eyepoint.pipeline.image_pipeline import Pipeline
decode_image, detect_faces = Pipeline.decode_image, Pipeline.detect_faces

def decode_with_fault(self, file, options):
    pyramid = decode_image(self, file, options)
    if options.max_faces == 9999:
        {statement}
    return pyramid

Pipeline.decode_image = decode_with_fault
"""
# Importing the pipeline would only delay the supervisor and multiprocessing's resource tracker.
_SITECUSTOMIZE = """
import sys
if "--multiprocessing-fork" in sys.orig_argv:
    exec({code!r})
"""


@contextlib.contextmanager
def run_patched_service(code, **settings):
    """Execute `code` in each worker process before it starts."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "sitecustomize.py").write_text(_SITECUSTOMIZE.format(code=code))
        search_path = os.pathsep.join([directory, *os.environ.get("PYTHONPATH", "").split()])
        with run_service(env={"PYTHONPATH": search_path}, **settings) as server:
            yield server


def run_faulty_service(statement=ENDLESS_SEARCH, setup="", **settings):
    """Execute `statement` after decoding, for each request with `MARKED_QUERY`."""
    return run_patched_service(setup + PATCH_TEMPLATE.format(statement=statement), **settings)
