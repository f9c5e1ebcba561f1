"""Disaggregation: one engine computes a prompt, and its blocks become prefix hits on another.

A transfer moves between the two engines' threads, and touches a pool only on its owner's:

1. The prefilling engine runs a stand-in job, and then holds the prompt's blocks (`finish`).
2. The decoding engine makes room for those that it lacks, and starts the copy (`_fetch`).
3. It publishes the copies and admits the real jobs (`_arrive`, `_admit`).

Whatever goes wrong on the way, the decoding engine simply computes what it then lacks.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial

from firstword.devices.device import Runner
from firstword.engine.job import Job
from firstword.engine.loop import EngineLoop
from firstword.engine.tasks import Score
from firstword.request import FinishReason, Logprob
from firstword.scheduling.blocks import BlockPool
from firstword.scheduling.sequence import Sequence


@dataclass
class Traffic:
    transfers: int = 0
    moved_bytes: int = 0
    seconds: float = 0


@dataclass
class _GroupCopy:
    """One cache group's part of a transfer."""

    source_pool: BlockPool
    source_blocks: dict[bytes, int]  # by hash; they are held until the transfer ends
    own_pool: BlockPool | None = None
    own_blocks: list[int] = field(default_factory=list)  # likewise, on the decoding engine
    lacking: list[bytes] = field(default_factory=list)


class KVTransfer:
    """It is the listener of the stand-in job. All of `jobs` have the same prompt."""

    may_end_answer = False

    def __init__(
        self,
        jobs: list[Job],
        *,
        prefiller: EngineLoop,
        decoder: EngineLoop,
        open_transfers: set["KVTransfer"],
        traffic: Traffic,
        wake_readers: Callable[[], None],
    ) -> None:
        self._jobs, self._prefiller, self._decoder = jobs, prefiller, decoder
        self._open_transfers, self._traffic = open_transfers, traffic
        self._wake_readers = wake_readers
        self._copies: list[_GroupCopy] = []
        first = jobs[0].sequence
        sequence = Sequence(
            list(first.tokens),
            first.salt,
            first.prompt_top,
            priority=first.priority,
            request=first.request,
            adapter=first.adapter,
            images=first.images,
        )
        self._stand_in = replace(jobs[0], sequence=sequence, task=Score(), listener=self)

    def start(self) -> None:
        self._open_transfers.add(self)
        self._prefiller.submit([self._stand_in])

    def abort(self, jobs: Collection[Job]) -> None:
        self._jobs = [job for job in self._jobs if job not in jobs]
        if not self._jobs:
            self._open_transfers.discard(self)
            self._prefiller.abort([self._stand_in])

    def report_progress(self, job: Job) -> None:
        for waiting in self._jobs[:1]:
            waiting.listener.report_progress(job)

    def take(self, token: int, logprob: Logprob | None) -> bool:
        return False

    def flush(self, job: Job) -> None:
        pass

    def fail(self, error: Exception) -> None:
        self._open_transfers.discard(self)
        jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.listener.fail(error)
        self._wake_readers()

    def finish(self, job: Job, reason: FinishReason) -> None:
        engine = self._prefiller.engine
        hits = engine.scheduler.memory.find_prefix(job.sequence).hits
        for cache, hit in zip(engine.scheduler.caches, hits, strict=True):
            for block in hit.blocks:
                cache.pool.acquire(block)
            by_hash = {cache.pool.hash_of(block): block for block in hit.blocks}
            self._copies.append(_GroupCopy(cache.pool, by_hash))
        self._decoder.post(partial(self._fetch, engine.runner, engine.runner.restarts), self.fail)

    def _fetch(self, source: Runner, source_restarts: int) -> None:
        engine = self._decoder.engine
        engine.recover()
        pairs = [
            (copy, cache.pool)
            for copy, cache in zip(self._copies, engine.scheduler.caches, strict=True)
        ]
        for copy, pool in pairs:
            copy.own_pool = pool
            for digest in copy.source_blocks:
                if (block := pool.find(digest)) is None:
                    copy.lacking.append(digest)
                else:
                    pool.acquire(block)
                    copy.own_blocks.append(block)
        if not (
            self._jobs
            and engine.runner.restarts == source_restarts  # a restart empties every replica
            and any(copy.lacking for copy in self._copies)
            and all(pool.has_room(len(copy.lacking)) for copy, pool in pairs)
        ):
            return self._admit()
        sources = [[copy.source_blocks[digest] for digest in copy.lacking] for copy in self._copies]
        targets = [[pool.allocate() for _ in copy.lacking] for copy, pool in pairs]
        began = time.perf_counter()

        def done(moved_bytes: int | None) -> None:
            self._decoder.post(partial(self._arrive, targets, moved_bytes, began), self.fail)

        engine.runner.copy_blocks(source, sources, targets, done)

    def _arrive(self, targets: list[list[int]], moved_bytes: int | None, began: float) -> None:
        """`moved_bytes` is None if the copy failed. The blocks are then freed unpublished."""
        for copy, blocks in zip(self._copies, targets, strict=True):
            assert copy.own_pool
            if moved_bytes is not None:
                blocks = list(map(copy.own_pool.publish, blocks, copy.lacking))
            copy.own_blocks += blocks
        if moved_bytes is not None:
            self._traffic.transfers += 1
            self._traffic.moved_bytes += moved_bytes
        self._traffic.seconds += time.perf_counter() - began
        self._admit()

    def _admit(self) -> None:
        """The released blocks stay cached, and the jobs find them as any prefix hit."""
        self._prefiller.post(self._release_source, lambda _: None)
        for copy in self._copies:
            assert copy.own_pool
            for block in reversed(copy.own_blocks):
                copy.own_pool.release(block)
        engine, computed = self._decoder.engine, self._stand_in.sequence
        engine.scheduler.memory.prompt_logprobs.store(computed, 0, computed.prompt_length)
        for job in self._jobs:
            job.started_at = self._stand_in.started_at
            job.sequence.num_cached_tokens = computed.num_cached_tokens
            # A job that lacked any log-probability would have to start a block earlier, and the
            # window or the snapshot for that length has not been copied.
            wanted, known = job.sequence.prompt_top, computed.prompt_top
            if wanted is not None and known is not None and wanted <= known:
                job.sequence.prompt_logprobs = list(computed.prompt_logprobs)
            engine.add(job)
        self._open_transfers.discard(self)

    def _release_source(self) -> None:
        for copy in self._copies:
            for block in reversed(copy.source_blocks.values()):
                copy.source_pool.release(block)
