"""One manager for each kind of cache group. manager.py says what the scheduler asks of them."""

from collections.abc import Callable, Sequence
from functools import partial

from firstword.scheduling.blocks import BlockPool
from firstword.scheduling.caches.full import FullCache
from firstword.scheduling.caches.manager import CacheManager
from firstword.scheduling.caches.state import StateCache
from firstword.scheduling.caches.window import WindowCache
from firstword.step import CacheGroup

# It is asked for a number of blocks of a cache group in all, and says how many may be used.
GroupGrant = Callable[[int, int], int]


def make_managers(
    groups: Sequence[CacheGroup], step_rows: int, grant: GroupGrant | None = None
) -> list[CacheManager]:
    managers: list[CacheManager] = []
    for index, group in enumerate(groups):
        pool = BlockPool(group.num_blocks, partial(grant, index) if grant else None)
        match group.kind:
            case "full":
                managers.append(FullCache(pool))
            case "window":
                managers.append(WindowCache(pool, group.window, step_rows))
            case "state":
                managers.append(StateCache(pool))
    return managers
