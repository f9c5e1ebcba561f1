"""A rank's traffic with other ranks: plain arrays, never pickles. Only ranks import this."""

import os
import time
from collections.abc import Iterable, Sequence

import numpy as np
from mpi4py import MPI

from firstword.arrays import Bytes, Floats
from firstword.graph.ops.control import HostFunction
from firstword.hardware import usable_cores
from firstword.parallel.layout import RankLayout
from firstword.step import StepPlan

# How long a wait yields before it naps: on a core of its own, and on a shared one.
_OWN_CORE_S, _SHARED_CORE_S, _NAP_S = 0.1, 0.003, 0.0001
_MOVER_SHARE = 0.1  # receiving blocks may take this much of a decoding rank's core


def _wait(request: MPI.Request, spin_s: float) -> None:
    """Yields for `spin_s`, and then naps. MPI's own waits would starve a rank on the same core."""
    began = time.perf_counter()
    while not request.Test():
        if (now := time.perf_counter()) - began < spin_s:
            os.sched_yield()
        else:
            time.sleep(max(_NAP_S, min((now - began) / 32, 0.002)))


class Peers:
    def __init__(self, layout: RankLayout) -> None:
        self._world, self._layout = MPI.COMM_WORLD, layout
        self.rank = self._world.Get_rank()
        self._stage = self._world.Split(self.rank // layout.tensor)
        self._blocks = self._world.Dup()
        host = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self.place_on_host = host.Get_rank(), host.Get_size()
        self.received_at = 0.0  # when the stage before last sent something
        self._spin_s = _OWN_CORE_S if host.Get_size() <= usable_cores() else _SHARED_CORE_S

    def greatest(self, values: Iterable[int]) -> list[int]:
        """Gives each value's maximum over all ranks."""
        array = np.array(list(values), np.int64)
        _wait(self._world.Iallreduce(MPI.IN_PLACE, array, MPI.MAX), 0)
        return [int(value) for value in array]

    def all_gather(self, shares: tuple[range, ...]) -> HostFunction:
        """Makes the all-gather for one place in a graph. Its buffers must never move."""
        widths = list(map(len, shares))
        one_row: MPI.Prequest | None = None  # setting it up takes as long as running it

        def gather(plan: StepPlan, inputs: Sequence[Floats], out: Floats) -> None:
            nonlocal one_row
            if (rows := len(out)) == 1:
                one_row = one_row or self._stage.Allgatherv_init(inputs[0][0], (out[0], widths))
                one_row.Start()
                return _wait(one_row, self._spin_s)
            own, flat = np.ascontiguousarray(inputs[0]), np.empty(out.size, np.float32)
            _wait(self._stage.Iallgatherv(own, (flat, [rows * w for w in widths])), self._spin_s)
            for share in shares:
                columns = flat[rows * share.start : rows * share.stop]
                out[:, share.start : share.stop] = columns.reshape(rows, -1)

        return gather

    def send_on(self, plan: StepPlan, inputs: Sequence[Floats], out: Floats) -> None:
        dense = np.ascontiguousarray(inputs[0])
        _wait(self._world.Isend(dense, self.rank + self._layout.tensor), self._spin_s)

    def receive(self, plan: StepPlan, inputs: Sequence[Floats], out: Floats) -> None:
        dense = np.empty(out.shape, out.dtype)
        _wait(self._world.Irecv(dense, self.rank - self._layout.tensor), self._spin_s)
        out[:], self.received_at = dense, time.perf_counter()

    def send_block(self, block: Bytes, replica: int, tag: int) -> None:
        _wait(self._blocks.Isend(block, self._twin_in(replica), tag), 0)

    def receive_block(self, block: Bytes, replica: int, tag: int) -> None:
        """Receives a block and then sleeps, since the rank's steps need the same cores."""
        began = time.thread_time()
        _wait(self._blocks.Irecv(block, self._twin_in(replica), tag), 0)
        time.sleep((time.thread_time() - began) * (1 / _MOVER_SHARE - 1))

    def _twin_in(self, replica: int) -> int:
        """The rank that holds the same share of the model in another replica."""
        return self._layout.ranks_of(replica)[self.rank % self._layout.replica_size]
