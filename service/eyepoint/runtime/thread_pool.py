"""The thread pool that runs the eye searches concurrently."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context


class SearchPool:
    """A thread pool that splits a batch with the calling thread, and is usable after a fork."""

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._create_executor()

    def map_parallel[Item, Output](
        self, process_batch: Callable[[Sequence[Item]], list[Output]], items: Sequence[Item]
    ) -> list[Output]:
        """Return `process_batch(items)`, with the second half of `items` submitted to the pool.

        If the pool has not started its half when the calling thread finishes the first, the
        calling thread runs it, so a saturated pool causes neither a deadlock nor a delay.
        """
        if self._owner_pid != os.getpid():  # A forked child inherits no threads.
            self._create_executor()
        first_half, second_half = items[: len(items) // 2], items[len(items) // 2 :]
        future = self._executor.submit(copy_context().run, process_batch, second_half)
        try:
            outputs = process_batch(first_half)
        except BaseException:
            wait([] if future.cancel() else [future])
            raise
        return outputs + (process_batch(second_half) if future.cancel() else future.result())

    def close(self) -> None:
        if self._owner_pid == os.getpid():
            self._executor.shutdown()

    def _create_executor(self) -> None:
        self._executor = ThreadPoolExecutor(self._thread_count, "eyepoint-search")
        self._owner_pid = os.getpid()
