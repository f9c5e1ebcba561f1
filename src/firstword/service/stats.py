"""What the engines are doing. It is read without stopping them, so figures may be a step apart."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from firstword.disk_cache.cache import DiskCache
from firstword.engine.encoder import EncoderEngine
from firstword.engine.router import Router
from firstword.scheduling.blocks import BlockPool
from firstword.scheduling.cost import StepSize

if TYPE_CHECKING:
    from firstword.parallel.cluster import Cluster

_NOT_IN_ENCODERS = (
    *("kv_used_bytes", "kv_cached_bytes", "kv_capacity_bytes", "kv_usage", "preemptions"),
    *("disk_hit_tokens", "disk_written_bytes", "restarts"),
    *("kv_transfer_bytes", "kv_transfer_seconds"),
)


@dataclass(frozen=True)
class BlockMap:
    """A pool drawn as letters: f for free, u for in use, s for shared and c for cached."""

    cells: str
    blocks_a_cell: int  # the blocks are sampled at this step
    shown: int  # the blocks that the cells cover, which include all that were ever touched
    blocks: int


class Stats:
    """A service's figures. The attributes are a snapshot, and the methods read the live engines."""

    def __init__(
        self,
        router: Router,
        cluster: "Cluster | None",
        disk_cache: DiskCache | None,
        num_preparing: int,
    ) -> None:
        self._engines = router.engines
        total = Counter(kv_used_bytes=0, kv_cached_bytes=0, kv_capacity_bytes=0)
        for engine in self._engines:
            scheduler = engine.scheduler
            total.update(
                asdict(engine.counters),
                preemptions=scheduler.num_preemptions,
                running=len(scheduler.running),
            )
            for group, cache in zip(scheduler.groups, scheduler.caches, strict=True):
                total.update(
                    kv_used_bytes=cache.pool.num_used * group.block_bytes,
                    kv_cached_bytes=cache.pool.num_cached * group.block_bytes,
                    kv_capacity_bytes=group.nbytes,
                )
        # These are summed over replicas. The metrics and the web page know them by these keys.
        self.totals: dict[str, float] = {
            **total,
            "waiting": router.num_waiting + num_preparing,
            "kv_usage": total["kv_used_bytes"] / max(1, total["kv_capacity_bytes"]),
            "disk_hit_tokens": sum(e.disk.hit_tokens for e in self._engines if e.disk),
            "disk_written_bytes": disk_cache.writer.written_bytes if disk_cache else 0,
            "restarts": cluster.restarts if cluster else 0,
            "kv_transfer_bytes": router.traffic.moved_bytes,
            "kv_transfer_seconds": router.traffic.seconds,
        }
        self.largest_batch = max(len(engine.scheduler.running) for engine in self._engines)
        self.trouble = cluster.trouble() if cluster else None  # why no step can run just now

    def batch_slowdown(self, batch_size: int) -> float:
        """Estimates how many times longer a decode step takes for this many sequences than for 1.

        It leaves out reading the KV cache.
        """
        cost = self._engines[0].scheduler.cost
        return cost.ratio(
            StepSize(rows=batch_size, logit_rows=batch_size), StepSize(rows=1, logit_rows=1)
        )

    def block_maps(self, cells: int) -> list[BlockMap]:
        """Draws the first cache group of each replica, in at most this many letters."""
        firsts = (cache for engine in self._engines for cache in engine.scheduler.caches[:1])
        return [_block_map(cache.pool, cells) for cache in firsts]

    def seconds_by_operation(self) -> dict[str, float]:
        """Profiles all the first replica's steps so far. It waits for a step that is running."""
        return self._engines[0].runner.seconds_by_operation()


class EncoderStats(Stats):
    """An encoder has no pools, drafts or ranks, so those figures are 0."""

    def __init__(self, engine: EncoderEngine, num_preparing: int) -> None:
        self._engines = []
        self.totals = {
            **dict.fromkeys(_NOT_IN_ENCODERS, 0),
            **asdict(engine.counters),
            "running": engine.num_running,
            "waiting": engine.num_waiting + num_preparing,
        }
        self.largest_batch, self.trouble = engine.num_running, None

    def batch_slowdown(self, batch_size: int) -> float:
        return 1.0


def _block_map(pool: BlockPool, cells: int) -> BlockMap:
    shown = min(pool.size, cells * math.ceil(max(pool.num_touched, 1) / cells))
    step = math.ceil(shown / cells)

    def letter(block: int) -> str:
        holders = pool.references.get(block, 0)
        if holders > 1:
            return "s"
        if holders == 1:
            return "u"
        return "c" if pool.is_cached(block) else "f"

    return BlockMap("".join(map(letter, range(0, shown, step))), step, shown, pool.size)
