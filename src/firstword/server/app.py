"""Assembles the ASGI application from the APIs, the monitoring routes and the middleware."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from firstword import __version__
from firstword.server.api import Api
from firstword.server.apis import APIS
from firstword.server.gate import Gate, error_response
from firstword.server.monitor import routes as monitor_routes
from firstword.server.monitor import web
from firstword.server.state import State


def create_app(state: State, apis: Sequence[Api] = APIS) -> FastAPI:
    # FastAPI's documentation pages are left out, because they load scripts from other hosts.
    app = FastAPI(title="firstword", version=__version__, docs_url=None, redoc_url=None)
    app.state.shared = state
    for api in apis:
        for router in api.routers:
            app.include_router(router, responses=_documented_errors(api))
    app.include_router(monitor_routes.router, responses=_documented_errors(apis[0]))
    app.include_router(web.router)
    # FastAPI would answer these itself, in its own shape. All other exceptions reach the gate.
    app.add_exception_handler(HTTPException, error_response)
    app.add_middleware(Gate, state=state, apis=apis)
    if state.options.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=state.options.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    return app


def _documented_errors(api: Api) -> dict[int | str, dict[str, Any]]:
    return {"default": {"model": api.error_model, "description": "An error."}}
