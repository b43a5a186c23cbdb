"""Decoded pixels depend only on their own file, and no decoder retains a file."""

import os
import pickle
import subprocess
import sys

import pyvips

from tests.decoding.sample_files import FILE_FACTORIES, encode_sample, encode_variant
from tests.decoding.test_tiff import SUPPORTED_TIFFS, UNSUPPORTED_TIFFS
from tests.support import ROOT


def test_no_pixel_comes_from_uninitialized_memory():
    files = {name: encode_variant(name) for name in FILE_FACTORIES}
    pickled_files = pickle.dumps(files | SUPPORTED_TIFFS | UNSUPPORTED_TIFFS)

    # glibc fills allocated and freed memory with a byte that MALLOC_PERTURB_ selects, so an
    # uninitialized pixel gives different digests in the two runs.
    def compute_digests(perturb_byte):
        env = os.environ | {"MALLOC_PERTURB_": str(perturb_byte)}
        command = [sys.executable, "-m", "tests.decoding.print_pixel_digests"]
        return subprocess.check_output(command, cwd=ROOT, env=env, input=pickled_files).splitlines()

    digests = compute_digests(1)
    assert len(digests) > 100
    assert digests == compute_digests(200)


def test_libvips_cache_retains_no_file(locator):
    for format_name in ("PNG", "TIFF", "GIF", "AVIF", "WEBP"):
        assert locator.locate(encode_sample(format_name)).faces
        assert pyvips.cache_get_size() == 0
