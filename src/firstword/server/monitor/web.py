"""Serves the web page at /. Its files need no API key, but the status that it polls does."""

from pathlib import Path

from fastapi import APIRouter, Request, Response

from firstword.server.json_text import to_json
from firstword.server.monitor.routes import monitored
from firstword.service.choosing import choices, choose

_WEB = Path(__file__).parents[2] / "web"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_SCRIPTS = [path.name for path in _WEB.glob("*.js") if path.name != "explain.js"]
FILES = {"/": "index.html"} | {f"/ui/{name}": name for name in ("style.css", *_SCRIPTS)}
STATUS_PATH = "/ui/status"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data: blob:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


async def _file(request: Request) -> Response:
    path = _WEB / FILES[request.scope["route"].path]
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])


for _path in FILES:
    # Ollama's clients send HEAD / to see whether the server is there.
    router.add_api_route(_path, _file, methods=["GET", "HEAD"])


@router.get(STATUS_PATH)
async def status(request: Request) -> Response:
    """Describes the model in the query, or else the first that generates. It loads none."""
    state = monitored(request)
    registry = state.ready()
    name, entry, _ = choose(registry, request.query_params.get("model"), "generate")
    if service := entry.service:
        described = state.live.snapshot(service)
    else:
        described = {
            "about": "loading" if entry.waiting else "not loaded",
            "trouble": entry.problem,
        }
    models = [{"name": x.name, "is_loaded": bool(x.entry.service)} for x in choices(registry)]
    described |= {"model": name, "models": models}
    return Response(to_json(described), media_type="application/json")
