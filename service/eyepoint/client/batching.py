"""Batching and retry logic without network I/O, shared by `Client` and `AsyncClient`.

The methods of `RequestPlanner` are generators that yield results and `PendingRequest`s. The client
sends each pending request and sets its `outcome` before it resumes the generator.
"""

import os
import random
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import httpx
from pydantic import BaseModel, ValidationError

from eyepoint import errors
from eyepoint.inputs import Channels, Image, format_path, read_image_bytes
from eyepoint.options import MIB, Options
from eyepoint.results import BatchEntry, BatchResult, Method, Problem, Result

_PROBLEM_MEDIA_TYPE = "application/problem+json"
_RETRYABLE_STATUSES = (429, 502, 503, 504)
_INITIAL_BACKOFF_SECONDS = 0.2
_MAX_BACKOFF_SECONDS = 5
_MIN_JITTER_FACTOR = 0.5
_MAX_RETRY_AFTER_SECONDS = 60.0
# After this many single-image requests time out in a row, the service is considered unresponsive.
_MAX_CONSECUTIVE_TIMEOUTS = 3
_MAX_BATCH_SIZE = 64
_MAX_BATCH_BYTES = 16 * MIB
# The batch size doubles after a batch that takes less than this fraction of the timeout.
_FAST_BATCH_TIMEOUT_FRACTION = 1 / 8


class _BatchItem(NamedTuple):
    entry: BatchEntry
    content: bytes

    @property
    def is_complete(self) -> bool:
        return bool(self.entry.result or self.entry.error)


class _ResponseTimeoutError(errors.TransportError):
    """The connection succeeded, but the response did not arrive within the timeout."""


class StreamQuery(TypedDict, total=False):
    """The keyword arguments of `Tracker`."""

    method: Method | None
    max_faces: int
    min_eye_distance: float | None


class Query(StreamQuery, total=False):
    """The keyword arguments of `Locator.locate`."""

    channels: Channels | None


@dataclass
class PendingRequest:
    """A POST request for the client to send after it sleeps for `delay_seconds`."""

    arguments: dict[str, Any]
    """The keyword arguments for httpx's `post`."""
    delay_seconds: float = 0
    outcome: httpx.Response | httpx.HTTPError | None = None


class RequestPlanner:
    """Plans the requests of one call to `Client.locate` or `Client.locate_many`."""

    def __init__(self, query: Query, max_retries: int, timeout_seconds: float) -> None:
        self._fast_batch_ms = 1000 * timeout_seconds * _FAST_BATCH_TIMEOUT_FRACTION
        self._channels = query.pop("channels", None)
        self._max_retries = max_retries
        self._query_parameters = build_query_parameters(query)
        self._batch_size = _MAX_BATCH_SIZE
        self._consecutive_timeouts = 0

    def locate(self, image: Image) -> Iterator[PendingRequest | Result]:
        content = serialize_image(image, self._channels)
        result = yield from self._post_with_retries(Result, url="locate", content=content)
        yield result

    def locate_many(self, images: Iterable[Image]) -> Iterator[PendingRequest | BatchEntry]:
        if isinstance(images, str | bytes):
            raise errors.InvalidParameterError(
                f"images must be an iterable of images, not {type(images).__name__}."
            )
        queue: list[_BatchItem] = []
        for index, image in enumerate(images):
            item = self._create_item(index, image)
            queued_bytes = sum(len(queued_item.content) for queued_item in queue)
            if queued_bytes + len(item.content) > _MAX_BATCH_BYTES:
                yield from self._flush_queue(queue)
            queue.append(item)
            if len(queue) >= self._batch_size:
                yield from self._flush_queue(queue)
        yield from self._flush_queue(queue)

    def _create_item(self, index: int, image: Image) -> _BatchItem:
        """Serialize `image`. If that fails, the item is complete with an error and is not sent."""
        name = format_path(image) if isinstance(image, str | os.PathLike) else None
        entry = BatchEntry(index=index, name=name)
        try:
            return _BatchItem(entry, serialize_image(image, self._channels))
        except errors.ProblemError as error:
            entry.error = Problem.from_error(error)
            return _BatchItem(entry, b"")

    def _flush_queue(self, queue: list[_BatchItem]) -> Iterator[PendingRequest | BatchEntry]:
        """Send batches until `queue` is empty, and yield its entries in order."""
        while queue:
            if queue[0].is_complete:
                yield queue.pop(0).entry
            elif self._consecutive_timeouts >= _MAX_CONSECUTIVE_TIMEOUTS:
                raise errors.TransportError(
                    "The service has stopped responding: "
                    f"{_MAX_CONSECUTIVE_TIMEOUTS} consecutive single-image requests timed out."
                )
            else:
                pending_items = [item for item in queue if not item.is_complete]
                yield from self._send_batch(pending_items[: self._batch_size])

    def _send_batch(self, items: list[_BatchItem]) -> Iterator[PendingRequest]:
        """Send `items` as one batch, and adapt the batch size. Items to resend stay incomplete."""
        # The parts have no filenames, so that local paths are not disclosed to the service.
        files = [("images", (None, item.content)) for item in items]
        try:
            response = yield from self._post_with_retries(BatchResult, url="batch", files=files)
        except (errors.BatchTooLargeError, errors.DeadlineError, _ResponseTimeoutError) as error:
            self._handle_batch_failure(items, error)
            return
        self._consecutive_timeouts = 0
        expired_count = 0
        for item, entry in zip(items, response.results, strict=True):
            if entry.error and entry.error.code == errors.DeadlineError.code and len(items) > 1:
                expired_count += 1
            else:
                item.entry.result = entry.result
                item.entry.error = entry.error
        if expired_count:
            self._batch_size = max((len(items) - expired_count) // 2, 1)
        elif response.timing_ms.total < self._fast_batch_ms:
            self._batch_size = min(2 * self._batch_size, _MAX_BATCH_SIZE)

    def _handle_batch_failure(self, items: list[_BatchItem], error: errors.EyepointError) -> None:
        """Reduce the batch size, or record `error` if the batch was already a single image."""
        if len(items) > 1:
            # Each slow attempt costs a full timeout, so halving is only for oversized batches.
            is_too_large = isinstance(error, errors.BatchTooLargeError)
            self._batch_size = len(items) // 2 if is_too_large else 1
        elif isinstance(error, errors.ProblemError):
            items[0].entry.error = Problem.from_error(error)
        else:
            items[0].entry.error = Problem.from_error(errors.DeadlineError(str(error)))
            self._consecutive_timeouts += 1

    def _post_with_retries[Model: BaseModel](
        self, response_type: type[Model], **arguments: Any
    ) -> Generator[PendingRequest, None, Model]:
        request = PendingRequest({**arguments, "params": self._query_parameters})
        yield request
        for attempt in range(self._max_retries):
            if (delay_seconds := _compute_retry_delay(request.outcome, attempt)) is None:
                break
            request = PendingRequest(request.arguments, delay_seconds)
            yield request
        return _parse_response(response_type, request.outcome)


def build_query_parameters(query: StreamQuery) -> dict[str, Any]:
    """Validate `query`, and return the options that differ from their defaults."""
    return Options.parse_values(dict(query)).model_dump(exclude_defaults=True)


def serialize_image(image: Any, channels: Channels | None) -> bytes:
    """Return the bytes to upload: those of a file unchanged, or an array as a grayscale PGM."""
    if not hasattr(image, "dtype"):  # This detects arrays without importing NumPy.
        # The service would ignore an empty multipart part instead of returning an entry for it.
        if not (content := read_image_bytes(image)):
            raise errors.NoImageError("The image is empty.")
        return content
    # The import is deferred because it loads OpenCV, which only arrays need.
    from eyepoint.imaging.pixels import convert_to_gray, ensure_contiguous, validate_image_array

    validate_image_array(image, channels)
    gray = convert_to_gray(*ensure_contiguous(image, channels))
    height, width = gray.shape
    return b"P5 %d %d 255\n" % (width, height) + gray.tobytes()


def _compute_retry_delay(outcome: httpx.Response | Exception | None, attempt: int) -> float | None:
    """Return the seconds to sleep before a retry, or None if the request is not to be retried."""
    backoff = min(_INITIAL_BACKOFF_SECONDS * 2.0**attempt, _MAX_BACKOFF_SECONDS)
    backoff *= random.uniform(_MIN_JITTER_FACTOR, 1)
    if not isinstance(outcome, httpx.Response):
        is_connection_error = isinstance(outcome, httpx.NetworkError | httpx.RemoteProtocolError)
        return backoff if is_connection_error else None
    if outcome.status_code == errors.DeadlineError.status and _is_problem_response(outcome):
        return None  # A retry would exceed the service's deadline again.
    header = outcome.headers.get("retry-after", "")
    retry_after = float(header) if header.isdecimal() else 0.0
    if outcome.status_code in _RETRYABLE_STATUSES and retry_after <= _MAX_RETRY_AFTER_SECONDS:
        return retry_after + backoff
    return None


def _parse_response[Model: BaseModel](
    response_type: type[Model], outcome: httpx.Response | Exception | None
) -> Model:
    """Return the body of a successful response, or raise the `EyepointError` for `outcome`."""
    if not isinstance(outcome, httpx.Response):
        is_timeout = isinstance(outcome, httpx.ReadTimeout | httpx.WriteTimeout)
        error_class = _ResponseTimeoutError if is_timeout else errors.TransportError
        cause = f"{type(outcome).__name__}: {outcome}"
        raise error_class(f"The service did not respond ({cause}).") from outcome
    try:
        if outcome.is_success:
            return response_type.model_validate_json(outcome.content)
        raise Problem.model_validate_json(outcome.content).to_error()
    except ValidationError:
        # A proxy's 413 and 504 are translated, so that they also reduce the batch size.
        status = outcome.status_code
        message = f"The response with status {status} does not match eyepoint's schema."
        if response_type is BatchResult and status == errors.BatchTooLargeError.status:
            raise errors.BatchTooLargeError(message) from None
        if status == httpx.codes.GATEWAY_TIMEOUT:
            raise _ResponseTimeoutError(message) from None
        raise errors.TransportError(message) from None


def _is_problem_response(response: httpx.Response) -> bool:
    """Return True for an error response of the service itself, and False for a proxy's."""
    return bool(response.headers.get("content-type") == _PROBLEM_MEDIA_TYPE)
