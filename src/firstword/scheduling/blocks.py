"""Reference-counted blocks of KV or state, and the index that finds them by their contents."""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class BlockPool:
    """A block is free, in use, or cached: unreferenced, but still findable by its hash.

    A block costs no memory until it is first used. If there is a `grant`, the pool asks it before
    it touches more blocks, and makes do with as many as that allows.
    """

    def __init__(self, size: int, grant: Callable[[int], int] | None = None) -> None:
        self.size, self._grant = size, grant
        self._granted = 0 if grant else size
        self.references: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # oldest first
        self._free: list[int] = []
        self._touched = 0  # blocks from here on have never been used, and cost no memory
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self.references)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def num_touched(self) -> int:
        return self._touched

    def is_cached(self, block: int) -> bool:
        return block in self._cached

    def has_room(self, count: int = 1, keeping: Iterable[int] = ()) -> bool:
        """Whether `count` blocks can be allocated without evicting any of `keeping`."""
        wanted = min(self.size, self._touched + count - len(self._free))
        if self._grant and wanted > self._granted:
            self._granted = self._grant(wanted)
        kept = sum(block in self._cached for block in keeping)
        return count <= self._granted - self.num_used - kept

    def allocate(self) -> int:
        """Takes a free block, or evicts the oldest cached one. `has_room` must have said yes."""
        if self._free:
            block = self._free.pop()
        elif self._touched < self._granted:
            block = self._touched
            self._touched += 1
        else:
            block = next(iter(self._cached))
            self._evict(block)
        self.references[block] = 1
        return block

    def discard(self, digest: bytes) -> None:
        """Frees a cached block, unless somebody is using it."""
        if (block := self._by_hash.get(digest)) is not None and block in self._cached:
            self._evict(block)
            self._free.append(block)

    def _evict(self, block: int) -> None:
        del self._cached[block], self._by_hash[self._hashes.pop(block)]

    def find(self, digest: bytes) -> int | None:
        return self._by_hash.get(digest)

    def acquire(self, block: int) -> None:
        self._cached.pop(block, None)
        self.references[block] = self.references.get(block, 0) + 1

    def release(self, block: int, evict_first: bool = False) -> None:
        self.references[block] -= 1
        if self.references[block]:
            return
        del self.references[block]
        if block in self._hashes:
            self._cached[block] = None
            self._cached.move_to_end(block, last=not evict_first)
        else:
            self._free.append(block)

    def publish(self, block: int, digest: bytes) -> int:
        """Makes a full block findable. Returns the block to hold from now on.

        If another block has this hash already, it is that one, whose contents are bit-identical.
        """
        twin = self._by_hash.setdefault(digest, block)
        if twin == block:
            self._hashes[block] = digest
        else:
            self.acquire(twin)
            self.release(block)
        return twin

    def hash_of(self, block: int) -> bytes:
        return self._hashes[block]

    def audit(self) -> None:
        """Asserts that every block that was ever used is in exactly one state."""
        assert sorted([*self.references, *self._cached, *self._free]) == list(range(self._touched))
        assert {block: digest for digest, block in self._by_hash.items()} == self._hashes
        assert self._cached.keys() <= self._hashes.keys()
        assert self._hashes.keys().isdisjoint(self._free)
