"""One model's part of the disk cache: its keys, its reads, and what it hands to its writer."""

import hashlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from firstword.arrays import Bytes
from firstword.disk_cache.store import KVStore
from firstword.disk_cache.writer import Writer
from firstword.scheduling import sequence as sequences
from firstword.step import CacheGroup

log = logging.getLogger("firstword")

# Raise it whenever the bytes of a block change their meaning.
FORMAT = 1
_USUAL_READ_BYTES_PER_S = 500e6
_READ_AHEAD_BYTES = 16 << 20  # enough to keep a disk busy, and little to waste if a read ends early


class BlockId(NamedTuple):
    group: int
    hash: bytes  # of the salt and all tokens up to the block's end


@dataclass
class Shelf:
    """What the disk has, or is about to get, of one prompt and its answers."""

    used_at: float
    blocks: set[BlockId] = field(default_factory=set)


class DiskCache:
    """One model's blocks on disk. All of its replicas share this, from any thread."""

    def __init__(
        self,
        store: KVStore,
        groups: Sequence[CacheGroup],
        *,
        model: str,
        identity: object,
        max_bytes: int,
    ) -> None:
        """`identity` must cover all that shapes a prompt's KV, besides its salt and tokens."""
        self._store, self._groups = store, groups
        self._namespace = hashlib.blake2b(
            ascii((FORMAT, identity)).encode(), digest_size=32
        ).digest()
        self.writer = Writer(store, model, max_bytes)
        self._lock = threading.Lock()
        self._unread_bytes = 0
        self._read_bytes_per_s = _USUAL_READ_BYTES_PER_S
        self._asked_at: float | None = None  # when the reading thread began to wait for its block
        # The thread is a daemon, unlike an executor's, so it works until the process ends.
        self._reads: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._read_all, name="firstword-disk-read", daemon=True).start()

    def look_up(self, sequence: sequences.Sequence) -> Shelf:
        """Finds a prompt's blocks, and marks them as used. It waits for the disk."""
        shelf, uses = Shelf(time.time()), []
        length = len(sequence.shareable_blocks(0, len(sequence.tokens)))
        for number, group in enumerate(self._groups):
            for index in range(length):
                block = BlockId(number, sequence.block_hash(index))
                if self._store.has(key := self._key(block)):
                    shelf.blocks.add(block)
                    uses.append((key, _time_of_use(shelf, index)))
                elif group.kind == "full":  # nothing after a missing block is of any use
                    length = index
                    break
        self.writer.touch(uses)
        return shelf

    def write(self, shelf: Shelf, blocks: list[tuple[int, BlockId]], data: Bytes) -> None:
        """Writes the rows of `data` in the background. Each block comes with its index."""
        shelf.blocks.update(block for _, block in blocks)
        rows = zip(blocks, data, strict=True)
        self.writer.write([(self._key(b), row, _time_of_use(shelf, i)) for (i, b), row in rows])

    @property
    def silent_s(self) -> float:
        """How long the read under way has been waiting for its next block."""
        asked_at = self._asked_at
        return 0 if asked_at is None else time.perf_counter() - asked_at

    def is_quicker(self, size: int, computing_s: float) -> bool:
        """Whether reading that many bytes, after the reads under way, beats computing them."""
        if (self._unread_bytes + size) / self._read_bytes_per_s < computing_s:
            return True
        # Only a read would show that the disk has become quick again, so forget a slow one.
        self._read_bytes_per_s += max(0, _USUAL_READ_BYTES_PER_S - self._read_bytes_per_s) / 16
        return False

    def read(self, blocks: list[BlockId], put: Callable[[int, Bytes], bool]) -> Future[None]:
        """Calls `put` with each block's place in the list and its bytes, in the background.

        It ends at the first block that is missing or damaged, or for which `put` returns False.
        """
        sizes = [self._groups[block.group].block_bytes for block in blocks]

        done: Future[None] = Future()

        def read() -> None:
            began, count = time.perf_counter(), 0
            try:
                for data in self._read_in_order(list(map(self._key, blocks)), sizes):
                    if data is None or not put(count, data):
                        break
                    count += 1
            except Exception as error:
                log.warning("A read from the disk cache ended early: %r", error)
            with self._lock:
                self._unread_bytes -= sum(sizes)
            if count:
                rate = sum(sizes[:count]) / (time.perf_counter() - began)
                self._read_bytes_per_s += (rate - self._read_bytes_per_s) / 2
            done.set_result(None)

        with self._lock:
            self._unread_bytes += sum(sizes)
        self._reads.put(read)
        return done

    def close(self) -> None:
        self._reads.put(None)
        self.writer.close()

    def _key(self, block: BlockId) -> str:
        text = block.group.to_bytes(4) + block.hash
        return hashlib.blake2b(text, key=self._namespace, digest_size=20).hexdigest()

    def _read_in_order(self, keys: list[str], sizes: list[int]) -> Iterator[Bytes | None]:
        """Yields each entry, while the system already reads those that follow it."""
        ahead, ahead_bytes = 0, 0
        for key, size in zip(keys, sizes, strict=True):
            self._asked_at = time.perf_counter()
            try:
                while ahead < len(keys) and ahead_bytes < _READ_AHEAD_BYTES:
                    self._store.read_ahead(keys[ahead])
                    ahead, ahead_bytes = ahead + 1, ahead_bytes + sizes[ahead]
                data = self._store.read(key)
            finally:
                self._asked_at = None
            ahead_bytes -= size
            yield data

    def _read_all(self) -> None:
        while read := self._reads.get():
            read()
            del read  # it holds the runner


def _time_of_use(shelf: Shelf, index: int) -> float:
    """A prompt's later blocks count as a little older, since they are useless without its first."""
    return shelf.used_at - index * 1e-6
