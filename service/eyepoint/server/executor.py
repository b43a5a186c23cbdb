"""The thread pools on which all decoding and inference run, within a memory budget."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from filelock import FileLock, Timeout

from eyepoint.runtime.cancellation import CancellationToken, raise_if_cancelled
from eyepoint.server.settings import Settings

_MAX_REGULAR_SEARCH_AREA = 50_000  # 80 MP with default options, or 3 MP with min_eye_distance=8.
_CANCELLATION_POLL_SECONDS = 0.05


class ImageTask[T](NamedTuple):
    """The work on one image, with the costs that its header predicts."""

    run: Callable[[], T]
    memory_cost_pixels: int
    search_area: float = 0.0


class ImageExecutor:
    """Runs cancellable work. Oversized images use their own thread, so they delay no others."""

    def __init__(self, settings: Settings, lock_directory: Path) -> None:
        self.thread_count = settings.threads
        self._regular_pool = ThreadPoolExecutor(settings.threads, "eyepoint-image")
        self._oversized_pool = ThreadPoolExecutor(1, "eyepoint-large")
        self._max_pixels = self._free_pixels = settings.pixel_budget
        self._pixels_released = threading.Condition()
        # The workers share it. The operating system releases it if its process is killed.
        self._oversized_lock = FileLock(lock_directory / "large-image.lock")
        self.cancellation_times: dict[object, float] = {}
        """The `monotonic` time at which each function that is still running was cancelled."""

    async def run_task[T](
        self, token: CancellationToken, create_task: Callable[[], ImageTask[T]]
    ) -> T:
        """Call `create_task`, which parses the image's header, and run the task that it returns."""

        def run_unless_oversized() -> ImageTask[T] | T:
            task = create_task()
            is_slow = task.search_area > _MAX_REGULAR_SEARCH_AREA
            if is_slow or task.memory_cost_pixels > self._max_pixels:
                return task
            return self._run_within_budget(task)

        outcome = await self.run_function(token, run_unless_oversized)
        if isinstance(outcome, ImageTask):
            run: Callable[[], T] = partial(self._run_within_budget, outcome)
            return await self.run_function(token, run, is_oversized=True)
        return outcome

    async def run_function[T](
        self, token: CancellationToken, function: Callable[[], T], *, is_oversized: bool = False
    ) -> T:
        """Wait until `function` has ended or will never start, so that the queue counts it."""
        token.raise_if_cancelled()
        # A cancelled future stays in the pool's queue, and must not keep the upload alive there.
        pending_functions = [function]
        pool = self._oversized_pool if is_oversized else self._regular_pool
        future = pool.submit(lambda: token.run(pending_functions.pop()))

        def cancel_future() -> None:
            if future.cancel():
                pending_functions.clear()
            else:
                self.cancellation_times[future] = monotonic()

        token.callbacks.add(cancel_future)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            token.raise_if_cancelled()
            raise
        finally:
            token.callbacks.remove(cancel_future)
            self.cancellation_times.pop(future, None)

    def close(self) -> None:
        self._regular_pool.shutdown()
        self._oversized_pool.shutdown()

    def _run_within_budget[T](self, task: ImageTask[T]) -> T:
        """Run `task` when its pixels are free, or alone if it exceeds the whole budget."""
        while task.memory_cost_pixels > self._max_pixels:
            raise_if_cancelled()
            with (
                contextlib.suppress(Timeout),
                self._oversized_lock.acquire(_CANCELLATION_POLL_SECONDS),
            ):
                return task.run()
        with self._pixels_released:
            while self._free_pixels < task.memory_cost_pixels:
                self._pixels_released.wait(_CANCELLATION_POLL_SECONDS)
                raise_if_cancelled()
            self._free_pixels -= task.memory_cost_pixels
        try:
            return task.run()
        finally:
            with self._pixels_released:
                self._free_pixels += task.memory_cost_pixels
                self._pixels_released.notify_all()
