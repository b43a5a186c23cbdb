"""`Client` and `AsyncClient`, which send the requests that a `RequestPlanner` yields."""

import asyncio
import contextlib
import ipaddress
import math
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, ClassVar, Self, Unpack

import httpx
from websockets.asyncio.client import connect as connect_async
from websockets.sync.client import connect

from eyepoint.client.batching import (
    PendingRequest,
    Query,
    RequestPlanner,
    StreamQuery,
    build_query_parameters,
)
from eyepoint.client.streams import AsyncStream, Stream, translate_websocket_errors
from eyepoint.errors import InvalidParameterError
from eyepoint.inputs import Image
from eyepoint.results import BatchEntry, Result

_WEBSOCKET_CLOSE_TIMEOUT_SECONDS = 1


class _BaseClient[HttpClient: (httpx.Client, httpx.AsyncClient)]:
    _http_client_class: ClassVar[type]
    _transport_class: ClassVar[type]

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float = 60.0,
        retries: int = 3,
    ) -> None:
        """Create a client of the service at `url`.

        `timeout` is in seconds. A request that fails from overload or a lost connection is retried
        up to `retries` times.
        """
        try:
            # An explicit transport makes httpx ignore proxy variables such as HTTP_PROXY.
            transport = self._transport_class() if _is_local_host(httpx.URL(url).host) else None
            self._auth_headers = _build_auth_headers(api_key)
            self._http: HttpClient = self._http_client_class(
                base_url=url, headers=self._auth_headers, timeout=timeout, transport=transport
            )
        except httpx.InvalidURL as error:
            raise InvalidParameterError(f"url is not a valid URL: {error}") from error
        self._max_retries = retries
        self._timeout_seconds = timeout

    def _create_planner(self, query: Query) -> RequestPlanner:
        return RequestPlanner(query, self._max_retries, self._http.timeout.read or math.inf)

    def _build_connect_arguments(self, query: StreamQuery) -> dict[str, Any]:
        """Return the keyword arguments for `websockets.connect` that open `/stream`."""
        url = self._http.base_url.join("stream").copy_merge_params(build_query_parameters(query))
        headers = {name: value.decode("latin-1") for name, value in self._auth_headers.items()}
        return {
            "uri": str(url.copy_with(scheme=url.scheme.replace("http", "ws"))),
            "additional_headers": headers,
            "proxy": None if _is_local_host(url.host) else True,  # True reads the environment.
            "open_timeout": self._timeout_seconds,
            "close_timeout": _WEBSOCKET_CLOSE_TIMEOUT_SECONDS,
            "compression": None,
            "ping_interval": None,
            "max_size": None,
        }


def _is_local_host(host: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
        return address.is_loopback or address.is_unspecified
    top_level_domain = host.rstrip(".").rpartition(".")[2]
    return top_level_domain == "localhost"


def _build_auth_headers(api_key: str | None) -> dict[str, bytes]:
    # A key that was read from a file ends in a newline. httpx would reject that header, and its
    # error message would disclose the key.
    key = (api_key or "").strip()
    if not key.isprintable():
        raise InvalidParameterError("api_key contains a control character.")
    return {"Authorization": f"Bearer {key}".encode()} if key else {}


class Client(_BaseClient[httpx.Client]):
    """A synchronous client of the service. Every error that it raises is an `EyepointError`."""

    _http_client_class = httpx.Client
    _transport_class = httpx.HTTPTransport

    def locate(self, image: Image, **query: Unpack[Query]) -> Result:
        """Locate the pupils in `image`. The arguments are those of `Locator.locate`."""
        (result,) = self._execute_plan(self._create_planner(query).locate(image))
        return result

    def locate_many(self, images: Iterable[Image], **query: Unpack[Query]) -> Iterator[BatchEntry]:
        """Send any number of `images` in batches, and yield an entry for each, in order.

        An invalid image sets the `error` of its own entry, and does not affect the others.
        """
        return self._execute_plan(self._create_planner(query).locate_many(images))

    @contextlib.contextmanager
    def stream(self, **query: Unpack[StreamQuery]) -> Iterator[Stream]:
        """Open a WebSocket for the frames of one video. It closes when the `with` block exits."""
        with translate_websocket_errors():
            connection = connect(**self._build_connect_arguments(query))
        with connection:
            yield Stream(connection, self._timeout_seconds)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _execute_plan[T](self, plan: Iterator[PendingRequest | T]) -> Iterator[T]:
        """Send each `PendingRequest` of `plan`, and yield its other items."""
        for step in plan:
            if not isinstance(step, PendingRequest):
                yield step
                continue
            if step.delay_seconds:
                time.sleep(step.delay_seconds)
            try:
                step.outcome = self._http.post(**step.arguments)
            except httpx.HTTPError as error:
                step.outcome = error


class AsyncClient(_BaseClient[httpx.AsyncClient]):
    """The asyncio equivalent of `Client`, whose methods document the arguments."""

    _http_client_class = httpx.AsyncClient
    _transport_class = httpx.AsyncHTTPTransport

    async def locate(self, image: Image, **query: Unpack[Query]) -> Result:
        plan = self._create_planner(query).locate(image)
        (result,) = [result async for result in self._execute_plan(plan)]
        return result

    def locate_many(
        self, images: Iterable[Image], **query: Unpack[Query]
    ) -> AsyncIterator[BatchEntry]:
        return self._execute_plan(self._create_planner(query).locate_many(images))

    @contextlib.asynccontextmanager
    async def stream(self, **query: Unpack[StreamQuery]) -> AsyncIterator[AsyncStream]:
        with translate_websocket_errors():
            connection = await connect_async(**self._build_connect_arguments(query))
        async with connection:
            yield AsyncStream(connection, self._timeout_seconds)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _execute_plan[T](self, plan: Iterator[PendingRequest | T]) -> AsyncIterator[T]:
        # Advancing `plan` reads files, which would block the event loop.
        while (step := await asyncio.to_thread(lambda: next(plan, None))) is not None:
            if not isinstance(step, PendingRequest):
                yield step
                continue
            await asyncio.sleep(step.delay_seconds)
            try:
                step.outcome = await self._http.post(**step.arguments)
            except httpx.HTTPError as error:
                step.outcome = error
