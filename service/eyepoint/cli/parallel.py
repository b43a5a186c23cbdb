"""An ordered, cancelable parallel map over the files of a command."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from eyepoint.errors import AbandonedError
from eyepoint.runtime.cancellation import CancellationToken
from eyepoint.runtime.cpus import count_usable_cpus

_PREFETCH_ITEMS_PER_THREAD = 4


def map_ordered[Input, Output](
    function: Callable[[Input], Output], items: Iterable[Input]
) -> Generator[Output]:
    """Apply `function` to `items` on one thread per CPU, and yield the results in input order.

    Closing the generator cancels the calls that are still running.
    """
    thread_count = count_usable_cpus()
    token = CancellationToken()
    with ThreadPoolExecutor(thread_count) as executor:
        try:
            tasks = (partial(function, item) for item in items)
            buffer_size = _PREFETCH_ITEMS_PER_THREAD * thread_count
            yield from executor.map(token.run, tasks, buffersize=buffer_size)
        finally:
            token.cancel(AbandonedError("The command was interrupted."))
