"""The program that mpiexec runs: it loads a share of a model, and then does as it is told."""

import contextlib
import logging
import os
import queue
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np

from firstword import hardware
from firstword.config import EngineOptions
from firstword.errors import FirstwordError
from firstword.graph.graph import Graph
from firstword.parallel.channel import HEARTBEAT_S, KEY_VARIABLE, Channel, Message
from firstword.parallel.layout import RankLayout
from firstword.parallel.mpi import Peers
from firstword.parallel.share import share_of
from firstword.parallel.wire import read_draws, read_given, read_plan
from firstword.worker.adapters import Adapters
from firstword.worker.building import RankContext, Setup, build_runner
from firstword.worker.gpus import with_own_gpu
from firstword.worker.model_files import read_model


class _Rank:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._order = channel, channel.receive()
        self._options = EngineOptions.resolve(self._order["options"])
        self._layout = RankLayout.of(self._options)
        self._peers = Peers(self._layout)
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def serve(self) -> None:
        # This comes before any thread starts, since threads inherit the affinity mask.
        threads = hardware.take_share_of_cores(*self._peers.place_on_host)
        self._channel.send("hello", rank=self._peers.rank, pid=os.getpid())
        self._in_thread(self._listen)
        self._in_thread(self._beat)
        self._load(threads)
        # These wait their turn, because an earlier step may still write to the blocks they name.
        while message := self._inbox.get():
            match message["kind"]:
                case "step":
                    self._step(message)
                case "take":
                    self._in_thread(self._take, message)
                case "read":
                    data = self._runner.read_blocks(message["group"], message["blocks"])
                    self._channel.send("blocks", [data.tobytes()])
                case "write":
                    group, blocks = message["group"], message["blocks"]
                    data = np.frombuffer(message["parts"][0], np.uint8)
                    shape = len(blocks), self._block_bytes[group]
                    self._runner.write_blocks(group, blocks, data.reshape(shape))

    def _load(self, threads: int) -> None:
        order, peers = self._order, self._peers
        log = logging.getLogger("firstword")
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.ERROR if peers.rank else logging.WARNING)
        options = replace(self._options, threads=self._options.threads or threads)
        options = with_own_gpu(options, *peers.place_on_host)
        files = read_model(order["model"], options, order["refresh"])
        weights, adapters = files.weights(options), Adapters(files, options, order["refresh"])
        earlier = order.get("earlier_setup")
        context = RankContext(
            ranks_on_host=peers.place_on_host[1],
            greatest=peers.greatest,
            earlier=Setup.from_fields(earlier) if earlier else None,
        )

        def own_share(graph: Graph) -> Graph:
            return share_of(adapters.added_to(graph), self._layout, peers)

        built = build_runner(weights, options, own_share, context)
        self._runner = runner = built.runner
        self._block_bytes = [runner.read_blocks(g, []).shape[1] for g in range(len(runner.groups))]
        self._channel.send(
            "ready",
            setup=asdict(built.setup),
            identity=[str(built.setup.fingerprint), adapters.digests()],
            pid=os.getpid(),
            weight_bytes=built.own_weight_bytes,
            block_bytes=self._block_bytes,
            kept_on_disk=weights.store.all_kept,
        )

    def _step(self, message: Message) -> None:
        packed, *buffers = message["parts"]
        count = len(message["given"])
        given = read_given(message["given"], buffers[:count])
        plan = read_plan(packed, read_draws(message["draws"], buffers[count:]), given)
        began = time.perf_counter()
        answers = self._layout.sends_results(self._peers.rank)
        samples, rows = [], []
        if plan.draws:
            samples = self._runner.run(plan)
        else:  # the last stage's other ranks must take part in every slice of the head too
            rows = [row.tobytes() for row in self._runner.outputs(plan) if answers]
        if answers:
            seconds = time.perf_counter() - max(began, self._peers.received_at)
            self._channel.send("result", rows, samples=samples, seconds=seconds)

    def _blocks_in(self, message: Message) -> list[tuple[int, int]]:
        """Lists the (cache group, block) pairs of a move, for the groups that this rank has."""
        by_group = enumerate(message["blocks"])
        return [(g, block) for g, blocks in by_group if self._block_bytes[g] for block in blocks]

    def _give(self, message: Message) -> None:
        for group, block in self._blocks_in(message):
            data = self._runner.read_blocks(group, [block])
            self._peers.send_block(data, message["replica"], message["tag"])

    def _take(self, message: Message) -> None:
        moved_bytes = 0
        for group, block in self._blocks_in(message):
            data = np.empty((1, self._block_bytes[group]), np.uint8)
            self._peers.receive_block(data, message["replica"], message["tag"])
            self._runner.write_blocks(group, [block], data)
            moved_bytes += data.nbytes
        self._channel.send("moved", tag=message["tag"], bytes=moved_bytes)

    def _listen(self) -> None:
        while message := self._channel.receive():
            if message["kind"] == "give":
                self._in_thread(self._give, message)
            else:
                self._inbox.put(message)

    def _beat(self) -> None:
        while True:
            self._channel.send("alive")
            time.sleep(HEARTBEAT_S)

    def _in_thread(self, work: Callable[..., None], *arguments: object) -> None:
        thread = threading.Thread(target=_or_exit, args=[self._channel, work, *arguments])
        thread.start()


def _or_exit(channel: Channel, work: Callable[..., None], *arguments: object) -> None:
    try:
        work(*arguments)
    except (EOFError, ConnectionError):  # the supervisor has gone
        os._exit(0)
    except BaseException as error:
        if not isinstance(error, FirstwordError):
            traceback.print_exc()
        with contextlib.suppress(OSError):
            channel.send("failed", error=type(error).__name__, text=str(error) or repr(error))
            time.sleep(5)  # an exit would race the message with the death of every other rank
        os._exit(1)


if __name__ == "__main__":
    line = socket.create_connection((sys.argv[1], int(sys.argv[2])))
    supervisor = Channel(line, os.environ.pop(KEY_VARIABLE).encode(), is_rank=True)
    _or_exit(supervisor, lambda: _Rank(supervisor).serve())
