"""Runs the server: binds its port, starts the models, serves, and drains on a signal."""

import asyncio
import ipaddress
import logging
import socket
import threading
import time
from types import FrameType

import uvicorn

from firstword.errors import OptionError, UnavailableError
from firstword.server.app import create_app
from firstword.server.connection import Connection
from firstword.server.state import ServerOptions, State
from firstword.service.choosing import choices
from firstword.service.registry import Registry

log = logging.getLogger("firstword")

_BACKLOG = 2048
# Few connections are accepted at a time, so that a burst cannot use up the spare descriptors.
_ACCEPTED_AT_ONCE = 8


def _bind(options: ServerOptions) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(options.host, options.port)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as cause:
        reason = str(getattr(cause, "strerror", cause)).partition(" (while")[0]
        raise OptionError(
            f"Cannot listen on {options.host} port {options.port}: {reason}. "
            "Choose another --host or --port."
        ) from None
    # Accepted connections inherit TCP_NODELAY. Without it a token can wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    """Listens at once and starts the models in the background, so that /live answers meanwhile."""

    def __init__(self, options: ServerOptions, registry: Registry) -> None:
        self.state = State(options, registry)
        self._listener = _bind(options)
        self._failure: Exception | None = None
        host, port = self._listener.getsockname()[:2]
        self.state.is_loopback = ipaddress.ip_address(host).is_loopback
        if options.api_key is None and not self.state.is_loopback:
            log.warning(
                "Anybody who can reach this port can use the model. --api-key prevents that."
            )
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        config = uvicorn.Config(
            create_app(self.state),
            log_config=None,
            access_log=False,
            lifespan="off",
            http=Connection,
            backlog=_ACCEPTED_AT_ONCE,
            ws="none",
            # Longer than clients and proxies keep idle connections, so that they close them first.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)

    def serve_until_stopped(self) -> None:
        log.info("Listening on %s", self.url)
        threading.Thread(target=self._start_models, name="firstword-load", daemon=True).start()
        self.run([self._listener])
        if self._failure:
            raise self._failure

    def _start_models(self) -> None:
        registry = self.state.registry
        try:
            registry.start()
        except Exception as error:
            self._failure, self.should_exit = error, True
            return
        log.info("Serving the OpenAI API at %s/v1", self.url)
        if not registry.entries:
            log.warning("There is no model on this machine yet. `firstword pull MODEL` adds one.")
        elif len(names := [each.name for each in choices(registry)]) > 1 or registry.has_several:
            log.info("The models are: %s", ", ".join(names))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._listener.listen(_BACKLOG)  # asyncio has set it to the number accepted at once

    async def on_tick(self, counter: int) -> bool:
        """Ends the server if its only engine has stopped for good, for a supervisor to restart."""
        try:
            if self.state.registry.is_ready and not self.state.draining:
                self.state.ready()
        except UnavailableError as error:
            self._failure, self.should_exit = error, True
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts draining at the first signal, and stops waiting for requests at the second."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        state = self.state
        state.draining = True
        deadline = time.monotonic() + state.options.drain_timeout_s
        for connection in list(self.server_state.connections):
            if isinstance(connection, Connection) and connection.is_uploading:
                connection.drop()  # it would be refused at the end of its upload
        if state.open_requests:
            log.info("Shutting down after %d open requests.", state.open_requests)
        while state.open_requests and time.monotonic() < deadline and not self.force_exit:
            await asyncio.sleep(0.05)
        await asyncio.to_thread(state.registry.close)  # unfinished requests get an error
        self.force_exit = False
        await super().shutdown(sockets)
