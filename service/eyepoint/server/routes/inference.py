"""The HTTP routes that take images."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing

from fastapi import APIRouter, Request, Response

from eyepoint.options import AlignQuery, Options
from eyepoint.results import BatchResult, Result
from eyepoint.server.admission import Reservation
from eyepoint.server.auth import authenticate_request
from eyepoint.server.body_reader import read_body
from eyepoint.server.inference import InferenceRequest, InferenceResponse, InferenceService
from eyepoint.server.openapi import ALIGN_OPERATION, BATCH_OPERATION, LOCATE_OPERATION
from eyepoint.server.routes import parse_options
from eyepoint.server.state import get_state
from eyepoint.server.uploads import RequestBody

# Route names are the public operation ids.
router = APIRouter(tags=["images"], generate_unique_id_function=lambda route: route.name)


@router.post("/locate", name="locate", response_model=Result, openapi_extra=LOCATE_OPERATION)
async def locate_image(request: Request) -> Response:
    """Locate each face's pupils in one image. If there is no face, `faces` is empty."""
    return await _handle_request(request, InferenceService.locate_image)


@router.post("/batch", name="batch", response_model=BatchResult, openapi_extra=BATCH_OPERATION)
async def locate_batch(request: Request) -> Response:
    """Locate pupils in many images, in order. An invalid image fails only its own entry."""
    return await _handle_request(request, InferenceService.locate_batch, is_batch=True)


@router.post("/align", name="align", response_class=Response, openapi_extra=ALIGN_OPERATION)
async def align_face(request: Request) -> Response:
    """Return one face's aligned crop, in color and without metadata."""
    return await _handle_request(request, InferenceService.align_face, AlignQuery)


@router.post("/preview", include_in_schema=False)
async def render_preview(request: Request) -> Response:
    """Return the decoded image for the demo page to draw on."""
    return await _handle_request(request, InferenceService.render_preview)


async def _handle_request(
    request: Request,
    operation: Callable[[InferenceService, InferenceRequest], Awaitable[InferenceResponse]],
    query_type: type[Options] = Options,
    *,
    is_batch: bool = False,
) -> Response:
    """Authenticate and admit `request`, read its body, and run `operation` on it."""
    state = get_state(request)
    authenticate_request(request.headers, state.settings)
    options = parse_options(request, query_type)
    body = RequestBody(request.headers.get("content-type"), state.settings, is_batch=is_batch)
    with ExitStack() as admission, closing(body):
        admission.enter_context(Reservation(state.request_budget, 1))
        reserved_bytes = admission.enter_context(Reservation(state.byte_budget))
        await read_body(request, body, reserved_bytes, state.settings.body_timeout)
        # After the body, the only message that `receive` can return is a disconnect.
        with state.canceller.watch_request(request.receive) as token:
            response = await operation(state.inference, InferenceRequest(body, options, token))
        reserved_bytes.set_size(len(response.body))
        response.resources = admission.pop_all()
        return response
