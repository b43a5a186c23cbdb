import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from eyepoint import Locator
from eyepoint.runtime.thread_pool import SearchPool
from tests.support import JPEG


def test_both_halves_run_concurrently_on_every_call():
    barrier = threading.Barrier(2, timeout=30)

    def double_items(items):
        barrier.wait()
        return [item * 2 for item in items]

    with closing(SearchPool(1)) as pool:
        for _ in range(50):
            assert pool.map_parallel(double_items, [1, 2, 3]) == [2, 4, 6]


def test_caller_runs_the_half_that_a_saturated_pool_has_not_started():
    is_saturated, may_finish = threading.Barrier(3, timeout=30), threading.Event()

    def block_thread(items):
        is_saturated.wait()
        may_finish.wait(30)
        return []

    with closing(SearchPool(1)) as pool, ThreadPoolExecutor(1) as other_caller:
        other_caller.submit(pool.map_parallel, block_thread, "ab")
        is_saturated.wait()
        thread_ids = pool.map_parallel(lambda items: [threading.get_ident()], "ab")
        may_finish.set()
    assert thread_ids == [threading.get_ident()] * 2


@pytest.mark.parametrize(("method", "expected_count"), [("ipd", 30), ("zep", 30), ("net", 0)])
def test_paper_methods_always_submit_an_eye_search(monkeypatch, method, expected_count):
    submissions, submit = [], ThreadPoolExecutor.submit
    with Locator() as locator:
        monkeypatch.setattr(
            ThreadPoolExecutor, "submit", lambda *args: submissions.append(1) or submit(*args)
        )
        for _ in range(30):
            locator.locate(JPEG, method=method)
    assert len(submissions) == expected_count
