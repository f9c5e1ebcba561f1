"""Runs the vision tower between steps, for the sequences that have come to an image."""

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Generator

from firstword.arrays import Floats
from firstword.devices.device import Pace
from firstword.images.layout import ImageSpan
from firstword.scheduling.images import awaited
from firstword.scheduling.scheduler import Scheduler
from firstword.scheduling.sequence import Sequence

_KEPT_BYTES = 128 << 20
Work = Generator[None, None, Floats]
Encode = Callable[[ImageSpan, Pace], Work]
_Key = tuple[object, bytes]


def _key(sequence: Sequence, span: ImageSpan) -> _Key:
    """Vectors are shared as blocks are: only among equal salts."""
    return sequence if sequence.salt is None else sequence.salt, span.digest


class RecentVectors:
    """The latest views' vectors, which all replicas share.

    The prefix cache is not enough, since an image's last block also holds the question behind it.
    """

    def __init__(self) -> None:
        self._vectors: OrderedDict[_Key, Floats] = OrderedDict()
        self._nbytes, self._lock = 0, threading.Lock()

    def get(self, key: _Key) -> Floats | None:
        with self._lock:
            if key in self._vectors:
                self._vectors.move_to_end(key)
            return self._vectors.get(key)

    def add(self, key: _Key, vectors: Floats) -> None:
        with self._lock:
            if self._vectors.setdefault(key, vectors) is vectors:
                self._nbytes += vectors.nbytes
            while self._nbytes > _KEPT_BYTES and len(self._vectors) > 1:
                self._nbytes -= self._vectors.popitem(last=False)[1].nbytes


class TowerTurns:
    """One engine's use of the tower. It reads one view at a time."""

    def __init__(self, encode: Encode, recent: RecentVectors) -> None:
        self._encode, self._recent, self._pace = encode, recent, Pace()
        self._reading: tuple[_Key, Work] | None = None
        self._tickets = itertools.count()

    def run_a_piece(
        self, scheduler: Scheduler, fail: Callable[[Sequence, Exception], None]
    ) -> None:
        scheduler.tower_s = 0
        waiting = self._still_waiting(scheduler)
        if self._reading and self._reading[0] not in (_key(*each) for each in waiting.items()):
            self.stop()
        if not waiting:
            return
        if not self._reading:
            first = self._whose_turn(waiting)
            self._reading = _key(first, waiting[first]), self._encode(waiting[first], self._pace)
        (key, work), began = self._reading, time.perf_counter()
        readers = [sequence for sequence, span in waiting.items() if _key(sequence, span) == key]
        self._pace.allow(scheduler.seconds_for_tower())
        try:
            next(work)
        except StopIteration as done:
            self._reading = None
            for sequence in readers:
                sequence.image_vectors[waiting[sequence]] = done.value
            if readers[0].salt is not None:
                self._recent.add(key, done.value)
        except Exception as error:
            self._reading = None
            for sequence in readers:
                fail(sequence, error)
        scheduler.tower_s = time.perf_counter() - began

    def _whose_turn(self, waiting: dict[Sequence, ImageSpan]) -> Sequence:
        """Pictures are read in the order of asking, so a chat's next one waits behind others'."""
        for sequence, span in waiting.items():
            if sequence.image_ticket[0] != span.number:
                sequence.image_ticket = span.number, next(self._tickets)
        return min(waiting, key=lambda sequence: (sequence.priority, sequence.image_ticket[1]))

    def _still_waiting(self, scheduler: Scheduler) -> dict[Sequence, ImageSpan]:
        """Hands out the vectors that have been kept, and returns who needs others."""
        waiting = {}
        for sequence in scheduler.running:
            if span := awaited(sequence):
                if (vectors := self._recent.get(_key(sequence, span))) is None:
                    waiting[sequence] = span
                else:
                    sequence.image_vectors[span] = vectors
        return waiting

    def stop(self) -> None:
        """Abandons the view that is being read, so that another engine can have the tower."""
        if self._reading:
            self._reading[1].close()
            self._reading = None

    @property
    def is_reading(self) -> bool:
        return self._reading is not None
