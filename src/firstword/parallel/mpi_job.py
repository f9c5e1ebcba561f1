"""One run of mpiexec, as the supervising process sees it. Any rank's failure ends all of it."""

import contextlib
import itertools
import os
import queue
import secrets
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from typing import Any

from firstword import errors
from firstword.parallel import launch
from firstword.parallel.channel import HEARTBEAT_S, KEY_VARIABLE, Channel, Message
from firstword.parallel.layout import RankLayout

SILENT_BEATS = 10  # a rank that misses this many heartbeats counts as hung
_STARTING_BEATS = 120
_STEP_TIMEOUT_S = 600
_TAGS = 1 << 15  # MPI promises at least this many


@dataclass
class _Move:
    done: Callable[[int | None], None]
    sizes: list[int] = field(default_factory=list)  # from the ranks that have their blocks
    beats: int = 0


class MpiJob:
    def __init__(self, layout: RankLayout, hosts: tuple[str, ...], order: Message) -> None:
        self._layout, self._order, self._key = layout, order, secrets.token_hex(32)
        self.ended = threading.Event()
        self.began_at = self.last_step_at = time.monotonic()
        self.error: errors.FirstwordError | None = None  # why it ended
        self.reports: dict[int, Message] = {}  # of the ranks that are ready
        self._changed = threading.Condition()
        self._channels: dict[int, Channel] = {}
        self._local_pids: list[int] = []
        # Each rank's count of missed heartbeats starts below zero, to give it time to start.
        self._silent = dict.fromkeys(range(layout.size), SILENT_BEATS - _STARTING_BEATS)
        self._results = [queue.SimpleQueue[Message | None]() for _ in range(layout.replicas)]
        self._blocks_read = [queue.SimpleQueue[Message | None]() for _ in range(layout.size)]
        self._reading = threading.Lock()
        self._moves: dict[int, _Move] = {}
        self._tags = itertools.cycle(range(_TAGS))

        address = launch.own_address(hosts)
        self._listener = socket.create_server((address, 0), backlog=layout.size)
        self._process = subprocess.Popen(
            launch.command(layout.size, hosts, address, self._listener.getsockname()[1]),
            env=os.environ | {KEY_VARIABLE: self._key, "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is ours to handle
        )
        for work in (self._accept, self._watch):
            threading.Thread(target=work, name="firstword-job", daemon=True).start()

    def wait_until_ready(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.error or len(self.reports) == self._layout.size)
        if self.error:
            raise self.error

    def _tell(self, to_replica: int, kind: str, **fields: object) -> None:
        for rank in self._layout.ranks_of(to_replica):
            self.tell_rank(rank, kind, (), **fields)

    def tell_rank(self, rank: int, kind: str, parts: Sequence[Any] = (), **fields: object) -> None:
        with contextlib.suppress(OSError):  # the channel's reader sees that too, and ends the job
            self._channels[rank].send(kind, parts, **fields)

    def finish_step(self, replica: int) -> Message:
        """Waits for the result of the replica's oldest step."""
        message = self._await(self._results[replica])
        self.last_step_at = time.monotonic()
        return message

    def read_blocks(self, replica: int, group: int, blocks: Sequence[int]) -> list[bytes]:
        """Gives each of the replica's ranks' bytes of these blocks."""
        with self._reading:
            self._tell(replica, "read", group=group, blocks=list(blocks))
            ranks = self._layout.ranks_of(replica)
            return [self._await(self._blocks_read[rank])["parts"][0] for rank in ranks]

    def _await(self, replies: queue.SimpleQueue[Message | None]) -> Message:
        message = None
        try:
            message = None if self.error else replies.get(timeout=_STEP_TIMEOUT_S)
        except queue.Empty:
            self.end(errors.RanksLostError(f"A step took over {_STEP_TIMEOUT_S} s."))
        if message is None:
            raise errors.RanksLostError(str(self.error))
        return message

    def move_blocks(
        self,
        *,
        giver: int,
        taker: int,
        given: Sequence[Sequence[int]],
        taken: Sequence[Sequence[int]],
        done: Callable[[int | None], None],
    ) -> None:
        """Copies blocks of each cache group between replicas. `done` gets the bytes, or None."""
        with self._changed:
            tag = next(self._tags)
            self._moves[tag] = _Move(done)
        self._tell(giver, "give", blocks=given, replica=taker, tag=tag)
        self._tell(taker, "take", blocks=taken, replica=giver, tag=tag)
        if self.error:
            self._drop_moves()

    def end(self, error: errors.FirstwordError) -> None:
        with self._changed:
            if self.error:
                return
            self.error = error
            self._changed.notify_all()
        try:
            self._tear_down()
        finally:
            self.ended.set()

    def _tear_down(self) -> None:
        for replies in (*self._results, *self._blocks_read):
            replies.put(None)
        for channel in list(self._channels.values()):
            channel.hang_up()  # a rank that loses its line exits
        for pid in self._local_pids:  # a frozen one must wake to see that, if mpiexec cannot end it
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGCONT)
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._drop_moves()
        for stop in (0, signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                if self._process.poll() is None:
                    os.killpg(self._process.pid, stop)
                self._process.wait(2)
                return

    def _drop_moves(self) -> None:
        with self._changed:
            moves, self._moves = self._moves, {}
        for move in moves.values():
            move.done(None)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                line, _ = self._listener.accept()
                threading.Thread(target=self._listen, args=[line], daemon=True).start()

    def _listen(self, line: socket.socket) -> None:
        rank: int | None = None

        def heard() -> None:
            if rank is not None:
                self._silent[rank] = 0

        with line, contextlib.suppress(OSError, EOFError, AuthenticationError, AssertionError):
            channel = Channel(line, self._key.encode(), is_rank=False)
            channel.send("load", **self._order)
            while not self.error:
                message = channel.receive(heard)
                if message["kind"] == "hello":
                    rank = message["rank"]
                    self._channels[rank] = channel
                    if line.getpeername()[0] == line.getsockname()[0]:
                        self._local_pids.append(message["pid"])
                self._take(rank or 0, message)
        if rank is not None:
            self.end(errors.RanksLostError(f"Rank {rank} has died."))

    def _take(self, rank: int, message: Message) -> None:
        match message["kind"]:
            case "result":
                self._results[rank // self._layout.replica_size].put(message)
            case "blocks":
                self._blocks_read[rank].put(message)
            case "ready":
                with self._changed:
                    self.reports[rank] = message
                    self._changed.notify_all()
            case "moved":
                with self._changed:
                    if (move := self._moves.get(message["tag"])) is None:
                        return
                    move.sizes.append(message["bytes"])
                    if len(move.sizes) < self._layout.replica_size:
                        return
                    del self._moves[message["tag"]]
                move.done(sum(move.sizes))
            case "failed":
                kinds = {"OptionError": errors.OptionError, "ModelError": errors.ModelError}
                self.end(kinds.get(message["error"], errors.RanksLostError)(message["text"]))

    def _watch(self) -> None:
        """Ends a job that hangs. It counts ticks, so that a pause of this process ends none."""
        while not self.ended.wait(HEARTBEAT_S):
            if (status := self._process.poll()) is not None:
                return self.end(
                    errors.RanksLostError(
                        f"mpiexec ended with status {status}. Each host needs this Python, "
                        "with firstword, at the same path."
                    )
                )
            for move in list(self._moves.values()):
                move.beats += 1
                if move.beats * HEARTBEAT_S > _STEP_TIMEOUT_S:
                    return self.end(errors.RanksLostError("A transfer of KV has stalled."))
            for rank in self._silent:
                self._silent[rank] += 1
                if self._silent[rank] > SILENT_BEATS:
                    return self.end(errors.RanksLostError(f"Rank {rank} does not answer."))
