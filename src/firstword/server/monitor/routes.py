"""The routes that programs poll: liveness, readiness and Prometheus metrics."""

from typing import Protocol

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from firstword.errors import UnavailableError
from firstword.server.json_text import Json
from firstword.server.monitor.live import Live
from firstword.server.monitor.metrics import Metrics
from firstword.service.registry import Registry

router = APIRouter()


class Monitored(Protocol):
    """The part of `server.state.State` that this package, which lies below it, reads."""

    metrics: Metrics
    live: Live

    def ready(self) -> Registry: ...


def monitored(request: Request) -> Monitored:
    state: Monitored = request.app.state.shared
    return state


@router.head("/live", include_in_schema=False)
@router.get("/live")
async def live() -> Json:
    return {"status": "live"}


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(request: Request) -> Json:
    # While a cluster restarts, requests are still accepted, and wait for it.
    # Among several models, the trouble of one costs only its own requests.
    registry = monitored(request).ready()
    only = None if registry.has_several else registry.entries[0].service
    if only and (trouble := only.stats().trouble):
        raise UnavailableError(trouble)
    return {"status": "ready"}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    registry = monitored(request).metrics.registry
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
