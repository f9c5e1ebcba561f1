"""What the scheduler hands the worker for one step."""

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
