"""Serves the web page at /. Its files need no API key, but the status that it polls does."""

from pathlib import Path

from fastapi import APIRouter, Request, Response

from firstword.server.json_text import to_json
from firstword.server.monitor.routes import monitored

_WEB = Path(__file__).parents[2] / "web"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_SCRIPTS = ("dom.js", "markdown.js", "chat.js", "engine.js", "page.js")
FILES = {"/": "index.html"} | {f"/ui/{name}": name for name in ("style.css", *_SCRIPTS)}
STATUS_PATH = "/ui/status"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


async def _file(request: Request) -> Response:
    path = _WEB / FILES[request.scope["route"].path]
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])


for _path in FILES:
    router.add_api_route(_path, _file)


@router.get(STATUS_PATH)
async def status(request: Request) -> Response:
    state = monitored(request)
    return Response(to_json(state.live.snapshot(state.ready())), media_type="application/json")
