"""A script that checks child processes that are forked while other threads use a `Locator`."""

import gc
import os
import signal
import threading

import cv2

from eyepoint import Locator
from eyepoint.imaging.pyramid import Pyramid
from tests.decoding.sample_files import encode_sample

FORK_COUNT = 25
BUSY_THREAD_COUNT = 3
OPENCV_THREAD_COUNT = 4
CHILD_TIMEOUT_SECONDS = 30
CHILD_ITERATION_COUNT = 10
# A child processes 20 images. The queue of its thread pool may still reference the last few.
MAX_RETAINED_PYRAMID_COUNT = 5


def locate_faces(locator):
    return [locator.locate(encode_sample(name), method="ipd").faces for name in ("JPEG", "PNG")]


def count_pyramids():
    return sum(isinstance(instance, Pyramid) for instance in gc.get_objects())


def check_child(locator, expected_faces):
    inherited_pyramid_count = count_pyramids()
    return (
        all(locate_faces(locator) == expected_faces for _ in range(CHILD_ITERATION_COUNT))
        and cv2.getNumThreads() == 1
        and count_pyramids() - inherited_pyramid_count <= MAX_RETAINED_PYRAMID_COUNT
    )


def main():
    cv2.setNumThreads(OPENCV_THREAD_COUNT)
    locator = Locator()
    expected_faces = locate_faces(locator)
    gc.freeze()  # `gc.get_objects` then skips everything that was imported.
    should_stop = threading.Event()
    may_run = threading.Event()
    finished_iterations = threading.Semaphore(0)

    def locate_until_stopped():
        while may_run.wait() and not should_stop.is_set():
            locate_faces(locator)
            finished_iterations.release()

    def resume_threads():
        """Unpause the threads, and return when they have done new work and are still busy."""
        while finished_iterations.acquire(blocking=False):
            pass
        may_run.set()
        for _ in threads:
            finished_iterations.acquire()

    threads = [threading.Thread(target=locate_until_stopped) for _ in range(BUSY_THREAD_COUNT)]
    for thread in threads:
        thread.start()
    wait_statuses = []
    for _ in range(FORK_COUNT):
        resume_threads()
        if not (child_pid := os.fork()):
            signal.alarm(CHILD_TIMEOUT_SECONDS)
            os._exit(0 if check_child(locator, expected_faces) else 1)
        may_run.clear()  # The threads need to be busy only during the fork.
        wait_statuses.append(os.waitpid(child_pid, 0)[1])
    should_stop.set()
    may_run.set()
    for thread in threads:
        thread.join()
    assert not any(wait_statuses), wait_statuses
    assert cv2.getNumThreads() == OPENCV_THREAD_COUNT


if __name__ == "__main__":
    main()
