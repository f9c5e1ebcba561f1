"""The one owner of the process's memory budget and threads, which all loaded models share."""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from firstword import hardware
from firstword.config import EngineOptions
from firstword.devices.cpu.device import CpuDevice, ThreadPool
from firstword.devices.cpu.isa import choose_isa
from firstword.devices.device import Device
from firstword.devices.reference import ReferenceDevice
from firstword.step import CacheGroup
from firstword.worker.gpus import open_gpu
from firstword.worker.memory import room_for_pools

# A model's tokenizer and grammar tables take about this much. One model's fit into the headroom.
_TEXT_TABLE_BYTES = 64 << 20

# It unloads another model, waiting for one to be idle if need be. It returns False if none is left.
MakeRoom = Callable[[], bool]


class _Loading(NamedTuple):
    make_room: MakeRoom
    claims: "weakref.WeakSet[Claim]"  # those that it has made so far, such as its draft model's


_loading: ContextVar[_Loading | None] = ContextVar("loading", default=None)


@contextmanager
def replacing_others(make_room: MakeRoom) -> Iterator[None]:
    """Within it, this thread sizes a model as if it were alone, and then unloads others for it.

    So its limits and its answers do not depend on which other models happen to be loaded.
    """
    token = _loading.set(_Loading(make_room, weakref.WeakSet()))
    try:
        yield
    finally:
        _loading.reset(token)


def may_replace_others() -> bool:
    return _loading.get() is not None


class Claim:
    """One model's part of the budget: its weights and scratch, and the blocks that it may touch.

    A pool's memory costs nothing until a block is first used. So a pool of the default size claims
    its blocks as it needs them, from a budget that all models share. Even past that budget, each
    is sure of `assured` blocks, enough for one whole context, so none can stall for good.
    Pools on a GPU, and those whose size was asked for, are claimed `at_once` instead.

    A model that may replace others has a firm claim: its assured blocks lie within the budget.
    """

    def __init__(
        self,
        owner: "Resources",
        device: Device,
        fixed_bytes: int,
        groups: Sequence[CacheGroup],
        assured: Sequence[int],
        *,
        at_once: bool,
    ) -> None:
        if at_once:
            fixed_bytes += sum(group.nbytes for group in groups)
            assured = [0] * len(groups)
        self._is_firm = may_replace_others()
        if self._is_firm and not device.has_own_memory:
            fixed_bytes += _TEXT_TABLE_BYTES
        self.memory_kind, self.fixed_bytes = device.memory_kind, fixed_bytes
        self._owner, self._groups, self._assured = owner, groups, assured
        self._granted = [0] * len(groups)

    @property
    def pool_bytes(self) -> int:
        return sum(n * g.block_bytes for n, g in zip(self._granted, self._groups, strict=True))

    def reserved_bytes(self, share: int) -> int:
        """The pool memory that others must leave it.

        That is its granted blocks, or its assured ones. Unless the claim is firm, the latter count
        only up to `share` bytes.
        """
        counts = map(max, self._granted, self._assured)
        wanted = sum(n * g.block_bytes for n, g in zip(counts, self._groups, strict=True))
        return wanted if self._is_firm else max(self.pool_bytes, min(wanted, share))

    def grant(self, group: int, wanted: int) -> int:
        """Asks for `wanted` blocks of a cache group in all, and returns how many it may have."""
        with self._owner.lock:
            spare = self._owner.spare_pool_bytes(self) // self._groups[group].block_bytes
            allowed = max(self._assured[group], self._granted[group]) + max(0, spare)
            self._granted[group] = max(self._granted[group], min(wanted, allowed))
            return self._granted[group]


class Resources:
    def __init__(self) -> None:
        # It is reentrant because collecting a runner releases its claim, wherever that happens.
        self.lock = threading.RLock()
        self._claims: set[Claim] = set()
        self._total_bytes: Counter[str] = Counter()  # by kind of memory
        self._pools = weakref.WeakSet[ThreadPool]()

    def cpu(self, options: EngineOptions) -> CpuDevice:
        return CpuDevice(choose_isa(), self._thread_pool(options.threads))

    def device(self, options: EngineOptions) -> Device:
        """The device that the options ask for."""
        cpu = self.cpu(options)
        if options.gpu_index is not None:
            return open_gpu(options.gpu_index, cpu, options.cache_folder)
        return ReferenceDevice(cpu.isa, cpu.pool) if options.backend == "reference" else cpu

    def _thread_pool(self, threads: int | None) -> ThreadPool:
        """Models share one pool, on which they take turns by the step, and never fight for cores.

        A model gets a pool of its own only if it asks for another number of threads, or for so
        few that there are cores to spare.
        """
        cores = hardware.usable_cores()
        threads = threads or cores
        with self.lock:
            pools = list(self._pools)
            if sum(pool.threads for pool in pools) + threads > cores:
                for pool in pools:
                    if pool.threads == threads:
                        return pool
            self._pools.add(pool := ThreadPool(threads))
            return pool

    def unclaimed_bytes(self, device: Device) -> int:
        """The memory that is left for one more model."""
        with self.lock:
            free, claims = device.free_bytes(), self._claims_on(device.memory_kind)
            # The system counts claimed memory as free until it is touched, and mapped weights
            # for ever. So the total is measured while nothing is claimed, and later only raised.
            total = max(free, self._total_bytes[device.memory_kind]) if claims else free
            self._total_bytes[device.memory_kind] = total
            if loading := _loading.get():
                own = [claim for claim in claims if claim in loading.claims]
                return total - sum(c.fixed_bytes + c.reserved_bytes(total) for c in own)
            return min(free, total - sum(claim.fixed_bytes + claim.pool_bytes for claim in claims))

    def spare_pool_bytes(self, asking: Claim) -> int:
        """How far a model's pools may grow beyond their assured blocks.

        An idle model keeps at most an equal share from the others, however long its context is.
        """
        others = [claim for claim in self._claims_on(asking.memory_kind) if claim is not asking]
        fixed_bytes = sum(claim.fixed_bytes for claim in [asking, *others])
        room = room_for_pools(self._total_bytes[asking.memory_kind] - fixed_bytes)
        share = room // (1 + len(others))
        return room - asking.reserved_bytes(room) - sum(c.reserved_bytes(share) for c in others)

    def hold(self, claim: Claim, device: Device) -> None:
        """Records a claim. Within `replacing_others`, it first unloads models until that fits."""
        if loading := _loading.get():
            loading.claims.add(claim)
        while loading:
            with self.lock:
                if self._fits(claim, device):
                    return self._claims.add(claim)
            if not loading.make_room():
                break
        with self.lock:
            self._claims.add(claim)

    def _fits(self, new: Claim, device: Device) -> bool:
        claims = [new, *self._claims_on(new.memory_kind)]
        fixed_bytes = sum(claim.fixed_bytes for claim in claims)
        room = room_for_pools(self._total_bytes[new.memory_kind] - fixed_bytes)
        is_free = new.fixed_bytes <= device.free_bytes()  # other programs may have grown
        return is_free and sum(claim.reserved_bytes(room) for claim in claims) <= room

    def release(self, claim: Claim) -> None:
        with self.lock:
            self._claims.discard(claim)

    def _claims_on(self, memory_kind: str) -> list[Claim]:
        return [claim for claim in list(self._claims) if claim.memory_kind == memory_kind]


_resources = Resources()


def resources() -> Resources:
    return _resources


def _start_afresh() -> None:
    """Resets a forked child, which lacks its parent's threads and may inherit a held lock."""
    global _resources
    _resources = Resources()


os.register_at_fork(after_in_child=_start_afresh)
