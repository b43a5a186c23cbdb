"""The routes for probes, the model manifest and metrics."""

import asyncio
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel

from eyepoint.models.manifest import Manifest
from eyepoint.server.openapi import describe_errors
from eyepoint.server.state import get_state

_NOT_READY_RESPONSE = {"responses": describe_errors({"not_ready"})}

# Route names are the public operation ids.
router = APIRouter(tags=["operations"], generate_unique_id_function=lambda route: route.name)


class Health(BaseModel):
    status: Literal["ok"] = "ok"


@router.get("/health/live", name="live")
async def check_liveness() -> Health:
    """The process responds."""
    return Health()


@router.get("/health/ready", name="ready", openapi_extra=_NOT_READY_RESPONSE)
async def check_readiness(request: Request) -> Health:
    """Every model is loaded, verified and warmed up."""
    get_state(request)
    return Health()


@router.get("/models", name="models", openapi_extra=_NOT_READY_RESPONSE)
async def get_manifest(request: Request) -> Manifest:
    """Each model's version, checksum, measured accuracy and terms of use."""
    return get_state(request).pipeline.manifest


@router.get(
    "/metrics", name="metrics", response_class=PlainTextResponse, openapi_extra=_NOT_READY_RESPONSE
)
async def export_metrics(request: Request) -> Response:
    """Prometheus metrics, summed over the workers."""
    metrics = get_state(request).metrics
    metrics.restore_files()
    text = await asyncio.to_thread(metrics.export_text)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
