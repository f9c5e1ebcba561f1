"""The web page at /. Its files hold nothing secret, so they need no key; its data does."""

from pathlib import Path

from fastapi import APIRouter, Request, Response

from firstword.server.replies import to_json
from firstword.server.state import State

_WEB = Path(__file__).parent.parent / "web"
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
    state: State = request.app.state.shared
    return Response(to_json(state.live.snapshot(state.ready())), media_type="application/json")
