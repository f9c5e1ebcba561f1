"""Which of a server's models are loaded. Each loads when it is needed, and makes way when idle."""

import gc
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

from firstword import hardware
from firstword.checkpoint.hub import without_downloads
from firstword.config import EngineOptions
from firstword.errors import EngineError, FirstwordError, QueueFullError, UnavailableError
from firstword.service.base import BaseService
from firstword.service.offers import ModelFacts, Offer, Task
from firstword.service.opening import open_service
from firstword.worker.resources import replacing_others

log = logging.getLogger("firstword")

_DISCOVER_EVERY_S = 5.0


@dataclass(eq=False)
class Entry:
    """An offered model. Only the registry changes it, under its lock."""

    offer: Offer
    service: BaseService | None = None
    leases: set["Lease"] = field(default_factory=set)  # those of open requests
    waiting: list["Lease"] = field(default_factory=list)  # those that wait for it to load
    is_draining: bool = False  # another model needs its memory, so new requests wait
    used_at: float = 0.0  # by time.monotonic()
    keep_alive_s: float = math.inf  # how long it may stay loaded while it is idle
    loads: int = 0
    task: Task | None = None  # what it was made for, once its files have been read
    problem: str | None = None  # why it last failed to download or load
    adapter_problems: dict[str, str] = field(default_factory=dict)  # it loads without these

    @cached_property
    def facts(self) -> ModelFacts:
        return self.offer.read_facts()

    @cached_property
    def prompting(self) -> tuple[str | None, bool]:
        return self.offer.read_prompting()

    @cached_property
    def adapters(self) -> list[str]:
        return self.offer.adapters

    @property
    def expires_at(self) -> float:
        return self.used_at + self.keep_alive_s if self.service and not self.leases else math.inf


@dataclass(eq=False)
class Lease:
    """One request's hold on a model, from when `service` has its result until it is released."""

    entry: Entry
    service: Future[BaseService] = field(default_factory=Future)


def _open(offer: Offer) -> BaseService:
    return open_service(offer.model, offer.options_to_load())


class Registry:
    """Loads and unloads a server's models on one thread of its own. It is safe on any thread.

    A server's only model is loaded at the start, and stays. `discover` is called every few seconds
    for the models to offer, in place of `offers`.
    """

    def __init__(
        self,
        offers: Sequence[Offer],
        discover: Callable[[], Sequence[Offer]] | None = None,
        open_offer: Callable[[Offer], BaseService] = _open,
    ) -> None:
        self.entries = [Entry(offer) for offer in offers]  # it is replaced, and never changed
        self.has_several = len(offers) > 1 or discover is not None
        self.is_ready = False
        self._discover, self._open = discover, open_offer
        self._changed = threading.Condition()
        self._queue: deque[Entry] = deque()  # those that requests wait for, oldest first
        self._is_closed = False

    def start(self) -> None:
        """Downloads the models, or loads the only one. It raises if none can be served."""
        if not self.has_several:
            [only] = self.entries
            service = self._open(only.offer)
            service.download_tower()
            service.warm_up_grammars()
            self._install(only, service)
        else:
            for entry in self.entries:
                self._download(entry)
            if not self._discover and all(entry.problem for entry in self.entries):
                raise EngineError("None of the models can be served. The lines above say why.")
            self._take_in_discoveries()
            threading.Thread(target=self._run, name="firstword-models", daemon=True).start()
        self.is_ready = True

    def acquire(self, entry: Entry, max_queue: int | None = None) -> Lease:
        """Asks for a model. The caller must `release` the lease, even if it is never granted."""
        lease = Lease(entry)
        with self._changed:
            if self._is_closed:
                raise UnavailableError("The server is shutting down.")
            if entry.service and not entry.is_draining and not self._has_stopped(entry.service):
                self._grant(lease, entry.service)
                return lease
            if max_queue is not None and len(entry.waiting) >= max_queue:
                raise QueueFullError("Too many requests wait for this model. Try again shortly.")
            entry.waiting.append(lease)
            if entry not in self._queue:
                self._queue.append(entry)
            self._changed.notify_all()
        return lease

    def release(self, lease: Lease) -> None:
        entry = lease.entry
        with self._changed:
            if lease in entry.waiting:
                entry.waiting.remove(lease)
            elif lease in entry.leases:
                entry.leases.remove(lease)
                entry.used_at = time.monotonic()
            lease.service = Future()  # or whoever keeps the lease would keep the model's memory
            if self._queue or entry.keep_alive_s < math.inf:
                self._changed.notify_all()

    def keep_alive(self, entry: Entry, seconds: float) -> None:
        """Unloads the model once it has been idle for so long, unless it is the only one."""
        with self._changed:
            entry.keep_alive_s = seconds if self.has_several else math.inf
            self._changed.notify_all()

    def close(self) -> None:
        """Fails every open request. A model that is loading is closed when it has loaded."""
        with self._changed:
            self._is_closed = True
            for entry in self.entries:
                self._fail_waiting(entry, UnavailableError("The server is shutting down."))
            self._changed.notify_all()
        for entry in self.entries:
            if service := entry.service:
                service.close()

    @property
    def is_loading(self) -> bool:
        return not self.is_ready or bool(self._queue)

    def _has_stopped(self, service: BaseService) -> bool:
        """Whether a model must be loaded anew. A server's only model never is."""
        try:
            service.require_running()
        except UnavailableError:
            return self.has_several
        return False

    def _grant(self, lease: Lease, service: BaseService) -> None:
        with suppress(InvalidStateError):  # its client has left
            lease.service.set_result(service)
            lease.entry.leases.add(lease)
            lease.entry.used_at = time.monotonic()

    def _fail_waiting(self, entry: Entry, error: FirstwordError) -> None:
        while entry.waiting:
            with suppress(InvalidStateError):
                entry.waiting.pop().service.set_exception(type(error)(str(error)))

    def _download(self, entry: Entry) -> None:
        try:
            for name, cause in entry.offer.download().items():
                log.error("%s cannot be served. %s", name, cause)
                entry.adapter_problems[name] = f"{cause} Then start the server again."
            entry.task = entry.facts.tasks[0]
        except Exception as error:
            entry.problem = _reason(entry, error)

    def _take_in_discoveries(self) -> None:
        if not self._discover:
            return
        known = {entry.offer.name: entry for entry in self.entries}
        entries = [known.pop(offer.name, Entry(offer)) for offer in self._discover()]
        for entry in entries:
            entry.task = entry.facts.tasks[0]
        with self._changed:
            self.entries = entries + [e for e in known.values() if e.service or e in self._queue]

    def _run(self) -> None:
        discover_at = time.monotonic() + _DISCOVER_EVERY_S if self._discover else math.inf
        while not self._is_closed:
            with self._changed:
                due = min([discover_at, *(entry.expires_at for entry in self.entries)])
                if not self._queue and not self._is_closed:
                    self._changed.wait(min(due - time.monotonic(), threading.TIMEOUT_MAX))
            try:
                for entry in self.entries:
                    if entry.expires_at <= time.monotonic():
                        self._unload_if_idle(entry, "its keep_alive has ended")
                if self._queue:
                    self._serve_oldest()
                elif discover_at <= time.monotonic():
                    discover_at = time.monotonic() + _DISCOVER_EVERY_S
                    self._take_in_discoveries()
            except Exception:  # such as files that vanish; without this thread, nothing would load
                log.exception("The list of models could not be brought up to date")

    def _serve_oldest(self) -> None:
        entry, failure = self._queue[0], None
        if entry.service and self._has_stopped(entry.service):
            with self._changed:
                entry.leases.clear()  # their requests have failed
            self._unload_if_idle(entry, "its engine has stopped")
        if entry.waiting and not entry.service:
            try:
                with without_downloads(), replacing_others(partial(self._make_room, entry)):
                    self._install(
                        entry, self._open(entry.offer.without_adapters(entry.adapter_problems))
                    )
            except _NobodyWaits:
                pass
            except Exception as error:
                entry.problem = _reason(entry, error)
                failure = EngineError(f"{entry.offer.name} failed to load. {entry.problem}")
        with self._changed:
            if failure:
                self._fail_waiting(entry, failure)
            self._stop_draining()
            self._queue = deque(each for each in self._queue if each.waiting)

    def _stop_draining(self) -> None:
        for entry in self.entries:
            entry.is_draining = False
            while entry.service and entry.waiting:
                self._grant(entry.waiting.pop(0), entry.service)

    def _install(self, entry: Entry, service: BaseService) -> None:
        service.name = entry.offer.name
        with self._changed:
            entry.service, entry.problem, entry.used_at = service, None, time.monotonic()
            entry.loads += 1
        if self._is_closed:
            service.close()

    def _make_room(self, loading: Entry) -> bool:
        """Unloads the idle model that was used longest ago.

        If all are busy, it waits for one, which takes no new request, or it might never be idle.
        """
        gpu = EngineOptions.resolve(loading.offer.options).gpu_index
        while True:
            with self._changed:
                if not loading.waiting:
                    raise _NobodyWaits
                others = [
                    e for e in self.entries if e.service and e.service.options.gpu_index == gpu
                ]
                if not others:
                    return False
                chosen = min(others, key=lambda e: (bool(e.leases), not e.is_draining, e.used_at))
                if chosen.leases:
                    chosen.is_draining = True
                    self._changed.wait()
                    continue
            if self._unload_if_idle(chosen, f"{loading.offer.name} needs its memory"):
                with self._changed:
                    self._stop_draining()  # that may have been enough, and loading can take long
                return True

    def _unload_if_idle(self, entry: Entry, reason: str) -> bool:
        with self._changed:
            if entry.leases or not (service := entry.service):
                return False
            entry.service, entry.keep_alive_s = None, math.inf
        service.close()
        del service
        gc.collect()
        hardware.return_freed_memory()
        log.info("Unloaded %s: %s.", entry.offer.name, reason)
        return True


class _NobodyWaits(Exception):
    """The clients that asked for a model have left, so no other is unloaded for it."""


def _reason(entry: Entry, error: Exception) -> str:
    """Logs why a model cannot be served, and returns what its clients may be told."""
    if isinstance(error, FirstwordError):
        log.error("%s cannot be served. %s", entry.offer.name, error)
        return str(error)
    log.error("%s cannot be served.", entry.offer.name, exc_info=error)
    return "The server's log says why."
