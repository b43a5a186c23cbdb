"""Converts exceptions to RFC 9457 problem responses."""

import errno
import traceback

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from eyepoint import errors
from eyepoint.results import Problem
from eyepoint.server.logging import current_log_entry

PROBLEM_MEDIA_TYPE = "application/problem+json"
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    426: {"Upgrade": "websocket"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def translate_error(error: Exception) -> errors.ProblemError:
    """Return the error to show the client.

    An unexpected error is logged by type and source location. Its message may quote an upload.
    """
    # The traceback's frames would keep the upload alive.
    stack, error.__traceback__ = error.__traceback__, None
    if _is_out_of_file_descriptors(error):
        return errors.NotReadyError("The service has no free file descriptors. Try again shortly.")
    if isinstance(error, errors.ProblemError):
        return error
    entry, frames = current_log_entry.get(), traceback.walk_tb(stack)
    locations = (f"{frame.f_code.co_filename}:{line_number}" for frame, line_number in frames)
    entry.fault = [type(error).__name__, *locations]
    return errors.ProblemError(f"The service failed. Its log has more under {entry.request_id}.")


def build_problem_response(error: errors.ProblemError) -> Response:
    current_log_entry.get().code = error.code
    content = Problem.from_error(error).model_dump_json()
    return Response(content, error.status, _HEADERS_BY_STATUS.get(error.status), PROBLEM_MEDIA_TYPE)


async def handle_routing_error(request: Request, error: HTTPException) -> Response:
    """Convert the router's 404 and 405 responses to problems."""
    problem: errors.ProblemError
    if error.status_code == errors.MethodNotAllowedError.status:
        problem = errors.MethodNotAllowedError("This route does not take that HTTP method.")
    else:
        problem = errors.NotFoundError("There is no such route. /docs lists them.")
    response = build_problem_response(problem)
    response.headers.update(error.headers or {})
    return response


def _is_out_of_file_descriptors(error: BaseException | None) -> bool:
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return True
    return error is not None and _is_out_of_file_descriptors(error.__cause__)
