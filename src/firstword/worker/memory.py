"""Divides memory among weights, scratch and the cache groups, before any of it is touched."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from firstword.config import EngineOptions
from firstword.errors import ModelError, OptionError
from firstword.hardware import format_bytes
from firstword.step import BLOCK_TOKENS, CacheGroup, blocks_for, window_blocks_held

log = logging.getLogger("firstword")

# This is left for requests in flight, the tokenizer, and huge pages that are only partly used.
_HEADROOM_BYTES = 192 << 20
_POOL_SHARE = 0.8
_SHARE_AMONG_MODELS = 1 / 3  # one context's default limit, where models share the memory
_MAX_BLOCKS = 1 << 22
_LEAST_STATES = 2  # a sequence that starts from a snapshot reads one state and writes another
_SOME_STATES = 8  # the fewest for a pool whose size is given in tokens
# A pool on a GPU takes its memory at once, so by default a small model's stops at this many tokens.
_MOST_GPU_TOKENS = 1 << 20


def room_for_pools(left: int) -> int:
    """How many of the bytes that weights and scratch leave may go to pools of the default size."""
    return int((left - _HEADROOM_BYTES) * _POOL_SHARE)


def require_room(model: str, needed: int, available: int, options: EngineOptions) -> None:
    if needed + _HEADROOM_BYTES <= available:
        return
    smaller = {"full": "--weights q8 or ", "q4": ""}.get(options.weights, "--weights q4 or ")
    memory, remedy = "memory", f"Try {smaller}a smaller model."
    if options.gpu_index is not None:
        memory = f"memory on cuda:{options.gpu_index}"
        remedy += (
            " --pipeline-parallel divides it among GPUs. If another model is on this GPU, close it"
            " or give it less --kv-memory."
        )
    raise ModelError(
        f"{model} needs {format_bytes(needed)} of {memory} for its weights and buffers, but only "
        f"{format_bytes(max(0, available - _HEADROOM_BYTES))} is available. {remedy}"
    )


def blocks_for_one_sequence(group: CacheGroup, tokens: int, step_rows: int) -> int:
    """The most blocks of the group that a sequence of this length holds at a time."""
    if group.kind == "state":
        return _LEAST_STATES
    if group.kind == "window":
        return min(blocks_for(tokens), window_blocks_held(group.window, step_rows))
    return blocks_for(tokens)


def _sequence_bytes(groups: Sequence[CacheGroup], tokens: int, step_rows: int) -> int:
    return sum(g.block_bytes * blocks_for_one_sequence(g, tokens, step_rows) for g in groups)


def size_groups(
    groups: Sequence[CacheGroup],
    options: EngineOptions,
    *,
    model: str,
    model_context: int,
    step_rows: int,
    left: int,
    has_company: bool = False,
) -> tuple[list[CacheGroup], int]:
    """Gives each group its number of blocks, and returns them with the context limit.

    `left` is the memory that the weights and the scratch leave. A model `has_company` on a server
    of several. There its one whole context is reserved, so by default that gets only a share.
    """
    asked, context = options.kv_memory, options.max_context or model_context
    if context > model_context:
        raise OptionError(f"max-context is {context}, but the model's limit is {model_context}.")
    least = _sequence_bytes(groups, BLOCK_TOKENS, step_rows)
    capacity = context
    if asked and asked.in_tokens:
        counts = _counts_for_tokens(groups, asked.amount)
        capacity = min(capacity, blocks_for(asked.amount) * BLOCK_TOKENS)
    else:
        size = asked.amount if asked else max(least, room_for_pools(left))
        if not asked and options.gpu_index is not None:
            plenty = _counts_for_tokens(groups, max(_MOST_GPU_TOKENS, context))
            size = min(size, sum(n * g.block_bytes for n, g in zip(plenty, groups, strict=True)))
        if size < least:
            raise OptionError(
                f"kv-memory must hold at least {BLOCK_TOKENS} tokens, "
                f"which take {format_bytes(least)}."
            )
        if has_company and not asked:
            own = max(least, int(room_for_pools(left) * _SHARE_AMONG_MODELS))
            if options.max_context:
                own = max(own, _sequence_bytes(groups, context, step_rows))
            lengths = range(BLOCK_TOKENS, context + BLOCK_TOKENS, BLOCK_TOKENS)
            fitting = bisect_right(
                lengths, own, key=lambda n: _sequence_bytes(groups, n, step_rows)
            )
            capacity = min(capacity, fitting * BLOCK_TOKENS)
            if options.gpu_index is not None:
                size = min(size, own)
        counts = _counts_for_bytes(groups, size, capacity, step_rows)
    sized = [
        replace(group, num_blocks=min(count, _MAX_BLOCKS))
        for group, count in zip(groups, counts, strict=True)
    ]
    if options.gpu_index is not None:  # the driver needs memory for each graph that it captures
        left -= _HEADROOM_BYTES
    if asked and (total := sum(group.nbytes for group in sized)) > left:
        raise OptionError(
            f"kv-memory asks for {format_bytes(total)}, but the weights leave "
            f"{format_bytes(left)}. Lower it."
        )
    for group in sized:
        if group.num_blocks < blocks_for_one_sequence(group, capacity, step_rows):
            capacity = group.num_blocks * BLOCK_TOKENS
    if capacity < context:
        log.warning(
            "The KV pool of %s holds %d tokens, so its context limit is %d, not %d. "
            "More %s would raise it.",
            *(model, capacity, capacity, context),
            "--max-context"
            if has_company and not (asked or options.max_context)
            else "--kv-memory",
        )
    return sized, capacity


def _counts_for_tokens(groups: Sequence[CacheGroup], tokens: int) -> list[int]:
    """Every KV group holds that many tokens, and recurrent states get as much memory again."""
    blocks = min(blocks_for(tokens), _MAX_BLOCKS)
    kv_bytes = blocks * sum(group.block_bytes for group in groups if group.kind != "state")
    return [
        max(_SOME_STATES, kv_bytes // group.block_bytes) if group.kind == "state" else blocks
        for group in groups
    ]


def _counts_for_bytes(
    groups: Sequence[CacheGroup], size: int, context: int, step_rows: int
) -> list[int]:
    """Windows and states share half of the memory, and the full group gets what they leave.

    They yield to the full group until it holds one whole context, but keep what one sequence
    needs. They never get more blocks than the full group, since those would not be used.
    """
    full_block_bytes = sum(group.block_bytes for group in groups if group.kind == "full")
    others = [group for group in groups if group.kind != "full"]
    if not others:
        return [size // group.block_bytes for group in groups]
    share = size
    if full_block_bytes:
        share = min(size // 2, size - blocks_for(context) * full_block_bytes)

    # This many blocks fit if every KV group gets the same number, and states only their least.
    state_bytes = sum(group.block_bytes for group in others if group.kind == "state")
    kv_block_bytes = sum(group.block_bytes for group in groups if group.kind != "state")
    even = max(0, size - _LEAST_STATES * state_bytes) // max(1, kv_block_bytes)
    least = {g: blocks_for_one_sequence(g, even * BLOCK_TOKENS, step_rows) for g in others}
    extra_bytes = max(0, share - sum(least[g] * g.block_bytes for g in others)) // len(others)
    counts: dict[CacheGroup, int] = {}
    for group in others:
        most = size // (kv_block_bytes + state_bytes) if group.kind == "state" else even
        affordable = least[group] + extra_bytes // group.block_bytes
        counts[group] = max(least[group], min(affordable, most))

    rest = size - sum(counts[group] * group.block_bytes for group in others)
    full_blocks = rest // max(1, full_block_bytes)
    for group in others:
        # A window pool that is too small to slide limits the context, and so the full group too.
        if group.kind == "window" and counts[group] < window_blocks_held(group.window, step_rows):
            full_blocks = min(full_blocks, counts[group])
    return [counts.get(group, full_blocks) for group in groups]
