"""The thread that changes the store for one model, so that the engine never waits for the disk."""

import logging
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from firstword.arrays import Bytes
from firstword.disk_cache.store import KVStore, StoreError

log = logging.getLogger("firstword")

# A writer takes no more work while this many bytes wait, or while any has waited this long. So a
# disk that cannot keep up costs only hits, and the backlog stays small enough to be worked off.
_MOST_WAITING_BYTES = 256 << 20
_LONGEST_LAG_S = 5.0
_CLOSING_TIMEOUT_S = 10
# Changes that wait together share a transaction, since opening one costs more than a small entry.
# Other writers are locked out meanwhile, so it stops growing at either of these.
_BATCH_CHANGES, _BATCH_BYTES = 128, 16 << 20


class _Change(NamedTuple):
    entries: list[tuple[str, Bytes, float]]  # key, data and time of use
    uses: list[tuple[str, float]]  # key and time of use
    size: int
    queued_at: float


class Writer:
    """Writes entries and notes their uses in the background. Any thread may call it.

    Its thread takes no lock. Garbage collection may close a model on any thread, and that waits
    for an engine which may be calling here.
    """

    def __init__(self, store: KVStore, model: str, max_bytes: int) -> None:
        self._store, self._model, self._max_bytes = store, model, max_bytes
        self.written_bytes = 0
        self._changes: queue.SimpleQueue[_Change | None] = queue.SimpleQueue()
        self._counting = threading.Lock()  # Several engines may queue changes at once.
        self._queued_bytes = self._finished_bytes = 0
        self._oldest_at: float | None = None  # when the first change of the open batch was queued
        self._is_abandoned = self._has_warned = False
        # It is a daemon, unlike an executor's threads, so it works until the process ends.
        self._thread = threading.Thread(target=self._work, name="firstword-disk-write", daemon=True)
        self._thread.start()

    def has_room(self, size: int) -> bool:
        oldest_at = self._oldest_at
        if oldest_at is not None and time.monotonic() - oldest_at > _LONGEST_LAG_S:
            return False
        return self._queued_bytes - self._finished_bytes + size <= _MOST_WAITING_BYTES

    def write(self, entries: list[tuple[str, Bytes, float]]) -> None:
        """Queues entries, for which `has_room` must have said yes."""
        size = sum(data.nbytes for _, data, _ in entries)
        with self._counting:
            self._queued_bytes += size
        self._changes.put(_Change(entries, uses=[], size=size, queued_at=time.monotonic()))

    def touch(self, uses: list[tuple[str, float]]) -> None:
        """Queues a note of when some entries were used, unless the disk is behind."""
        if uses and self.has_room(0):
            self._changes.put(_Change([], uses=uses, size=0, queued_at=time.monotonic()))

    def close(self) -> None:
        """Finishes the changes that are waiting, or drops them if the disk takes too long."""
        self._changes.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSING_TIMEOUT_S)
            self._is_abandoned = True

    def _work(self) -> None:
        batch: list[_Change] = []
        while (change := self._changes.get()) and not self._is_abandoned:
            batch.append(change)
            del change  # It holds its blocks.
            is_full = len(batch) == _BATCH_CHANGES or sum(c.size for c in batch) >= _BATCH_BYTES
            if is_full or self._changes.empty():
                self._apply(batch)
                batch = []
        if batch and not self._is_abandoned:
            self._apply(batch)

    def _apply(self, batch: list[_Change]) -> None:
        self._oldest_at = batch[0].queued_at
        # Uses go first, so that the new entries evict none that was just used.
        if uses := [use for change in batch for use in change.uses]:
            with self._warning_once():
                self._store.touch(uses)
        if entries := [entry for change in batch for entry in change.entries]:
            with self._warning_once():
                self.written_bytes += self._store.write(entries, self._model, self._max_bytes)
        self._finished_bytes += sum(change.size for change in batch)
        self._oldest_at = None

    @contextmanager
    def _warning_once(self) -> Iterator[None]:
        try:
            yield
        except StoreError as cause:
            if not self._has_warned:
                log.warning("Cannot write to the disk cache in %s: %s.", self._store.folder, cause)
            self._has_warned = True
