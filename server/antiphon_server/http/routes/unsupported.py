"""The routes of OpenAI's that Antiphon lacks. Each answers with the reason, and not a bare 404."""

from fastapi import APIRouter
from starlette.requests import HTTPConnection

from antiphon_server.transports.common.errors import HttpRefused

router = APIRouter()

_TRANSLATION = (
    "Translation sessions are not supported. Open /v1/realtime, and ask for a translation in "
    "the session's instructions."
)
_VOICES = "Custom voices are not supported. /v1/models lists the voices that this server has."
_BETA = "This route is of the beta Realtime API. Use /v1/realtime/client_secrets."
_REASONS = {
    "audio/translations": "Translation is not supported. Use /v1/audio/transcriptions.",
    "audio/voices": _VOICES,
    "audio/voice_consents": _VOICES,
    "live/sessions": (
        "Live is served only as one WebSocket at /v1/live/sessions. Its WebRTC and SIP calls, "
        "sideband, forks and recordings are not supported."
    ),
    "realtime/sessions": _BETA,
    "realtime/transcription_sessions": _BETA,
    "realtime/translations": _TRANSLATION,
}


@router.websocket("/v1/{path:path}")
@router.api_route("/v1/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
async def refuse(connection: HTTPConnection, path: str) -> None:
    """Say why a route is not served.

    Included last, so that it gets only what no other route takes.
    """
    if reason := _REASONS.get("/".join(path.split("/")[:2])):
        raise HttpRefused(400, "unsupported_endpoint", reason)
    method = connection.scope.get("method", "WebSocket")
    message = f"There is no {method} route at this path. Antiphon serves only speech."
    raise HttpRefused(404, "unknown_url", message)
