"""The line between the supervising process and a rank, over the standard library's connections.

The supervisor is not part of the MPI job, because it must outlive it.
"""

import contextlib
import json
import socket
import threading
from array import array
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

import numpy as np

from firstword.ops.interface import Floats
from firstword.step import StepPlan

KEY_VARIABLE = "FIRSTWORD_JOB_KEY"
HEARTBEAT_S = 1.0
Message = dict[str, Any]


class Channel:
    def __init__(self, line: socket.socket, key: bytes, is_rank: bool) -> None:
        """Each side first shows that it knows the key."""
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._line, self._sending = line, threading.Lock()
        self._connection = Connection(line.dup().detach())
        for step in (deliver_challenge, answer_challenge)[:: -1 if is_rank else 1]:
            step(self._connection, key)

    def send(self, kind: str, parts: Iterable[Any] = (), /, **fields: object) -> None:
        """`parts` are buffers, and `count` must then say how many."""
        with self._sending:
            self._connection.send_bytes(json.dumps({"kind": kind, **fields}).encode())
            for part in parts:
                self._connection.send_bytes(part)

    def receive(self, heard: Callable[[], None] = lambda: None) -> Message:
        """`heard` is called for each part, since heartbeats wait behind a long message."""
        message: Message = json.loads(self._connection.recv_bytes()) | {"parts": []}
        heard()
        for _ in range(message.get("count", 0)):
            message["parts"].append(self._connection.recv_bytes())
            heard()
        return message

    def send_plan(self, plan: StepPlan) -> None:
        arrays = [getattr(plan, name) for name in StepPlan.__slots__]
        flat = array("i", [value for each in arrays for value in each])
        self.send("step", [flat], count=1, lengths=list(map(len, arrays)))

    def hang_up(self) -> None:
        """Also ends a send or receive that another thread is waiting in."""
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)
        self._line.close()


def read_plan(message: Message) -> StepPlan:
    flat, arrays = array("i", message["parts"][0]).tolist(), []
    for length in message["lengths"]:
        arrays.append(tuple(flat[:length]))
        del flat[:length]
    return StepPlan(*arrays)


def read_logits(message: Message) -> list[Floats]:
    return [np.frombuffer(part, np.float32) for part in message["parts"]]
