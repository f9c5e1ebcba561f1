"""What the scheduler and a runner agree on: the cache groups, and the plan of one step."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from firstword.arrays import Bytes, Floats, Ints

BLOCK_TOKENS = 16
# Sliding windows keep this many older tokens, since the next turn of a chat may part from the
# last one a little before its end.
WINDOW_SLACK_TOKENS = 48

# These name the float inputs that a step may have. An image's row has the tower's vectors, and a
# mark of -1. RoPE may place rows on three axes: time, and an image's height and width.
IMAGE_VECTORS, IMAGE_MARKS, ROPE_SHIFTS = "image vectors", "image marks", "RoPE shifts"
ROPE_AXES = 3

CacheKind = Literal["full", "window", "state"]
BlockTable = Sequence[int]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def chunk_rows(step_rows: int, pipeline_stages: int) -> int:
    """The most rows that one prompt gets in a step. Small chunks keep a pipeline's stages busy."""
    return min(step_rows, max(step_rows // pipeline_stages, 64))


def most_passages(step_rows: int) -> int:
    """The most texts that may share one step of an encoder."""
    return step_rows // 4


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


class Passage(NamedTuple):
    """A text, or a pair of texts, that an encoder takes whole."""

    tokens: Sequence[int]
    token_types: Sequence[int] = ()  # if it is empty, all are 0
    first_pooled: int = 0  # the token that stands for the passage, or the first of those that do


class GivenRows(NamedTuple):
    """The values of a named float input for some consecutive rows, such as an image's vectors."""

    name: str
    first_row: int
    values: Floats


class LogitEdits(NamedTuple):
    """What is changed in a row of logits before a token is drawn from it, in this order."""

    bias_ids: Ints
    biases: Floats
    # The tokens that the penalties apply to, and how often the answer has used each.
    seen_ids: Ints
    seen_counts: Floats
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    mask: Bytes  # bit i % 8 of byte i // 8 allows token i; it is empty if there is no grammar
    banned_ids: Ints
    early_end_ids: Ints  # these are banned too, unless nothing else is left


class Draw(NamedTuple):
    """The settings by which one row of logits becomes a token. The default is greedy decoding."""

    temperature: float = 0.0
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0  # the noise depends on these 64 bits and on a token's id alone
    top_logprobs: int | None = None  # it wants log-probabilities, with this many alternatives
    given_token: int | None = None  # nothing is drawn, and this token is reported
    vocab_size: int | None = None  # a draft model's logits past its target's are ignored
    edits: LogitEdits | None = None


class Sample(NamedTuple):
    """The outcome of a draw. Log-probabilities are those of the unedited logits."""

    token: int  # it is -1 if the logits were not finite
    logprob: float
    top: Sequence[tuple[int, float]]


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
    draws: Sequence[Draw] = ()  # one for each logit row, unless the raw outputs are wanted
    # An encoder may be told which text of a pair each token is from. If it is empty, all are 0.
    token_types: Sequence[int] = ()
    # Each row's LoRA adapter, where 0 is the base model. If it is empty, all are 0.
    adapters: Sequence[int] = ()
    given: Sequence[GivenRows] = ()  # any other row of such an input is zero
    # How many later rows each row sees, in the layers where an image's rows see each other. If it
    # is empty, all are 0.
    rows_ahead: Sequence[int] = ()

    def narrowed(self) -> tuple[list[int], "StepPlan"]:
        """Gives the rows that need logits, and the plan of a step that has only those.

        Each run of neighbouring rows becomes a sequence, with the tables of the one it is from.
        """
        rows = sorted(set(self.logit_rows))
        if rows[0] < 0 or rows[-1] >= len(self.tokens):
            raise ValueError("a logit row is out of range")
        owners = [bisect_right(self.row_offsets, row) - 1 for row in rows]
        starts = [
            i
            for i, row in enumerate(rows)
            if i == 0 or row != rows[i - 1] + 1 or owners[i] != owners[i - 1]
        ]

        def kept(by_row: Sequence[int]) -> list[int]:
            return [by_row[row] for row in rows] if by_row else []

        return rows, StepPlan(
            tokens=kept(self.tokens),
            positions=kept(self.positions),
            row_offsets=[*starts, len(rows)],
            tables=[[tables[owners[start]] for start in starts] for tables in self.tables],
            logit_rows=[bisect_right(rows, row) - 1 for row in self.logit_rows],
            draws=self.draws,
            token_types=kept(self.token_types),
            adapters=kept(self.adapters),
            rows_ahead=kept(self.rows_ahead),
        )

    @classmethod
    def of_passages(cls, groups: Sequence[CacheGroup], passages: Sequence[Passage]) -> "StepPlan":
        """Plans an encoder's step. No KV outlives it, so its blocks are numbered from 0."""
        tokens: list[int] = []
        positions: list[int] = []
        types: list[int] = []
        row_offsets, tables, logit_rows, blocks = [0], [], [], 0
        for passage in passages:
            length = len(passage.tokens)
            logit_rows.append(len(tokens) + passage.first_pooled)
            tokens += passage.tokens
            positions += range(length)
            types += passage.token_types or [0] * length
            row_offsets.append(len(tokens))
            tables.append(list(range(blocks, blocks := blocks + blocks_for(length))))
        return cls(tokens, positions, row_offsets, [tables] * len(groups), logit_rows, (), types)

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
