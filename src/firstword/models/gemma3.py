"""Gemma 3: five sliding-window layers to one full layer, and norms before and after each part."""

import math
from collections.abc import Sequence
from dataclasses import replace

from firstword.checkpoint.settings import Settings
from firstword.models.decoder import Decoder
from firstword.models.layers import Chain, Layer, Residual, Scale
from firstword.models.parts import FULL, SLIDING, Parts
from firstword.models.rope import read_rope

IMAGE_ROWS = 256
_DEFAULTS = {  # the multimodal checkpoints leave these out
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


def build(config: Settings) -> Decoder:
    config = config.with_defaults(sliding_window=4096)
    # EmbeddingGemma looks both ways, and its window is centred on the query.
    if both_ways := config.flag("use_bidirectional_attention", False):
        window = config.size("sliding_window") // 2 + 1
        config = config.with_values(sliding_window=window, use_bidirectional_attention=False)
    config = with_gemma_defaults(config)
    parts, period = Parts(config, plus_one=True), config.size("sliding_window_pattern", 6)
    usual = [SLIDING if (layer + 1) % period else FULL for layer in parts.layers]
    kinds = config.listed("layer_types", usual, (FULL, SLIDING))
    by_kind = config.section("rope_parameters")
    full = config.section("rope_scaling") if config.get("rope_scaling") else by_kind.section(FULL)
    sliding = config.with_values(rope_theta=config.get("rope_local_base_freq"))
    ropes = {
        FULL: read_rope(config.with_defaults(rope_theta=1e6), parts.head_dim, parts.context, full),
        SLIDING: read_rope(sliding, parts.head_dim, parts.context, by_kind.section(SLIDING)),
    }
    scale = 1 / math.sqrt(config.number("query_pre_attn_scalar", 256))
    image_rows = IMAGE_ROWS if config.get("image_vectors") and not both_ways else 0

    def block(layer: int) -> Chain:
        window = parts.window() if kinds[layer] == SLIDING else 0
        attention = parts.attention(layer, ropes[kinds[layer]], window, normed=True)
        mlp = Chain(parts.norm(f"model.layers.{layer}.pre_feedforward_layernorm"), parts.mlp(layer))
        cache = replace(attention.cache, bidirectional=both_ways, image_rows=image_rows)
        return gemma_block(parts, layer, replace(attention, scale=scale, cache=cache), mlp)

    return gemma_decoder(parts, [block(layer) for layer in parts.layers])


def with_gemma_defaults(config: Settings) -> Settings:
    if config.get("use_bidirectional_attention") in (True, "all"):
        config.refuse("bidirectional attention is not supported in this family.")
    activation = config.get("hidden_activation", "gelu_pytorch_tanh")
    return config.with_defaults(**_DEFAULTS).with_values(hidden_act=activation)


def gemma_block(parts: Parts, layer: int, attention: Layer, mlp: Layer) -> Chain:
    def norm(part: str) -> Layer:
        return parts.norm(f"model.layers.{layer}.{part}_layernorm")

    return Chain(
        Residual(norm("input"), attention, norm("post_attention")),
        Residual(mlp, norm("post_feedforward")),
    )


def gemma_decoder(parts: Parts, blocks: Sequence[Layer]) -> Decoder:
    key = "final_logit_softcapping"
    return replace(
        parts.decoder(blocks),
        on_embedding=Scale(math.sqrt(parts.width)),
        soft_cap=parts.config.number(key) if parts.config.get(key) else None,
    )
