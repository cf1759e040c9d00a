"""`GET /` and the page's files. They hold no secret, so they need no key."""

import mimetypes
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from starlette.staticfiles import StaticFiles

router = APIRouter()

# A system's own table may call a script plain text, which browsers refuse to run.
mimetypes.add_type("text/javascript", ".js")

_FILES = StaticFiles(directory=Path(__file__).parent.parent / "web", follow_symlink=True)
_PAGE = "index.html"
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    # Checked on every load, so that an upgrade never mixes old modules with new ones.
    "Cache-Control": "no-cache",
}


@router.api_route("/", methods=["GET", "HEAD"])
async def page(request: Request) -> Response:
    return await _serve(_PAGE, request)


@router.api_route("/assets/{name}", methods=["GET", "HEAD"])
async def asset(name: str, request: Request) -> Response:
    if name == _PAGE:  # Its relative links work only from the root.
        raise HTTPException(404)
    return await _serve(name, request)


async def _serve(name: str, request: Request) -> Response:
    response = await _FILES.get_response(name, request.scope)
    response.headers.update(_HEADERS)
    return response
