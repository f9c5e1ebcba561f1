"""Mistral: Llama, perhaps with a sliding window. Mixtral has experts for its MLP."""

from collections.abc import Sequence

from firstword.checkpoint.settings import Settings
from firstword.models.decoder import Decoder
from firstword.models.layers import Layer
from firstword.models.parts import Parts
from firstword.models.rope import read_rope


def build(config: Settings) -> Decoder:
    parts = Parts(config.with_defaults(sliding_window=4096, num_key_value_heads=8))
    return _decoder(parts, [parts.mlp(i) for i in parts.layers])


def build_mixtral(config: Settings) -> Decoder:
    parts = Parts(config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, num_key_value_heads=8))
    inner = config.size("intermediate_size")
    return _decoder(parts, [parts.experts(f"model.layers.{i}.mlp", inner) for i in parts.layers])


def _decoder(parts: Parts, mlps: Sequence[Layer]) -> Decoder:
    rope, window = read_rope(parts.config, parts.head_dim, parts.context), parts.window()
    blocks = [parts.block(i, parts.attention(i, rope, window), mlps[i]) for i in parts.layers]
    return parts.decoder(blocks)
