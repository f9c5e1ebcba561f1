"""The server's options, and the state that its routes, middleware and launcher share."""

import time
from dataclasses import dataclass, field

from starlette.requests import Request

from firstword.errors import UnavailableError
from firstword.server.monitor.live import Live
from firstword.server.monitor.metrics import Metrics
from firstword.server.request_log import LogLine
from firstword.service.budget import Account, Budget
from firstword.service.choosing import Served
from firstword.service.registry import Lease, Registry

VISIT = "firstword.visit"  # a key in a request's ASGI scope


@dataclass(frozen=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    cors_origins: tuple[str, ...] = ()
    max_queue: int = 256
    drain_timeout_s: float = 30
    request_memory_bytes: int = 512 << 20


@dataclass
class State:
    options: ServerOptions
    registry: Registry
    is_loopback: bool = False  # only this machine can reach the port
    draining: bool = False  # the server finishes its open requests, and takes no new ones
    open_requests: int = 0
    live: Live = field(default_factory=Live)
    metrics: Metrics = field(init=False)
    budget: Budget = field(init=False)

    def __post_init__(self) -> None:
        self.metrics = Metrics(self.registry)
        self.budget = Budget(self.options.request_memory_bytes)

    def ready(self) -> Registry:
        """Returns the models, or raises if they cannot take requests."""
        registry = self.registry
        if not registry.is_ready:
            are = "models are" if registry.has_several else "model is"
            raise UnavailableError(f"The {are} still loading.")
        if self.draining:
            raise UnavailableError("The server is shutting down.")
        if not registry.has_several and (service := registry.entries[0].service):
            service.require_running()
        return registry


@dataclass
class Visit:
    """What the server holds for one request. The gate gives it back when the request ends."""

    account: Account  # its part of the budget
    line: LogLine
    began: float = field(default_factory=time.perf_counter)
    model_name: object = None  # as the request gave it
    lease: Lease | None = None
    served: Served | None = None


def visit_of(request: Request) -> Visit:
    visit: Visit = request.scope[VISIT]
    return visit


def account_of(request: Request) -> Account:
    return visit_of(request).account


def state_of(request: Request) -> State:
    state: State = request.app.state.shared
    return state
