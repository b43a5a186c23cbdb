"""API key authentication, and the origin check for WebSockets."""

import hmac

from starlette.datastructures import Headers

from eyepoint.errors import ForbiddenOriginError, UnauthorizedError
from eyepoint.server.settings import Settings


def authenticate_request(headers: Headers, settings: Settings) -> None:
    """Raise `UnauthorizedError` unless the bearer token matches the configured API key."""
    if settings.api_key is not None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        verify_api_key(token.encode("latin-1") if scheme.lower() == "bearer" else b"", settings)


def verify_api_key(client_key: bytes, settings: Settings) -> None:
    """Compare `client_key` with `settings.api_key`, which must be set, in constant time."""
    assert settings.api_key is not None
    if not client_key.strip():
        raise UnauthorizedError("Send the API key as 'Authorization: Bearer <key>'.")
    if not hmac.compare_digest(client_key.strip(), settings.api_key.get_secret_value().encode()):
        raise UnauthorizedError("The API key is incorrect.")


def check_origin(headers: Headers, settings: Settings) -> None:
    """Reject a cross-origin WebSocket handshake, to which browsers do not apply CORS."""
    if (origin := headers.get("origin")) is None or {origin, "*"} & {*settings.cors_origins}:
        return
    hosts = {headers[name].lower() for name in ("host", "x-forwarded-host") if name in headers}
    if origin.lower().partition("://")[2] not in hosts - {""}:
        raise ForbiddenOriginError("The page's origin is not in EYEPOINT_CORS_ORIGINS.")
