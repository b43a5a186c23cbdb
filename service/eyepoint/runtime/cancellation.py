"""Cooperative cancellation of work that runs on other threads.

Python cannot interrupt a thread, so every long loop calls `raise_if_cancelled`.
"""

from collections.abc import Callable
from contextvars import ContextVar

from eyepoint.errors import StoppedError


class CancellationToken:
    """The cancellation state of one unit of work, which may span several threads."""

    def __init__(self) -> None:
        self.reason: StoppedError | None = None
        self.callbacks: set[Callable[[], object]] = set()
        """Called by `cancel`, on the thread that cancels."""

    def cancel(self, reason: StoppedError) -> None:
        """Make `raise_if_cancelled` raise `reason`. Calls after the first have no effect."""
        if self.reason is None:
            self.reason = reason
            for callback in self.callbacks:
                callback()

    def raise_if_cancelled(self) -> None:
        if self.reason:
            # A raised exception references its stack frames and their pixels, so raise a copy.
            raise type(self.reason)(*self.reason.args)

    def run[T](self, function: Callable[[], T]) -> T:
        """Call `function` with this token as the current token of the calling thread."""
        self.raise_if_cancelled()
        with _current_token.set(self):
            return function()


_current_token: ContextVar[CancellationToken | None] = ContextVar("token", default=None)


def raise_if_cancelled() -> None:
    """Raise a `StoppedError` if the current token of the calling thread has been cancelled."""
    if token := _current_token.get():
        token.raise_if_cancelled()
