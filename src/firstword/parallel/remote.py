"""A replica's ranks, as the one runner that an engine sees."""

import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from firstword.arrays import Bytes, Floats
from firstword.devices.device import Runner
from firstword.parallel.channel import Message
from firstword.parallel.cluster import Cluster
from firstword.parallel.wire import pack_draws, pack_given, pack_plan, read_samples
from firstword.step import Sample, StepPlan


class _ClusterCloser:
    """Closes the cluster once no runner is left to use it."""

    def __init__(self, cluster: Cluster) -> None:
        weakref.finalize(self, cluster.close)


class RemoteRunner(Runner):
    """Runs steps on a replica's ranks. Once their job ends, calls fail until `wait_until_ready`."""

    def __init__(self, cluster: Cluster, replica: int, closer: _ClusterCloser) -> None:
        super().__init__(cluster.setup.groups, cluster.setup.step_rows)
        self._cluster, self._replica, self._closer = cluster, replica, closer
        self._job = cluster.job
        self.steps_in_flight = cluster.layout.stages
        self._last_stage_s = 0.0

    def run(self, plan: StepPlan) -> list[Sample]:
        return self.start(plan)()

    def start(self, plan: StepPlan) -> Callable[[], list[Sample]]:
        wait = self._send(plan)
        return lambda: read_samples(wait()["samples"])

    def outputs(self, plan: StepPlan) -> Iterator[Floats]:
        return (np.frombuffer(part, np.float32) for part in self._send(plan)()["parts"])

    def _send(self, plan: StepPlan) -> Callable[[], Message]:
        """Sends a step to each rank, and its draws only to the rank that samples.

        The draws say all that it needs to know, so a rank's death costs no sampler its state.
        """
        job, layout, packed = self._job, self._cluster.layout, pack_plan(plan)
        given, floats = pack_given(plan.given)
        for rank in layout.ranks_of(self._replica):
            draws, buffers = pack_draws(plan.draws if layout.sends_results(rank) else ())
            job.tell_rank(rank, "step", [packed, *floats, *buffers], draws=draws, given=given)

        def wait() -> Message:
            message = job.finish_step(self._replica)
            self._last_stage_s = message["seconds"]
            return message

        return wait

    def step_seconds(self, elapsed_s: float) -> float:
        """Goes by a pipeline's last stage, since the elapsed time includes the steps ahead."""
        stages = self.steps_in_flight
        return stages * self._last_stage_s if stages > 1 else elapsed_s

    def read_blocks(self, group: int, blocks: Sequence[int]) -> Bytes:
        """Copies out blocks. A block's bytes are those of each rank in turn."""
        self._require_blocks(group, blocks)
        parts = self._job.read_blocks(self._replica, group, blocks)
        sizes = self._block_bytes(group).values()
        return np.hstack(
            [
                np.frombuffer(part, np.uint8).reshape(len(blocks), size)
                for part, size in zip(parts, sizes, strict=True)
            ]
        )

    def write_blocks(self, group: int, blocks: Sequence[int], data: Bytes) -> None:
        self._require_blocks(group, blocks)
        sizes = self._block_bytes(group)
        if data.shape != (len(blocks), sum(sizes.values())):
            raise ValueError("The data does not have the shape of these blocks.")
        for rank, size in sizes.items():
            own, data = data[:, :size], data[:, size:]
            self._job.tell_rank(rank, "write", [own.tobytes()], group=group, blocks=list(blocks))

    def _block_bytes(self, group: int) -> dict[int, int]:
        ranks = self._cluster.layout.ranks_of(self._replica)
        return {rank: self._job.reports[rank]["block_bytes"][group] for rank in ranks}

    def copy_blocks(
        self,
        source: Runner,
        source_blocks: Sequence[Sequence[int]],
        own_blocks: Sequence[Sequence[int]],
        done: Callable[[int | None], None],
    ) -> None:
        """Sends blocks straight from rank to rank, while both replicas go on with their steps."""
        assert isinstance(source, RemoteRunner)
        self._job.move_blocks(
            giver=source._replica,
            taker=self._replica,
            given=source_blocks,
            taken=own_blocks,
            done=done,
        )

    def wait_until_ready(self) -> None:
        self._job, self.restarts = self._cluster.running_job()


def remote_runners(cluster: Cluster) -> list[Runner]:
    closer = _ClusterCloser(cluster)
    return [RemoteRunner(cluster, replica, closer) for replica in range(cluster.layout.replicas)]
