"""Granite: Llama with constant factors on embeddings, scores, residuals and logits."""

from dataclasses import replace

from firstword.models.decoder import Decoder
from firstword.models.layers import Chain, Scale
from firstword.models.parts import Parts
from firstword.models.rope import read_rope
from firstword.models.settings import Settings


def build(config: Settings) -> Decoder:
    parts = Parts(config)
    rope = read_rope(config, parts.head_dim, parts.context)
    scale = config.number("attention_multiplier", 1)
    residual = Scale(config.number("residual_multiplier", 1))

    def block(layer: int) -> Chain:
        attention = replace(parts.attention(layer, rope), scale=scale)
        return parts.block(layer, Chain(attention, residual), Chain(parts.mlp(layer), residual))

    decoder = parts.decoder([block(layer) for layer in parts.layers])
    return replace(
        decoder,
        on_embedding=Scale(config.number("embedding_multiplier", 1)),
        final_norm=Chain(decoder.final_norm, Scale(1 / config.number("logits_scaling", 1))),
    )
