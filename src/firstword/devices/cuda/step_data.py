"""Checks a step, and lays it out as the words that the kernels read. arguments.cuh has the structs.

The kernels take every count and block table from here, so one captured graph serves many steps.
"""

import struct
from array import array
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from firstword.devices.cuda.stages import STEP_ROWS
from firstword.devices.cuda.structs import capacity
from firstword.devices.cuda.tiles import SPAN_TOKENS
from firstword.graph.graph import Graph
from firstword.graph.ops.rows import Embed
from firstword.step import BLOCK_TOKENS, CacheGroup, Draw, LogitEdits, Sample, StepPlan

Words = NDArray[np.int32]

# A chunk with more rows than this takes attention's large tiles.
SHORT_CHUNK_ROWS = 8
# Blocks share the spans of a chunk with at most so many rows. Each row then leaves a partial result
# for each span, and a step has room for PARTIALS of those.
_SPLIT_CHUNK_ROWS = 256
PARTIALS = 4096

_HEADER_WORDS = 2 + 2 * capacity("StepHeader", "lists")
_DRAW, _EDITS = struct.Struct("dQ2i2f5i4x"), struct.Struct("3f10i")
_MOST_POSITIONS = 1 << 24


class AttentionTasks(NamedTuple):
    """Describes a list of tasks, which all layers of one shape share."""

    is_long: bool  # it has the long chunks, or else the short ones
    group: int  # the query heads of a KV head
    tile_queries: int
    window: int


TaskList = AttentionTasks | None  # None has a task for each sequence


class _Chunk(NamedTuple):
    first_row: int
    end_row: int
    position: int  # of its first row
    is_split: bool


class Body(NamedTuple):
    words: Words
    has_long_chunks: bool


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


class BodyEncoder:
    def __init__(self, graph: Graph, groups: Sequence[CacheGroup], lists: list[TaskList]) -> None:
        self._groups, self._lists = groups, lists
        tables = [(op.by_position, op.table.rows) for op, _ in graph.calls_of(Embed)]
        self._tokens = min((rows for by, rows in tables if not by), default=1 << 31)
        self._positions = min((rows for by, rows in tables if by), default=_MOST_POSITIONS)

    def encode(self, plan: StepPlan) -> Body:
        tokens, offsets = plan.tokens, plan.row_offsets
        rows = len(tokens)
        _require(0 < rows <= STEP_ROWS, "the step has no rows or too many")
        _require(len(plan.positions) == rows, "each token needs a position")
        _require(min(tokens) >= 0 and max(tokens) < self._tokens, "a token is out of range")
        _require(offsets and (offsets[0], offsets[-1]) == (0, rows), "the offsets miss some rows")
        _require(all(0 <= row < rows for row in plan.logit_rows), "a logit row is out of range")
        _require(len(plan.tables) == len(self._groups), "a cache group has no block tables")

        records: list[int] = []
        tables: list[int] = []
        chunks, tables_at, partials = [], _HEADER_WORDS + 6 * rows, 0
        for (first, end), *own in zip(pairwise(offsets), *plan.tables, strict=True):
            _require(first < end, "a sequence has no rows")
            count, start = end - first, plan.positions[first]
            positions = range(start, start + count)
            _require(start >= 0 and positions.stop <= self._positions, "a position is out of range")
            _require(list(plan.positions[first:end]) == [*positions], "positions must be in order")
            at = tables_at + len(tables)
            length = self._add_tables(tables, own, positions[-1] // BLOCK_TOKENS + 1)
            spans = positions[-1] // SPAN_TOKENS + 1
            is_split = spans > 1 and count <= min(_SPLIT_CHUNK_ROWS, (PARTIALS - partials) // spans)
            for token, position in zip(tokens[first:end], positions, strict=True):
                records += token, position, at, length, partials if is_split else -1, first
                partials += spans * is_split
            chunks.append(_Chunk(first, end, start, is_split))

        header = [rows, 0]
        tasks: list[int] = []
        for kind in self._lists:
            listed = _attention_tasks(kind, chunks) if kind else _sequence_tasks(chunks)
            header += tables_at + len(tables) + len(tasks), len(listed) // 4
            tasks += listed
        header += [0] * (_HEADER_WORDS - len(header))
        words = np.frombuffer(array("i", header + records + tables + tasks), np.int32)
        return Body(words, any(c.end_row - c.first_row > SHORT_CHUNK_ROWS for c in chunks))

    def _add_tables(self, words: list[int], tables: Sequence[Sequence[int]], blocks: int) -> int:
        """Adds one sequence's tables, padded to one length, which it returns."""
        length = max(2, blocks)
        for group, table in zip(self._groups, tables, strict=True):
            needed = 2 if group.kind == "state" else blocks
            used = table[:needed]
            _require(len(used) == needed, "a block table is too short")
            _require(min(used) >= 0 and max(used) < group.num_blocks, "a block is out of range")
            words += used
            words += [0] * (length - needed)
        return length


def _sequence_tasks(chunks: list[_Chunk]) -> list[int]:
    return [word for chunk in chunks for word in (chunk.first_row, chunk.end_row, 0, 0)]


def _attention_tasks(kind: AttentionTasks, chunks: list[_Chunk]) -> list[int]:
    is_long, group, tile_queries, window = kind
    words: list[int] = []
    for first_row, end_row, position, is_split in chunks:
        if (end_row - first_row > SHORT_CHUNK_ROWS) != is_long:
            continue
        offset, end = position - first_row, end_row * group
        # The last queries see the most, so they start first.
        for first in reversed(range(first_row * group, end, tile_queries)):
            hidden = max(0, first // group + offset + 1 - window) if window else 0
            spans = hidden // SPAN_TOKENS, ((end - 1) // group + offset) // SPAN_TOKENS + 1
            if is_split:
                for span in range(*spans):
                    words += first, end, span, span + 1
            else:
                words += first, end, *spans
            end = first
    return words


class Head:
    """One slice of a step's logit rows, with their draws."""

    def __init__(self, rows: Sequence[int], draws: Sequence[Draw], width: int) -> None:
        data = bytearray(4 * _HEADER_WORDS + _DRAW.size * len(rows))
        struct.pack_into("i", data, 0, len(rows))
        self._starts = [0]  # of each draw's result
        for index, (row, draw) in enumerate(zip(rows, draws or [Draw()] * len(rows), strict=True)):
            temperature, top_k, top_p, min_p, key, wanted, given, limit, edits = draw
            size = width if limit is None else min(width, limit)
            is_valid = 0 <= temperature <= 1e30 and top_k >= 0 and 0 <= top_p <= 1
            _require(is_valid and 0 <= min_p <= 1, "a sampling setting is out of range")
            _require((wanted or 0) >= 0, "the count of log-probabilities is negative")
            _require(0 <= (given or 0) < size, "a token is out of range")
            _DRAW.pack_into(
                data,
                4 * _HEADER_WORDS + _DRAW.size * index,
                *(top_p, key, row, self._starts[-1], temperature, min_p, top_k, size),
                -1 if wanted is None else min(wanted, size),
                -1 if given is None else given,
                _add_edits(data, edits, size) if edits else 0,
            )
            self._starts.append(self._starts[-1] + 3 + 2 * min(wanted or 0, size))
        self.words: Words = np.frombuffer(data, np.int32)
        self.result_words = self._starts.pop() if draws else 0
        del self._starts[len(draws) :]

    def samples(self, results: Words) -> list[Sample]:
        ints, floats, samples = results.tolist(), results.view(np.float32).tolist(), []
        for at in self._starts:
            top = [(ints[i], floats[i + 1]) for i in range(at + 3, at + 3 + 2 * ints[at + 2], 2)]
            samples.append(Sample(ints[at], floats[at + 1], top))
        return samples


def _add_edits(data: bytearray, edits: LogitEdits, vocab_size: int) -> int:
    """Appends the edits and their arrays, and returns the word at which the edits start."""

    def add(items: NDArray[np.generic], floats: NDArray[np.generic] | None = None) -> list[int]:
        place = [len(data) // 4, len(items)]
        data.extend(items.astype(np.int32, copy=False).tobytes())
        if floats is not None:
            _require(len(floats) == len(items), "each id needs a bias or a count")
            data.extend(floats.astype(np.float32, copy=False).tobytes())
        return place

    mask = edits.mask.tobytes()
    _require(not mask or 8 * len(mask) >= vocab_size, "the mask is too short")
    places = add(edits.bias_ids, edits.biases) + add(edits.seen_ids, edits.seen_counts)
    places += add(np.frombuffer(mask + bytes(-len(mask) % 4), np.int32))
    places += add(edits.banned_ids) + add(edits.early_end_ids)
    penalties = edits.repetition_penalty, edits.frequency_penalty, edits.presence_penalty
    data += _EDITS.pack(*penalties, *places)
    return (len(data) - _EDITS.size) // 4
