"""The thread that changes the store for one model, so that the engine never waits for the disk."""

import logging
import threading
import time
from collections import deque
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
    """Writes entries and notes their uses in the background. Any thread may call it."""

    def __init__(self, store: KVStore, model: str, max_bytes: int) -> None:
        self._store, self._model, self._max_bytes = store, model, max_bytes
        self.written_bytes = 0
        self._changed = threading.Condition()
        self._waiting: deque[_Change] = deque()
        self._waiting_bytes = 0  # This also counts the batch that is being written.
        self._is_closed = self._has_warned = False
        # It is a daemon, unlike an executor's threads, so it works until the process ends.
        self._thread = threading.Thread(target=self._work, name="firstword-disk-write", daemon=True)
        self._thread.start()

    def has_room(self, size: int) -> bool:
        with self._changed:
            lag_s = time.monotonic() - self._waiting[0].queued_at if self._waiting else 0
            return self._waiting_bytes + size <= _MOST_WAITING_BYTES and lag_s < _LONGEST_LAG_S

    def write(self, entries: list[tuple[str, Bytes, float]]) -> None:
        """Queues entries, for which `has_room` must have said yes."""
        self._add(_Change(entries, [], sum(e[1].nbytes for e in entries), time.monotonic()))

    def touch(self, uses: list[tuple[str, float]]) -> None:
        """Queues a note of when some entries were used, unless the disk is behind."""
        if uses and self.has_room(0):
            self._add(_Change([], uses, 0, time.monotonic()))

    def close(self) -> None:
        """Finishes the changes that are waiting, or drops them if the disk takes too long."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSING_TIMEOUT_S)
            with self._changed:
                self._waiting.clear()

    def _add(self, change: _Change) -> None:
        with self._changed:
            self._waiting.append(change)
            self._waiting_bytes += change.size
            self._changed.notify()

    def _work(self) -> None:
        while batch := self._next_batch():
            self._apply(batch)
            with self._changed:
                self._waiting_bytes -= sum(change.size for change in batch)
            del batch  # It holds its blocks.

    def _next_batch(self) -> list[_Change]:
        """Waits for changes. It returns none only once the writer is closed."""
        batch: list[_Change] = []
        size = 0
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            while self._waiting and len(batch) < _BATCH_CHANGES and size < _BATCH_BYTES:
                batch.append(self._waiting.popleft())
                size += batch[-1].size
        return batch

    def _apply(self, batch: list[_Change]) -> None:
        try:
            # Uses go first, so that the new entries evict none that was just used.
            if uses := [use for change in batch for use in change.uses]:
                self._store.touch(uses)
            if entries := [entry for change in batch for entry in change.entries]:
                self.written_bytes += self._store.write(entries, self._model, self._max_bytes)
        except StoreError as cause:
            if not self._has_warned:
                log.warning("Cannot write to the disk cache in %s: %s.", self._store.folder, cause)
            self._has_warned = True
