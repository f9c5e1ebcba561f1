"""What the scheduler and a runner agree on: the cache groups, and the plan of one step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

BLOCK_TOKENS = 16
# Sliding windows keep this many older tokens, since the next turn of a chat may part from the
# last one a little before its end.
WINDOW_SLACK_TOKENS = 48

CacheKind = Literal["full", "window", "state"]
BlockTable = Sequence[int]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def chunk_rows(step_rows: int, pipeline_stages: int) -> int:
    """The most rows that one prompt gets in a step. Small chunks keep a pipeline's stages busy."""
    return min(step_rows, max(step_rows // pipeline_stages, 64))


def window_blocks_held(window: int, step_rows: int) -> int:
    """The most sliding-window blocks that one sequence can hold at a time."""
    return blocks_for(WINDOW_SLACK_TOKENS + window + step_rows) + 1


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """The layers that remember a sequence in the same way share one pool of blocks.

    A "full" group keeps the KV of every position, and a "window" group that of the latest
    positions; a block of either holds BLOCK_TOKENS positions. A block of a "state" group holds
    the whole recurrent state of one sequence.
    """

    kind: CacheKind
    window: int = 0  # the positions that a query sees, in a "window" group
    block_bytes: int = 0
    num_blocks: int = 0

    @property
    def nbytes(self) -> int:
        return self.num_blocks * self.block_bytes


@dataclass(frozen=True, slots=True)
class StepPlan:
    """One forward pass, with a row for each token to compute.

    Sequence i has the rows row_offsets[i]:row_offsets[i + 1], at consecutive positions. Its block
    table in cache group g is tables[g][i]. In a window group, the entries before the window are
    never read. In a state group, the table is the block to read and then the block to write.
    """

    tokens: Sequence[int]
    positions: Sequence[int]
    row_offsets: Sequence[int]
    tables: Sequence[Sequence[BlockTable]]
    logit_rows: Sequence[int]

    @classmethod
    def side_by_side(
        cls,
        groups: Sequence[CacheGroup],
        chunks: Sequence[Sequence[int]],
        start: int,
        logit_rows: Iterable[int],
    ) -> "StepPlan":
        """Plans equally long chunks from position `start` on, for callers without a scheduler.

        Of n sequences, number i has the KV blocks i, i + n, i + 2n and so on, and the state i.
        """
        count, length = len(chunks), len(chunks[0])
        num_blocks = count * blocks_for(start + length)
        kv_tables = [tuple(range(i, num_blocks, count)) for i in range(count)]
        state_tables = [(i, i) for i in range(count)]
        return cls(
            tokens=[token for chunk in chunks for token in chunk],
            positions=list(range(start, start + length)) * count,
            row_offsets=list(range(0, count * length + 1, length)),
            tables=[state_tables if group.kind == "state" else kv_tables for group in groups],
            logit_rows=list(logit_rows),
        )
