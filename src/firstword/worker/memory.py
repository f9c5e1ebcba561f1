"""Shares memory out among weights, scratch and the KV pool, before any of it is touched."""

import logging
from dataclasses import dataclass

from firstword.config import EngineOptions
from firstword.errors import ModelError, OptionError
from firstword.hardware import format_bytes
from firstword.ops.pages import block_stride, by_reach, slot_bytes
from firstword.ops.tracer import Trace
from firstword.step import BLOCK_TOKENS, Pools, blocks_for, window_blocks_held

log = logging.getLogger("firstword")

# For requests in flight, the tokenizer, and huge pages that are only partly used.
_HEADROOM_BYTES = 192 << 20
_POOL_SHARE = 0.8
_MAX_BLOCKS = 1 << 22
_LEAST_SLOTS, _SOME_SLOTS = 2, 8


@dataclass(frozen=True)
class Appetite:
    """What a model's sequences take, in bytes."""

    block: int
    window_block: int
    slot: int
    window: int  # in tokens

    @classmethod
    def of(cls, traced: Trace) -> "Appetite":
        full, windowed = by_reach(traced.caches)
        window = max((cache.window for cache in windowed), default=0)
        return cls(
            block_stride(full), block_stride(windowed), slot_bytes(traced.recurrences), window
        )

    def bytes_of(self, pools: Pools) -> int:
        blocks = pools.blocks * self.block + pools.window_blocks * self.window_block
        return blocks + pools.slots * self.slot

    def for_tokens(self, tokens: int) -> Pools:
        """Recurrent states get as much memory again."""
        blocks = min(blocks_for(tokens), _MAX_BLOCKS)
        slots = self.slot and max(_SOME_SLOTS, blocks * self.block // self.slot)
        return Pools(blocks, self.window, blocks if self.window else 0, slots)

    def for_bytes(self, size: int, context: int) -> Pools:
        """Windows or states get half. They yield to one whole context, down to one sequence's."""
        # Without layers that keep every position, blocks still need their bookkeeping.
        block, side = self.block or 512, self.window_block or self.slot
        if not side:
            return Pools(min(size // block, _MAX_BLOCKS))
        even = size // (block + side)  # more would never be used
        least = _LEAST_SLOTS if self.slot else min(even, window_blocks_held(self.window))
        count = min(size // 2 if self.block else size, size - blocks_for(context) * block) // side
        count = max(least, min(count, even, _MAX_BLOCKS))
        blocks = min(max(0, size - count * side) // block, _MAX_BLOCKS)
        if self.slot:
            return Pools(blocks, slots=count)
        whole = count >= window_blocks_held(self.window)
        return Pools(blocks if whole else count, self.window, count)


def room_for_pools(left: int) -> int:
    return int((left - _HEADROOM_BYTES) * _POOL_SHARE)


def require_room(model: str, weight_bytes: int, available: int, weight_format: str) -> None:
    if weight_bytes + _HEADROOM_BYTES > available:
        smaller = {"full": "--weights q8 or ", "q4": ""}.get(weight_format, "--weights q4 or ")
        raise ModelError(
            f"{model} needs {format_bytes(weight_bytes)} of memory for its weights, but only "
            f"{format_bytes(max(0, available - _HEADROOM_BYTES))} is available for them. "
            f"Try {smaller}a smaller model."
        )


def size_pools(
    model: str, options: EngineOptions, model_context: int, appetite: Appetite, left: int
) -> tuple[Pools, int]:
    """Also gives the context limit. `left` is the memory that weights and scratch leave."""
    asked, context = options.kv_memory, options.max_context or model_context
    if context > model_context:
        raise OptionError(f"max-context is {context}, but the model's limit is {model_context}.")
    least = appetite.block + appetite.window_block + _LEAST_SLOTS * appetite.slot + 512
    if asked is None:
        pools = appetite.for_bytes(max(least, room_for_pools(left)), context)
    elif asked.in_tokens:
        pools = appetite.for_tokens(asked.amount)
    else:
        pools = appetite.for_bytes(asked.amount, context)
    if pools.blocks == 0:
        raise OptionError(
            f"kv-memory must hold at least {BLOCK_TOKENS} tokens, which take {format_bytes(least)}."
        )
    if asked and appetite.bytes_of(pools) > left:
        raise OptionError(
            f"kv-memory asks for {format_bytes(appetite.bytes_of(pools))}, but the weights leave "
            f"{format_bytes(left)}. Lower it."
        )
    capacity = pools.blocks * BLOCK_TOKENS
    if context > capacity:
        log.warning(
            "The KV pool of %s holds %d tokens, so its context limit is %d, not %d. "
            "More --kv-memory would raise it.",
            *(model, capacity, capacity, context),
        )
    return pools, min(context, capacity)
