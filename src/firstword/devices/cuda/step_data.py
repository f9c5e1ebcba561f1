"""Checks a step, and lays it out as the words that the kernels read. arguments.cuh has the structs.

The kernels take every count and block table from here, so one captured graph serves many steps.
"""

import struct
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from firstword.devices.cuda.structs import capacity, packer
from firstword.devices.cuda.tiles import SPAN_TOKENS, AttentionKind
from firstword.graph.graph import Graph
from firstword.graph.ops.attention import Attention
from firstword.graph.ops.rows import Embed, EmbedIndex
from firstword.step import CacheGroup, Draw, LogitEdits, Sample, StepPlan, blocks_for

Words = NDArray[np.int32]

# A chunk with more rows than this takes attention's large tiles.
_SHORT_CHUNK_ROWS = 8
# If the short chunks' rows see at most so many spans together, each query gets a block.
_FEW_SPANS = 12
# A chunk with at most so many rows is split: each of its spans goes to another block, as in
# FlashDecoding. Each row then leaves a partial result for each span, which MergeSpans joins. A step
# has room for PARTIALS of those, and the chunks that come after that are not split.
_SPLIT_CHUNK_ROWS = 256
PARTIALS = 4096

_HEADER_WORDS = 2 + 2 * capacity("StepHeader", "lists")
_ROW_WORDS = packer("StepRow").size // 4
_DRAW, _EDITS = packer("Draw"), packer("Edits")
_MOST_POSITIONS = 1 << 24


class AttentionTasks(NamedTuple):
    """Describes a list of tasks, which all layers of one shape share."""

    kind: AttentionKind
    group: int  # the query heads of a KV head
    tile_queries: int
    window: int
    bidirectional: bool
    sees_images: bool


TaskList = AttentionTasks | None  # None has a task for each sequence


_Chunk = tuple[int, int, int, bool]  # its first and end row, its first position, and if it is split


class Body(NamedTuple):
    words: Words
    attention: tuple[AttentionKind, ...]  # the kinds of kernel that it needs


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _limit(graph: Graph, index: EmbedIndex) -> int:
    """The first value of an index that one of the graph's tables has no entry for."""
    sizes = [op.table.rows for op, _ in graph.calls_of(Embed) if op.index == index]
    if index == "position":
        biases = filter(None, (op.distance_biases for op, _ in graph.calls_of(Attention)))
        sizes += [each.taps // 2 + 1 for each in biases]
    return min(sizes, default=1 << 31)


class BodyEncoder:
    def __init__(
        self, graph: Graph, groups: Sequence[CacheGroup], lists: list[TaskList], step_rows: int
    ) -> None:
        self._groups, self._lists, self._step_rows = groups, lists, step_rows
        self._tokens, self._token_types = _limit(graph, "token"), _limit(graph, "token_type")
        self._positions = min(_limit(graph, "position"), _MOST_POSITIONS)
        # MergeSpans knows only causal attention, and an encoder's step has blocks enough.
        is_encoder = any(tasks and tasks.bidirectional for tasks in lists)
        self._split_chunk_rows = 0 if is_encoder else _SPLIT_CHUNK_ROWS

    def encode(self, plan: StepPlan) -> Body:
        """Checks and lays out a step. The GPU waits for this, so checks take all rows at once."""
        tokens, positions, offsets = plan.tokens, plan.positions, plan.row_offsets
        self._check(plan)
        rows = len(tokens)
        types, adapters = plan.token_types or [0] * rows, plan.adapters or [0] * rows
        ahead = plan.rows_ahead or [0] * rows
        ends = [positions[end - 1] + 1 for end in offsets[1:]]
        lengths = [blocks_for(end) + 1 for end in ends]  # a state's table needs two entries
        tables = self._tables(plan, lengths)
        records: list[int] = []
        short: list[_Chunk] = []
        long: list[_Chunk] = []
        at, partials, short_spans = _HEADER_WORDS + _ROW_WORDS * rows, 0, 0
        group_words = sum(lengths)
        for (first, end), stop, length in zip(pairwise(offsets), ends, lengths, strict=True):
            count, spans = end - first, (stop - 1) // SPAN_TOKENS + 1
            has_room = count <= self._split_chunk_rows and partials + count * spans <= PARTIALS
            is_split = has_room and spans > 1 and not (plan.rows_ahead and any(ahead[first:end]))
            for row in range(first, end):
                if (position := positions[row]) != stop - end + row:
                    raise ValueError("a sequence's positions are not consecutive")
                first_partial = partials if is_split else -1
                records += tokens[row], position, at, group_words, first_partial, first
                records += types[row], stop, adapters[row], ahead[row]
                partials += spans * is_split
            is_short = count <= _SHORT_CHUNK_ROWS
            (short if is_short else long).append((first, end, stop - count, is_split))
            short_spans += count * spans * is_short
            at += length

        chunks: dict[AttentionKind, list[_Chunk]] = {"long": long} if long else {}
        if short:
            chunks["single" if short_spans <= _FEW_SPANS else "short"] = short

        header = [rows, 0]
        tasks: list[int] = []
        tasks_at = _HEADER_WORDS + len(records) + sum(map(len, tables))
        for wanted in self._lists:
            listed = (
                _attention_tasks(wanted, chunks.get(wanted.kind, []), ahead)
                if wanted
                else _sequence_tasks(plan)
            )
            header += tasks_at + len(tasks), len(listed) // 4
            tasks += listed
        header += [0] * (_HEADER_WORDS - len(header))
        words = np.concatenate([_as_words(header + records), *tables, _as_words(tasks)])
        return Body(words, tuple(chunks))

    def _check(self, plan: StepPlan) -> None:
        tokens, positions, offsets = plan.tokens, plan.positions, list(plan.row_offsets)
        rows = len(tokens)
        _require(0 < rows <= self._step_rows, "the step has no rows or too many")
        _require(len(positions) == rows, "each token needs a position")
        _require(_all_below(tokens, self._tokens), "a token is out of range")
        _require(_all_below(positions, self._positions), "a position is out of range")
        _require(len(plan.token_types) in (0, rows), "each token needs a type")
        _require(_all_below(plan.token_types, self._token_types), "a token type is out of range")
        _require(len(plan.adapters) in (0, rows), "each token needs an adapter")
        _require(_all_below(plan.adapters, 1 << 24), "an adapter is out of range")
        _require(_all_below(plan.logit_rows, rows), "a logit row is out of range")
        _require(offsets[:1] + offsets[-1:] == [0, rows], "the offsets do not cover the step")
        _require(offsets == sorted(set(offsets)), "a sequence has no rows")
        _require(len(plan.rows_ahead) in (0, rows), "each token needs a count of rows ahead")
        for first, end in pairwise(offsets if plan.rows_ahead else ()):
            last_seen = [row + plan.rows_ahead[row] for row in range(first, end)]
            _require(min(plan.rows_ahead[first:end]) >= 0, "a count of rows ahead is negative")
            _require(last_seen == sorted(last_seen), "a row sees less far than the one before it")
            _require(last_seen[-1] < end, "a row sees past its step")

    def _tables(self, plan: StepPlan, lengths: list[int]) -> list[Words]:
        """Gives each cache group's tables, which are padded to these lengths."""
        by_group = []
        for group, tables in zip(self._groups, plan.tables, strict=True):
            entries: list[int] = []
            for table, length in zip(tables, lengths, strict=True):
                entries += table[: 2 if group.kind == "state" else length - 1]
                entries += [0] * (length - 2) if group.kind == "state" else (0,)
            _require(len(entries) == sum(lengths), "a block table is too short")
            by_group.append(words := _as_words(entries))
            _require(words.view(np.uint32).max() < group.num_blocks, "a block is out of range")
        return by_group


def _all_below(values: Sequence[int], limit: int) -> bool:
    return not values or (min(values) >= 0 and max(values) < limit)


def _as_words(values: list[int]) -> Words:
    return np.frombuffer(struct.pack(f"{len(values)}i", *values), np.int32)


def _sequence_tasks(plan: StepPlan) -> list[int]:
    return [word for rows in pairwise(plan.row_offsets) for word in (*rows, 0, 0)]


def _attention_tasks(
    wanted: AttentionTasks, chunks: list[_Chunk], ahead: Sequence[int]
) -> list[int]:
    _, group, tile_queries, window, bidirectional, sees_images = wanted
    words: list[int] = []
    for first_row, end_row, position, is_split in chunks:
        start, end, offset = first_row * group, end_row * group, position - first_row
        while end > start:  # the last queries see the most, so they go first
            first = end - 1 - (end - 1 - start) % tile_queries
            hidden = max(0, first // group + offset + 1 - window) if window else 0
            last_row = (end - 1) // group  # the last that any of these queries sees
            if bidirectional:
                last_row = min(end_row, last_row + (window or end_row)) - 1
            elif sees_images:
                last_row += ahead[last_row]
            spans = hidden // SPAN_TOKENS, (last_row + offset) // SPAN_TOKENS + 1
            if is_split:
                for span in range(*spans):
                    words += first, end, span, span + 1
            else:
                words += first, end, *spans
            end = first
    return words


class Head:
    """One slice of a step's logit rows, with their draws."""

    def __init__(
        self, rows: Sequence[int], draws: Sequence[Draw], width: int, plan: StepPlan
    ) -> None:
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
                plan.row_offsets[bisect_right(plan.row_offsets, row)],
                plan.adapters[row] if plan.adapters else 0,
                0,
            )
            self._starts.append(self._starts[-1] + 3 + 2 * min(wanted or 0, size))
        self.words: Words = np.frombuffer(data, np.int32)
        self.result_words = self._starts.pop() if draws else 0
        del self._starts[len(draws) :]

    def samples(self, results: Words) -> list[Sample]:
        ints, floats, samples = results.tolist(), results.view(np.float32).tolist(), []
        for at in self._starts:
            end = at + 3 + 2 * ints[at + 2]
            top = (
                list(zip(ints[at + 3 : end : 2], floats[at + 4 : end : 2], strict=True))
                if ints[at + 2]
                else []
            )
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
