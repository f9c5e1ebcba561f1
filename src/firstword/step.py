"""What the scheduler hands the worker for one step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

BLOCK_TOKENS = 16
# Enough rows to amortize reading the weights, few enough to keep activations in cache.
MAX_STEP_ROWS = 256


@dataclass(frozen=True, slots=True)
class StepPlan:
    """A row for each token to compute.

    Sequence i has rows row_offsets[i]:row_offsets[i + 1], at consecutive positions, and the block
    table blocks[block_offsets[i]:block_offsets[i + 1]].
    """

    tokens: tuple[int, ...]
    positions: tuple[int, ...]
    row_offsets: tuple[int, ...]
    blocks: tuple[int, ...]
    block_offsets: tuple[int, ...]
    logit_rows: tuple[int, ...]

    @classmethod
    def side_by_side(
        cls, chunks: Sequence[Sequence[int]], start: int, logit_rows: Iterable[int]
    ) -> "StepPlan":
        """Equally long chunks from position `start` on, for callers without a scheduler.

        Of n sequences, number i has the blocks i, i + n, i + 2n and so on.
        """
        count, length = len(chunks), len(chunks[0])
        blocks = -(-(start + length) // BLOCK_TOKENS)
        return cls(
            tuple(token for chunk in chunks for token in chunk),
            tuple(range(start, start + length)) * count,
            tuple(range(0, count * length + 1, length)),
            tuple(block for i in range(count) for block in range(i, count * blocks, count)),
            tuple(range(0, count * blocks + 1, blocks)),
            tuple(logit_rows),
        )
