"""The line between the supervising process and a rank, over the standard library's connections.

The supervisor is not part of the MPI job, because it must outlive it.
"""

import contextlib
import json
import socket
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

KEY_VARIABLE = "FIRSTWORD_JOB_KEY"
HEARTBEAT_S = 1.0
Message = dict[str, Any]


class Channel:
    def __init__(self, line: socket.socket, key: bytes, is_rank: bool) -> None:
        """Takes over a connected socket, after each side has shown that it knows the key."""
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._line, self._sending = line, threading.Lock()
        self._connection = Connection(line.dup().detach())
        steps = (deliver_challenge, answer_challenge)
        for step in reversed(steps) if is_rank else steps:
            step(self._connection, key)

    def send(self, kind: str, parts: Sequence[Any] = (), /, **fields: object) -> None:
        """Sends the fields as JSON, and then each of the buffers in `parts`."""
        header = json.dumps({"kind": kind, "count": len(parts), **fields}).encode()
        with self._sending:
            for part in (header, *parts):
                self._connection.send_bytes(part)

    def receive(self, heard: Callable[[], None] = lambda: None) -> Message:
        """Waits for a message. It calls `heard` for each part, since heartbeats wait behind it."""
        message: Message = json.loads(self._connection.recv_bytes()) | {"parts": []}
        heard()
        for _ in range(message["count"]):
            message["parts"].append(self._connection.recv_bytes())
            heard()
        return message

    def hang_up(self) -> None:
        """Closes the connection, which also ends any send or receive on another thread."""
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)
        self._line.close()
