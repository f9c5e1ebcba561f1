"""Disaggregation: one engine computes a prompt, and its blocks become prefix hits on another.

Whatever goes wrong on the way, the decoding engine simply computes what it then lacks.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast

from firstword.engine.engine import Engine
from firstword.engine.job import Job
from firstword.engine.loop import EngineLoop
from firstword.request import FinishReason, Logprob
from firstword.scheduling import prefix
from firstword.scheduling import sequence as sequences
from firstword.scheduling.blocks import BlockPool

if TYPE_CHECKING:
    from firstword.parallel.cluster import RemoteWorker
    from firstword.parallel.job import Job as Ranks

Held = list[tuple[BlockPool, list[int]]]  # of the first pool, and of the second


@dataclass
class Traffic:
    transfers: int = 0
    moved_bytes: int = 0
    seconds: float = 0


def _pages_of(engine: Engine) -> tuple["Ranks", int]:
    return cast("RemoteWorker", engine.worker).pages()


def _release(held: Held) -> None:
    for pool, blocks in held:
        for block in reversed(blocks):
            pool.release(block)


class Handover:
    """The Listener of a stand-in job on the prefilling engine. `jobs` share one prompt."""

    def __init__(
        self,
        jobs: list[Job],
        loops: tuple[EngineLoop, EngineLoop],
        register: set["Handover"],
        traffic: Traffic,
        after_telling: Callable[[], None],
    ) -> None:
        self._jobs, (self._prefiller, self._decoder) = jobs, loops
        self._register, self._traffic, self._after_telling = register, traffic, after_telling
        first = jobs[0].sequence
        self._stand_in = replace(
            jobs[0],
            sequence=sequences.Sequence(list(first.tokens), first.salt, first.score_top),
            sampler=jobs[0].sampler.fork(),
            max_length=len(first.tokens),
            listener=self,
        )

    def start(self) -> None:
        self._register.add(self)
        self._prefiller.submit([self._stand_in])

    def abort(self, jobs: Sequence[Job]) -> None:
        self._jobs = [job for job in self._jobs if job not in jobs]
        if not self._jobs:
            self._register.discard(self)
            self._prefiller.abort([self._stand_in])

    def take(self, token: int, logprob: Logprob | None) -> bool:
        return True

    def flush(self, job: Job) -> None:
        pass

    def fail(self, error: Exception) -> None:
        self._register.discard(self)
        jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.listener.fail(error)
        self._after_telling()

    def finish(self, job: Job, reason: FinishReason) -> None:
        """On the prefilling engine's thread, where the blocks are now cached: holds them."""
        engine = self._prefiller.engine
        pool, side = engine.scheduler.pool, engine.scheduler.side
        blocks = prefix.find_prefix(pool, job.sequence).blocks
        usable, aside = side.resume_point(job.sequence, len(blocks))
        held = [(pool, blocks[:usable]), (side.pool, aside)]
        for each, found in held:
            for block in found:
                each.acquire(block)
        self._decoder.post(partial(self._fetch, held, _pages_of(engine)), self.fail)

    def _fetch(self, held: Held, source: tuple[object, int]) -> None:
        """On the decoding engine's thread: makes room for those that it lacks."""
        engine = self._decoder.engine
        engine.recover()
        ranks, replica = _pages_of(engine)
        pools = engine.scheduler.pool, engine.scheduler.side.pool
        kept: Held = [(pool, []) for pool in pools]
        lacking: list[list[int]] = [[], []]
        for (theirs, blocks), (ours, have), wanted in zip(held, kept, lacking, strict=True):
            for block in blocks:
                if (own := ours.find(theirs.hash_of(block))) is None:
                    wanted.append(block)
                else:
                    ours.acquire(own)
                    have.append(own)
        fits = all(len(w) <= pool.available() for w, pool in zip(lacking, pools, strict=True))
        if not (self._jobs and ranks is source[0] and fits and any(lacking)):
            return self._admit(held, kept)
        fresh = [[pool.allocate() for _ in w] for w, pool in zip(lacking, pools, strict=True)]
        began = time.perf_counter()

        def arrive(moved_bytes: int) -> None:
            for (theirs, _), (ours, have), olds, news in zip(
                held, kept, lacking, fresh, strict=True
            ):
                for old, new in zip(olds, news, strict=True):
                    have.append(ours.adopt(new, theirs, old) if moved_bytes >= 0 else new)
            self._traffic.transfers += moved_bytes >= 0
            self._traffic.moved_bytes += max(moved_bytes, 0)
            self._traffic.seconds += time.perf_counter() - began
            self._admit(held, kept)

        ranks.move_pages(
            (source[1], replica),
            (lacking, fresh),
            lambda size: self._decoder.post(partial(arrive, size), self.fail),
        )

    def _admit(self, held: Held, kept: Held) -> None:
        self._prefiller.post(partial(_release, held), lambda _: None)
        _release(kept)
        for job in self._jobs:
            job.started_at = self._stand_in.started_at
            job.sequence.num_cached_tokens = self._stand_in.sequence.num_cached_tokens
            self._decoder.engine.add(job)
        self._register.discard(self)
