"""The FastAPI application."""

import contextlib
from collections.abc import AsyncIterator

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from eyepoint import __version__
from eyepoint.server.error_handlers import handle_routing_error
from eyepoint.server.middleware import ErrorMiddleware, TelemetryMiddleware
from eyepoint.server.openapi import CROP_HEADER_DESCRIPTIONS, extend_document
from eyepoint.server.routes import health, inference, pages, stream
from eyepoint.server.settings import Settings
from eyepoint.server.state import ServiceState

_ROUTE_MODULES = (inference, stream, health, pages)


def create_app(settings: Settings | None = None) -> FastAPI:
    """Load the models and return the application. `settings` defaults to the environment's."""
    settings = settings or Settings.from_environment()
    state = ServiceState(settings)

    @contextlib.asynccontextmanager
    async def close_resources_at_shutdown(app: FastAPI) -> AsyncIterator[None]:
        with state.resources:
            yield

    app = FastAPI(
        title="eyepoint",
        summary="Post a photo, get each face's pupil centers with confidence and timing.",
        version=__version__,
        # FastAPI would otherwise export traces to wherever the OTEL_* variables point.
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
        docs=None,
        servers=[{"url": ".", "description": "Where this file came from, with any path prefix."}],
        redirect_slashes=False,
        routes=[route for module in _ROUTE_MODULES for route in module.router.routes],
        lifespan=close_resources_at_shutdown,
        exception_handlers={HTTPException: handle_routing_error},
    )
    app.state.service = state
    app.mount("/static", StaticFiles(directory=pages.STATIC_DIRECTORY))
    # A bundled Swagger UI, so that /docs makes no request to another host.
    app.mount("/static-offline-docs", StaticFiles(packages=[("fastapi_offline", "static")]))

    app.add_middleware(ErrorMiddleware)  # Each later middleware wraps the earlier ones.
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=("GET", "POST"),
            allow_headers=("Authorization", "Content-Encoding", "Content-Type", "X-Request-ID"),
            expose_headers=("X-Request-ID", "Retry-After", *CROP_HEADER_DESCRIPTIONS),
        )
    app.add_middleware(TelemetryMiddleware, state.metrics)

    generate_document = app.openapi
    app.openapi = lambda: extend_document(generate_document())  # type: ignore[method-assign]
    return app
