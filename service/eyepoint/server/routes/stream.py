"""WebSocket `/stream`: one tracker for each connection, and one response for each image.

A message is read only after the previous one has been processed, so TCP throttles the sender.
"""

import asyncio
import contextlib
from time import monotonic

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette import status
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from eyepoint import errors
from eyepoint.options import MIB
from eyepoint.pipeline.video_pipeline import VideoPipeline
from eyepoint.results import Problem
from eyepoint.server import auth
from eyepoint.server.admission import Reservation
from eyepoint.server.error_handlers import translate_error
from eyepoint.server.inference import InferenceRequest
from eyepoint.server.logging import current_log_entry
from eyepoint.server.routes import parse_options
from eyepoint.server.state import ServiceState, get_state
from eyepoint.server.uploads import RequestBody
from eyepoint.server.websocket_protocol import CLOSE_TIMEOUT_SECONDS, get_connection_hooks

_AUTHENTICATION_TIMEOUT_SECONDS = 5.0
_MAX_CONTROL_MESSAGE_LENGTH = 4096
# Two webcam frames. A full queue fails such frames one by one, and leaves their stream open.
_GUARANTEED_BUFFER_BYTES = 2 * MIB
_MISSING_KEY_DETAIL = (
    'Send the API key in Authorization, or first as the text {"api_key": "<key>"}.'
)

router = APIRouter(include_in_schema=False)


class _ControlMessage(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)

    time: float | None = None
    api_key: str | None = None


@router.get("/stream")
async def reject_plain_request() -> Response:
    raise errors.UpgradeRequiredError(
        "/stream is a WebSocket. A proxy must pass on its Upgrade and Connection headers."
    )


@router.websocket("/stream")
async def serve_stream(websocket: WebSocket) -> None:
    """An error that is raised before `accept` rejects the handshake with a problem response."""
    state = get_state(websocket)
    auth.check_origin(websocket.headers, state.settings)
    needs_key = state.settings.api_key is not None and "authorization" not in websocket.headers
    if not needs_key:
        auth.authenticate_request(websocket.headers, state.settings)
    session = _StreamSession(websocket, state, is_authenticated=not needs_key)
    try:
        if needs_key:
            with Reservation(state.login_budget, 1):
                await websocket.accept()
                await session.read_api_key()
        with Reservation(state.stream_budget, 1):
            if not needs_key:
                await websocket.accept()
            await session.process_frames()
    except WebSocketDisconnect as disconnect:  # From the client, or from the server at shutdown.
        await _close_stream(websocket, disconnect.code, disconnect.reason)
    except TimeoutError:
        reason = "Idle (EYEPOINT_STREAM_IDLE_TIMEOUT)."
        await _close_stream(websocket, status.WS_1001_GOING_AWAY, reason)
    except errors.ProblemError as error:
        if websocket.application_state is WebSocketState.CONNECTING:
            raise
        current_log_entry.get().code = error.code
        await _close_stream(websocket, status.WS_1008_POLICY_VIOLATION, error.title, error)


class _StreamSession:
    def __init__(
        self, websocket: WebSocket, state: ServiceState, *, is_authenticated: bool
    ) -> None:
        self._websocket, self._state, self._start_time = websocket, state, monotonic()
        self._is_authenticated = is_authenticated
        self._video = VideoPipeline(state.pipeline, parse_options(websocket))
        self._reservation = Reservation(state.byte_budget)
        self._hooks = get_connection_hooks(websocket.scope)
        self._hooks.on_buffer_size = self._reserve_buffer
        self._next_frame_time: float | None = None
        self._has_invalid_control_message = False

    async def read_api_key(self) -> None:
        key = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_AUTHENTICATION_TIMEOUT_SECONDS):
                if isinstance(message := await self._receive_message(), str):
                    key = self._apply_control_message(message).api_key
        if not key:
            raise errors.UnauthorizedError(_MISSING_KEY_DETAIL)
        auth.verify_api_key(key.encode(), self._state.settings)
        self._is_authenticated = True

    async def process_frames(self) -> None:
        log_entry, response = current_log_entry.get(), None
        log_entry.frames = 0
        while True:
            # The timeout covers the send too, since a client that does not read is also idle.
            async with asyncio.timeout(self._state.settings.stream_idle_timeout):
                if response:
                    await self._websocket.send_text(response)
                while isinstance(message := await self._receive_message(), str):
                    self._apply_control_message(message)
            try:
                response = await self._process_frame(message)
            except Exception as error:
                response = Problem.from_error(translate_error(error)).model_dump_json()
            del message
            log_entry.frames += 1
            self._state.metrics.stream_frames.inc()

    async def _process_frame(self, image: bytes) -> str:
        frame_time, self._next_frame_time = self._next_frame_time, None
        if frame_time is None:
            frame_time = monotonic() - self._start_time
        if self._has_invalid_control_message:  # Reported here, so responses pair up with images.
            self._has_invalid_control_message = False
            raise errors.MalformedRequestError(
                'The text message before this image must be like {"time": 1.25}. Images are binary.'
            )
        state, video = self._state, self._video
        body = RequestBody(None, state.settings, is_batch=False)
        body.append_chunk(image)
        self._reservation.check_capacity()
        with (
            Reservation(state.request_budget, 1),
            state.canceller.watch_request(self._hooks.disconnected.wait) as token,
        ):
            request = InferenceRequest(body, video.options, token, video, frame_time)
            return str((await state.inference.locate_image(request)).body, "utf-8")

    async def _receive_message(self) -> bytes | str:
        message = await self._websocket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect(message["code"], message.get("reason"))
        content: bytes | str = message["bytes"] if "bytes" in message else message["text"]
        return content

    def _apply_control_message(self, text: str) -> _ControlMessage:
        try:
            message = _ControlMessage.model_validate_json(text[:_MAX_CONTROL_MESSAGE_LENGTH])
        except ValidationError:
            self._has_invalid_control_message = True
            return _ControlMessage()
        if message.time is not None:
            self._next_frame_time = message.time
        return message

    def _reserve_buffer(self, byte_count: int) -> None:
        is_large = byte_count > _GUARANTEED_BUFFER_BYTES
        if self._is_authenticated:
            self._reservation.set_size(byte_count, check=is_large)
        elif is_large:
            raise errors.UnauthorizedError(_MISSING_KEY_DETAIL)


async def _close_stream(
    websocket: WebSocket, code: int, reason: str, error: errors.ProblemError | None = None
) -> None:
    # The client may have disconnected, or stopped reading.
    with contextlib.suppress(WebSocketDisconnect, RuntimeError, TimeoutError):
        async with asyncio.timeout(CLOSE_TIMEOUT_SECONDS):
            if error:
                await websocket.send_text(Problem.from_error(error).model_dump_json())
            await websocket.close(code, reason)
