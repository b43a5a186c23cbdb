"""Makes it safe to fork while other threads run decoding or inference.

A child process has only the thread that forked. A lock that another thread held at that moment,
in ONNX Runtime or in a decoder, stays locked in the child forever. Such native code therefore runs
inside `with FORK_GUARD:`, and a fork waits until all other threads have left that block.
"""

# These two modules register fork hooks that acquire locks which a guarded thread may need. Hooks
# run in reverse order of registration, so importing the modules here makes this module's run first.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading

import cv2


class _ForkGuard:
    """A reentrant context that many threads may hold at once, and that delays others' forks."""

    def __init__(self) -> None:
        self._holder_thread_ids: list[int] = []
        """One entry for each `__enter__` call that has not yet exited."""
        self._is_new_child = False
        self._reset_lock()
        if hasattr(os, "register_at_fork"):  # Windows does not fork.
            os.register_at_fork(
                before=self._prepare_fork,
                after_in_parent=self._resume_parent,
                after_in_child=self._initialize_child,
            )

    def __enter__(self) -> None:
        thread_id = threading.get_ident()
        with self._lock:
            if self._is_new_child:
                # OpenCV's pool threads do not exist here, and one may have held its mutex at the
                # fork. Passing 0 bypasses the pool, whereas 1 would try to join its threads.
                cv2.setNumThreads(0)
                self._is_new_child = False
            # A thread that already holds the guard must not wait, because the fork waits for it.
            while self._pending_fork_count and thread_id not in self._holder_thread_ids:
                self._state_changed.wait()
            self._holder_thread_ids.append(thread_id)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holder_thread_ids.remove(threading.get_ident())
            if self._pending_fork_count:
                self._state_changed.notify_all()

    def _prepare_fork(self) -> None:
        """Block new holders, and wait until no other thread holds the guard."""
        thread_id = threading.get_ident()
        with self._state_changed:
            self._pending_fork_count += 1
            self._state_changed.wait_for(lambda: set(self._holder_thread_ids) <= {thread_id})

    def _resume_parent(self) -> None:
        with self._state_changed:
            self._pending_fork_count -= 1
            self._state_changed.notify_all()

    def _initialize_child(self) -> None:
        self._reset_lock()
        self._is_new_child = True

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()
        self._state_changed = threading.Condition(self._lock)
        self._pending_fork_count = 0


FORK_GUARD = _ForkGuard()
