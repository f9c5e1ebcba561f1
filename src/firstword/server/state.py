"""The server's options, and the state that its routes, middleware and launcher share."""

from dataclasses import dataclass, field

from starlette.requests import Request

from firstword.errors import UnavailableError
from firstword.server.monitor.live import Live
from firstword.server.monitor.metrics import Metrics
from firstword.service.base import BaseService
from firstword.service.budget import Account, Budget
from firstword.service.opening import generating
from firstword.service.service import Service

ACCOUNT = "firstword.account"  # a key in a request's ASGI scope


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
    service: BaseService | None = None  # None while the model loads
    is_loopback: bool = False  # only this machine can reach the port
    draining: bool = False  # the server finishes its open requests, and takes no new ones
    open_requests: int = 0
    metrics: Metrics = field(default_factory=Metrics)
    live: Live = field(default_factory=Live)
    budget: Budget = field(init=False)

    def __post_init__(self) -> None:
        self.budget = Budget(self.options.request_memory_bytes)

    def ready(self) -> BaseService:
        """Returns the service, or raises if it cannot take requests."""
        if self.service is None:
            raise UnavailableError("The model is still loading.")
        if self.draining:
            raise UnavailableError("The server is shutting down.")
        self.service.require_running()
        return self.service

    def generator(self) -> Service:
        """Like `ready`, but it also raises if the model generates no text."""
        return generating(self.ready())


def account_of(request: Request) -> Account:
    """Returns the request's part of the budget, which the gate closes when the request ends."""
    account: Account = request.scope[ACCOUNT]
    return account


def state_of(request: Request) -> State:
    state: State = request.app.state.shared
    return state
