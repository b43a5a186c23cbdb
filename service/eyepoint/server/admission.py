"""Admission control for one worker. Only the event loop uses it, so it needs no locks."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Self

from eyepoint.errors import AbandonedError, DeadlineError, NotReadyError, OverloadedError
from eyepoint.runtime.cancellation import CancellationToken


@dataclass
class Budget:
    """A limit on the total of a resource: requests, streams or buffered bytes."""

    limit: int
    unit_and_setting: str
    """For the error message, such as "bytes (EYEPOINT_QUEUE_BYTES)"."""
    on_change: Callable[[int], None] = lambda change: None
    used: int = 0


class Reservation:
    """One request's or stream's share of a budget. As a context manager, it is released on exit."""

    def __init__(self, budget: Budget, size: int = 0) -> None:
        self._budget, self._size = budget, 0
        self.set_size(size)

    def check_capacity(self, growth: int = 0) -> None:
        """Raise if `growth` exceeds the budget. Its only user passes, as no retry could succeed."""
        budget = self._budget
        if budget.used > self._size and budget.used + growth > budget.limit:
            limit = f"{budget.limit:,} {budget.unit_and_setting}"
            raise OverloadedError(f"The service is full at {limit}. Try again shortly.")

    def set_size(self, size: int, *, check: bool = True) -> None:
        if check and size > self._size:
            self.check_capacity(size - self._size)
        change, self._size = size - self._size, size
        self._budget.used += change
        self._budget.on_change(change)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.set_size(0)


class RequestCanceller:
    """Cancels a request's work at its deadline, when its client disconnects, or at shutdown."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self.is_closed = timeout, False
        self._tokens: set[CancellationToken] = set()

    @contextlib.contextmanager
    def watch_request(
        self, wait_for_disconnect: Callable[[], Awaitable[object]]
    ) -> Iterator[CancellationToken]:
        async def cancel_on_disconnect() -> None:
            await wait_for_disconnect()
            token.cancel(AbandonedError("The client disconnected."))

        self._tokens.add(token := CancellationToken())
        watcher = asyncio.create_task(cancel_on_disconnect(), eager_start=True)
        timer = watcher.get_loop().call_later(self._timeout, self._cancel_at_deadline, token)
        try:
            yield token
        finally:
            timer.cancel()
            watcher.cancel()
            self._tokens.remove(token)

    def close(self) -> None:
        self.is_closed = True
        for token in self._tokens:
            token.cancel(NotReadyError("The service is stopping. Send the request again."))

    def _cancel_at_deadline(self, token: CancellationToken) -> None:
        limit = f"{self._timeout:g} s (EYEPOINT_REQUEST_TIMEOUT)"
        token.cancel(DeadlineError(f"The request took over {limit}."))
