"""Drops connections whose clients have stopped sending or reading, which uvicorn keeps for ever."""

import asyncio
import resource

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

# A client has this long to send its request. Each byte extends the deadline, as if it came at the
# slowest accepted rate, but never to more than the timeout from now.
SENDING_TIMEOUT_S, _SLOWEST_BYTES_PER_S = 20.0, 1000
READING_TIMEOUT_S = 60.0
CHECK_EVERY_S = 1.0
_DESCRIPTOR_SHARE = 7 / 8  # the rest is for files, pipes and connections that are being accepted
_MOST_DESCRIPTORS = 16384


class Connection(H11Protocol):
    _request_due: float  # by the loop's clock, unless more of the request arrives before

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()
        self._unsent_bytes, self._read_at = 0, self.loop.time()
        self._next_check = self.loop.call_later(CHECK_EVERY_S, self._check)
        descriptors = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _MOST_DESCRIPTORS)
        if len(self.connections) > descriptors * _DESCRIPTOR_SHARE:
            # The one that has been silent longest makes room. If all are busy, that is this one.
            silent = (c for c in self.connections if isinstance(c, Connection) and c._is_waiting)
            min(silent, key=lambda connection: connection._request_due).drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.timeout_keep_alive_task:  # these are the first bytes of a further request
            self._expect_request()
        earned = self._request_due + len(data) / _SLOWEST_BYTES_PER_S
        self._request_due = min(earned, self.loop.time() + SENDING_TIMEOUT_S)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._expect_request()
        super().on_response_complete()

    def _should_upgrade(self) -> bool:
        """Java offers HTTP/2 with every request, and uvicorn would log two warnings for each."""
        return False

    @property
    def is_uploading(self) -> bool:
        return self.conn.their_state is h11.SEND_BODY

    def drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()

    @property
    def _is_waiting(self) -> bool:
        """Whether nothing can happen until the client sends more."""
        lacks_request = self.conn.their_state is h11.IDLE or self.is_uploading
        return lacks_request and not self.transport.get_write_buffer_size()

    def _expect_request(self) -> None:
        self._request_due = self.loop.time() + SENDING_TIMEOUT_S

    def _check(self) -> None:
        now, unsent_bytes = self.loop.time(), self.transport.get_write_buffer_size()
        if not unsent_bytes or unsent_bytes < self._unsent_bytes:
            self._read_at = now
        self._unsent_bytes = unsent_bytes
        # Between requests, uvicorn's own timer applies.
        is_late = self._is_waiting and not self.timeout_keep_alive_task and now > self._request_due
        if is_late or now > self._read_at + READING_TIMEOUT_S:
            self.drop()
        else:
            self._next_check = self.loop.call_later(CHECK_EVERY_S, self._check)
