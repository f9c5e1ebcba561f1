"""Moves blocks between one engine's pools and the disk. All of it runs on that engine's thread.

Blocks are copied out as soon as a step has filled them, so writing never holds on to the pool.
Blocks that are read become cached blocks like any other, and their prompt then finds them as a
prefix hit. Whatever goes wrong on the way, the engine simply computes what it lacks.
"""

import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from firstword.arrays import Bytes
from firstword.devices.device import Runner
from firstword.disk_cache.cache import BlockId, DiskCache, Shelf
from firstword.scheduling.blocks import BlockPool
from firstword.scheduling.cost import StepSize
from firstword.scheduling.prefix import Prefix
from firstword.scheduling.scheduler import Scheduler
from firstword.scheduling.sequence import Sequence
from firstword.step import BLOCK_TOKENS

_ON_DISK = -1  # stands for the number of a block that only the disk has
# A prompt's blocks may be evicted again before it is admitted. After this many reads it computes.
_MOST_READS = 3
# A read leaves this many blocks for each running sequence to grow into, or it would soon be ended.
_SPARE_BLOCKS = 4
# A prompt waits for the disk for as long as computing would take, but at least this long.
_LEAST_PATIENCE_S = 1.0
# Until a step has been timed, it waits unless the disk gives nothing for this long.
_LONGEST_SILENCE_S = 3.0


@dataclass
class _Tracked:
    shelf: Shelf
    saved_length: int = 0  # its KV blocks before this index have been offered to the disk
    reads: int = 0
    counted_length: int = 0  # its blocks before this index have been counted as hits
    waits_since: float | None = None  # for another prompt's read


@dataclass
class _Read:
    tracked: _Tracked
    blocks: list[BlockId]
    targets: list[tuple[BlockPool, int]]  # a newly allocated block for each
    kept: list[tuple[BlockPool, int]]  # the rest of the hit, which must not be evicted meanwhile
    gained: range  # the blocks of tokens that the prompt can skip only with this read
    began: float = field(default_factory=time.perf_counter)
    done: Future[None] = field(init=False)
    count: int = 0  # this many blocks have been written to their targets
    is_over: bool = False  # the targets are no longer its own
    writing: threading.Lock = field(default_factory=threading.Lock)


class DiskTier:
    def __init__(self, cache: DiskCache, scheduler: Scheduler) -> None:
        self._cache, self._scheduler = cache, scheduler
        self._tracked: dict[Sequence, _Tracked] = {}
        self._reads: list[_Read] = []
        self.hit_tokens = 0

    @property
    def is_reading(self) -> bool:
        return bool(self._reads)

    def add(self, sequence: Sequence, shelf: Shelf) -> None:
        self._tracked[sequence] = _Tracked(shelf)

    def forget(self, sequence: Sequence) -> None:
        self._tracked.pop(sequence, None)

    def save(self, runner: Runner, sequence: Sequence, with_states: bool) -> None:
        """Offers the disk the sequence's blocks that it lacks.

        Most snapshots are soon replaced, so the engine asks for states only at the end of a prompt
        and at the end of an answer.
        """
        if not (tracked := self._tracked.get(sequence)):
            return
        first, length = tracked.saved_length, sequence.num_computed_tokens // BLOCK_TOKENS
        # Copying blocks out waits for every step in flight, which would keep a pipeline empty.
        if not with_states and (first >= length or runner.steps_in_flight > 1):
            return
        tracked.saved_length = max(first, length)
        for number, (group, cache) in enumerate(
            zip(runner.groups, self._scheduler.caches, strict=True)
        ):
            indexes = range(first, length)
            if group.kind == "state":
                indexes = range(length if with_states else 0)
            lacking: list[tuple[int, BlockId]] = []
            blocks: list[int] = []
            for index in indexes:
                wanted = BlockId(number, sequence.block_hash(index))
                block = cache.pool.find(wanted.hash)
                has_room = self._cache.writer.has_room((len(blocks) + 1) * group.block_bytes)
                if block is not None and wanted not in tracked.shelf.blocks and has_room:
                    lacking.append((index, wanted))
                    blocks.append(block)
            if blocks:
                self._cache.write(tracked.shelf, lacking, runner.read_blocks(number, blocks))

    def fetch(self, runner: Runner, sequence: Sequence, prefix: Prefix) -> bool:
        """Starts reading whatever the disk can add to a waiting prompt's hit, if that pays.

        Returns whether the prompt should wait for a read, be it its own or another prompt's.
        """
        tracked, scheduler = self._tracked.get(sequence), self._scheduler
        if not tracked or not tracked.shelf.blocks:
            return False
        pools = [cache.pool for cache in scheduler.caches]
        lookups = [partial(_find, number, pool, tracked.shelf) for number, pool in enumerate(pools)]
        longer = scheduler.memory.find_prefix(sequence, list(lookups))
        waits_since, tracked.waits_since = tracked.waits_since, None
        if longer.length <= prefix.length:
            return False
        blocks: list[BlockId] = []
        kept: list[tuple[BlockPool, int]] = []
        fits, spare = True, _SPARE_BLOCKS * len(scheduler.running)
        for number, (pool, hit) in enumerate(zip(pools, longer.hits, strict=True)):
            placed = list(enumerate(hit.blocks, hit.length - len(hit.blocks)))
            lacking = [BlockId(number, sequence.block_hash(i)) for i, b in placed if b == _ON_DISK]
            present = [block for block in hit.blocks if block != _ON_DISK]
            grows = runner.groups[number].kind != "state"
            fits = fits and pool.has_room(len(lacking) + grows * spare, keeping=present)
            blocks += lacking
            kept += [(pool, block) for block in present]
        gained = range(prefix.length, longer.length)
        if busy := next((r for r in self._reads if not set(r.blocks).isdisjoint(blocks)), None):
            if busy.tracked.shelf is tracked.shelf:  # `collect` keeps its own read's deadline
                return True
            tracked.waits_since = waits_since or time.perf_counter()
            # Before a step is timed, `collect` ends every read at the first long silence.
            is_timed = self._scheduler.cost.most_rows_seen
            return not (is_timed and self._is_overdue(tracked.waits_since, gained))
        size = sum(runner.groups[block.group].block_bytes for block in blocks)
        if not fits or tracked.reads == _MOST_READS or not self._is_worth_reading(size, gained):
            return False

        for pool, block in kept:
            pool.acquire(block)
        targets = [(pools[block.group], pools[block.group].allocate()) for block in blocks]

        read = _Read(tracked, blocks, targets, kept, gained)

        def put(place: int, data: Bytes) -> bool:
            with read.writing:
                if not read.is_over:
                    runner.write_blocks(blocks[place].group, [targets[place][1]], data[None])
                    read.count += 1
                return not read.is_over

        tracked.reads += 1
        read.done = self._cache.read(blocks, put)
        self._reads.append(read)
        return True

    def collect(self) -> None:
        """Publishes the blocks of the reads that have ended, and ends those that take too long."""
        for read in list(self._reads):
            if not (read.done.done() or self._is_overdue(read.began, read.gained)):
                continue
            self._end(read)
            # What follows a bad entry is not known to be good, so it is offered again too.
            read.tracked.shelf.blocks.difference_update(read.blocks[read.count :])

    def stop_a_read(self) -> bool:
        """Takes back the blocks of the latest read, without waiting for the disk.

        Returns whether there was one.
        """
        if not self._reads:
            return False
        self._end(self._reads[-1])
        return True

    def _end(self, read: _Read) -> None:
        with read.writing:
            read.is_over = True
        self._reads.remove(read)
        held = list(read.kept)
        for place, (block, (pool, target)) in enumerate(
            zip(read.blocks, read.targets, strict=True)
        ):
            held.append((pool, pool.publish(target, block.hash) if place < read.count else target))
        for pool, number in reversed(held):
            pool.release(number)
        if read.count == len(read.blocks):
            tracked = read.tracked
            first = max(read.gained.start, tracked.counted_length)
            self.hit_tokens += max(0, read.gained.stop - first) * BLOCK_TOKENS
            tracked.counted_length = max(tracked.counted_length, read.gained.stop)

    def _is_worth_reading(self, size: int, blocks: range) -> bool:
        """Whether reading beats computing. It is assumed to, until a step has been timed."""
        if self._cache.silent_s > _LEAST_PATIENCE_S:  # it would queue behind a read that hangs
            return False
        is_known = self._scheduler.cost.most_rows_seen
        return not is_known or self._cache.is_quicker(size, self._computing_s(blocks))

    def _is_overdue(self, since: float, blocks: range) -> bool:
        if not self._scheduler.cost.most_rows_seen:
            return self._cache.silent_s > _LONGEST_SILENCE_S
        waited_s = time.perf_counter() - since
        return waited_s > _LEAST_PATIENCE_S and waited_s > self._computing_s(blocks)

    def _computing_s(self, blocks: range) -> float:
        rows = len(blocks) * BLOCK_TOKENS
        steps = -(-rows // self._scheduler.step_rows)
        work = StepSize(steps=steps).plus(blocks.start * BLOCK_TOKENS, rows, logit_rows=0)
        return self._scheduler.cost.predict_s(work)


def _find(group: int, pool: BlockPool, shelf: Shelf, digest: bytes) -> int | None:
    block = pool.find(digest)
    return _ON_DISK if block is None and BlockId(group, digest) in shelf.blocks else block
