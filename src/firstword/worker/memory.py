"""Shares memory out among weights, scratch and the KV pool, before any of it is touched."""

import logging
from dataclasses import dataclass

from firstword.config import EngineOptions
from firstword.errors import ModelError, OptionError
from firstword.hardware import format_bytes
from firstword.step import BLOCK_TOKENS

log = logging.getLogger("firstword")

# For requests in flight, the tokenizer, and huge pages that are only partly used.
_HEADROOM_BYTES = 192 << 20
_POOL_SHARE = 0.8
_MAX_BLOCKS = 1 << 22


@dataclass(frozen=True)
class PoolSize:
    blocks: int
    max_context: int


def require_room(model: str, weight_bytes: int, available: int, weight_format: str) -> None:
    if weight_bytes + _HEADROOM_BYTES > available:
        smaller = {"full": "--weights q8 or ", "q4": ""}.get(weight_format, "--weights q4 or ")
        raise ModelError(
            f"{model} needs {format_bytes(weight_bytes)} of memory for its weights, but only "
            f"{format_bytes(max(0, available - _HEADROOM_BYTES))} is available for them. "
            f"Try {smaller}a smaller model."
        )


def size_pool(
    model: str, options: EngineOptions, model_context: int, block_bytes: int, left: int
) -> PoolSize:
    """`left` is the memory that weights and scratch leave."""
    asked = options.kv_memory
    if asked is None:
        blocks = max(1, int((left - _HEADROOM_BYTES) * _POOL_SHARE) // block_bytes)
    else:
        blocks = (
            -(-asked.amount // BLOCK_TOKENS) if asked.in_tokens else asked.amount // block_bytes
        )
        if blocks == 0:
            raise OptionError(
                f"kv-memory must hold at least {BLOCK_TOKENS} tokens, which take "
                f"{format_bytes(block_bytes)}."
            )
        if blocks * block_bytes > left:
            raise OptionError(
                f"kv-memory asks for {format_bytes(blocks * block_bytes)}, but the weights leave "
                f"{format_bytes(left)}. Lower it."
            )
    blocks = min(blocks, _MAX_BLOCKS)
    capacity = blocks * BLOCK_TOKENS
    context = options.max_context or model_context
    if context > model_context:
        raise OptionError(f"max-context is {context}, but the model's limit is {model_context}.")
    if context > capacity:
        log.warning(
            "The KV pool of %s holds %d tokens, so its context limit is %d, not %d. "
            "More --kv-memory would raise it.",
            *(model, capacity, capacity, context),
        )
    return PoolSize(blocks, min(context, capacity))
