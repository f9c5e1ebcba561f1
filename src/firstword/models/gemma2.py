"""Gemma 2: Gemma 3's blocks, with a window in every other layer and a cap on attention's scores."""

import math
from dataclasses import replace

from firstword.checkpoint.settings import Settings
from firstword.models.decoder import Decoder
from firstword.models.gemma3 import gemma_block, gemma_decoder, with_gemma_defaults
from firstword.models.layers import Chain
from firstword.models.parts import Parts
from firstword.models.rope import read_rope

_DEFAULTS = {
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
}


def build(config: Settings) -> Decoder:
    config = with_gemma_defaults(config.with_defaults(**_DEFAULTS))
    parts = Parts(config, plus_one=True)
    rope = read_rope(config, parts.head_dim, parts.context)
    windows = parts.windows(lambda layer: layer % 2 == 0)
    scale = 1 / math.sqrt(config.number("query_pre_attn_scalar", 256))
    cap = config.number("attn_logit_softcapping") if config.get("attn_logit_softcapping") else 0

    def block(layer: int) -> Chain:
        attention = replace(parts.attention(layer, rope, windows[layer]), scale=scale, soft_cap=cap)
        mlp = Chain(parts.norm(f"model.layers.{layer}.pre_feedforward_layernorm"), parts.mlp(layer))
        return gemma_block(parts, layer, attention, mlp)

    return gemma_decoder(parts, [block(layer) for layer in parts.layers])
