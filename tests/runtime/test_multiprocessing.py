"""A `Locator` works after a fork, and after being pickled for another process."""

import multiprocessing
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from eyepoint import Locator
from eyepoint.errors import TooManyPixelsError
from eyepoint.models.store import get_bundled_store_path
from tests.support import IMAGE_DIRECTORY, JPEG, ROOT


def test_child_forked_from_a_busy_locator_works_and_retains_no_images():
    command = [sys.executable, "-m", "tests.runtime.fork_busy_locator"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=300)


def test_pickle_contains_the_models_and_the_settings(tmp_path, locator):
    store_directory = shutil.copytree(get_bundled_store_path(), tmp_path / "store")
    pickled = pickle.dumps(Locator(store_directory, default_method="zep", max_pixels=300_000))
    shutil.rmtree(store_directory)
    with pickle.loads(pickled) as restored_locator:
        assert restored_locator.locate(JPEG).faces == locator.locate(JPEG, method="zep").faces
        with pytest.raises(TooManyPixelsError):
            restored_locator.locate(IMAGE_DIRECTORY / "grace_hopper.jpg")


def test_process_pool_gives_the_same_faces(locator):
    paths = sorted(IMAGE_DIRECTORY.glob("*.jpg")) * 3
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        pool_faces = [result.faces for result in pool.map(locator.locate, paths)]
    assert pool_faces == [locator.locate(path).faces for path in paths]
