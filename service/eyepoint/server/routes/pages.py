"""The demo page and /docs. Their links are relative, so they work behind a path prefix."""

from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

STATIC_DIRECTORY = Path(__file__).parent.parent / "static"
_CONTENT_POLICY = "default-src 'self'; img-src 'self' blob: data:; media-src 'self' blob:"

router = APIRouter(include_in_schema=False)


@router.get("/")
async def get_demo_page() -> Response:
    headers = {"Content-Security-Policy": _CONTENT_POLICY}
    return FileResponse(STATIC_DIRECTORY / "index.html", headers=headers)


@router.get("/docs")
async def get_docs_page() -> Response:
    return FileResponse(STATIC_DIRECTORY / "docs.html")
