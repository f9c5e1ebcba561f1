"""One way in to several engines. A prompt goes where it will start soonest."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from itertools import groupby

from firstword.engine.engine import Engine
from firstword.engine.job import Job
from firstword.engine.kv_transfer import KVTransfer, Traffic
from firstword.engine.loop import EngineLoop
from firstword.errors import QueueFullError
from firstword.scheduling.sequence import Sequence
from firstword.step import BLOCK_TOKENS

_ANSWER_TOKENS = 64  # an open answer counts as much as this many prompt tokens
_PROMISED_BLOCKS = 1 << 14
_LEAST_TRANSFER_TOKENS = 4 * BLOCK_TOKENS


class _Replica:
    def __init__(self, loop: EngineLoop) -> None:
        self.loop = loop
        self.incoming: set[KVTransfer] = set()
        # These are the blocks of prompts that were sent here, and may not have been computed yet.
        self._promised: OrderedDict[bytes, None] = OrderedDict()

    def missing_tokens(self, sequence: Sequence, count_promised: bool = True) -> int:
        """Estimates how much of the prompt it would compute. It reads another thread's pools."""
        caches, is_busy = self.loop.engine.scheduler.caches, self.incoming or self.loop.open_jobs()
        promised = self._promised if count_promised and is_busy else ()
        found = 0
        for cache in caches[:1]:
            found = cache.find(sequence, sequence.num_findable_blocks, cache.pool.find).length
        for digest in _hashes(sequence)[found:]:
            if digest not in promised:
                break
            found += 1
        return len(sequence.tokens) - found * BLOCK_TOKENS

    def backlog_tokens(self) -> int:
        waiting = (
            _ANSWER_TOKENS + job.sequence.num_pending_tokens for job in self.loop.open_jobs()
        )
        return sum(waiting) + _ANSWER_TOKENS * len(self.incoming)

    def promise(self, sequence: Sequence) -> None:
        self._promised.update(dict.fromkeys(_hashes(sequence)))
        while len(self._promised) > _PROMISED_BLOCKS:
            self._promised.popitem(last=False)


def _hashes(sequence: Sequence) -> list[bytes]:
    return [sequence.block_hash(index) for index in range(sequence.num_findable_blocks)]


class Router:
    """The last `prefilling` of the engines only prefill, and hand their blocks to the others."""

    def __init__(
        self, engines: list[Engine], prefilling: int, wake_readers: Callable[[], None]
    ) -> None:
        self.engines, self.traffic, self._wake_readers = engines, Traffic(), wake_readers
        self._loops = [EngineLoop(engine, wake_readers) for engine in engines]
        replicas, decoding = list(map(_Replica, self._loops)), len(engines) - prefilling
        self._decoders, self._prefillers = replicas[:decoding], replicas[decoding:]
        self._routing = threading.RLock()

    @property
    def engine(self) -> Engine:
        return self.engines[0]

    @property
    def num_waiting(self) -> int:
        return sum(loop.num_waiting for loop in self._loops)

    @property
    def num_waiting_requests(self) -> int:
        """A request counts once on each replica, however many of its sequences wait there."""
        return sum(loop.num_waiting_requests for loop in self._loops)

    def require_room(self, max_queue: int | None, preparing: int = 0) -> None:
        for loop in self._loops:
            loop.require_running()
        if (
            max_queue is not None
            and (waiting := self.num_waiting_requests + preparing) >= max_queue
        ):
            raise QueueFullError(f"{waiting} requests are waiting. Try again shortly.")

    def submit(self, jobs: list[Job], max_queue: int | None = None) -> None:
        with self._routing:
            self.require_room(max_queue)
            if len(self._loops) == 1:
                return self._loops[0].submit(jobs)
            for _, choices in groupby(jobs, lambda job: (job.sequence.salt, job.sequence.prompt)):
                self._route(list(choices))

    def _route(self, jobs: list[Job]) -> None:
        sequence = jobs[0].sequence
        decoder = _best(self._decoders, sequence)
        decoder.promise(sequence)
        may_transfer = self._prefillers and sequence.salt is not None
        if (
            may_transfer
            and decoder.missing_tokens(sequence, count_promised=False) >= _LEAST_TRANSFER_TOKENS
        ):
            prefiller = _best(self._prefillers, sequence)
            prefiller.promise(sequence)
            KVTransfer(
                jobs,
                prefiller=prefiller.loop,
                decoder=decoder.loop,
                open_transfers=decoder.incoming,
                traffic=self.traffic,
                wake_readers=self._wake_readers,
            ).start()
        else:
            decoder.loop.submit(jobs)

    def abort(self, jobs: list[Job]) -> None:
        """Finished jobs are left alone. The others' listeners hear nothing more."""
        for decoder in self._decoders:
            for transfer in list(decoder.incoming):
                transfer.abort(jobs)
            decoder.loop.abort(jobs)

    def close(self) -> None:
        for loop in self._loops:
            loop.close()


def _best(replicas: list[_Replica], sequence: Sequence) -> _Replica:
    return min(replicas, key=lambda each: each.missing_tokens(sequence) + each.backlog_tokens())
