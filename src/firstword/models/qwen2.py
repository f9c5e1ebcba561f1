"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from dataclasses import replace

from firstword.checkpoint.settings import Settings
from firstword.models.decoder import Decoder
from firstword.models.layers import Layer, Linear
from firstword.models.parts import Parts
from firstword.models.rope import read_rope


def build(config: Settings) -> Decoder:
    parts = Parts(config.with_values(attention_bias=True))
    rope, windows = read_rope(config, parts.head_dim, parts.context), late_windows(parts)

    def block(layer: int) -> Layer:
        attention = parts.attention(layer, rope, windows[layer])
        attention = replace(attention, out=Linear(attention.out.weight))
        return parts.block(layer, attention, parts.mlp(layer))

    return parts.decoder([block(layer) for layer in parts.layers])


def late_windows(parts: Parts) -> list[int]:
    """Gives each layer's sliding window. The published configs name one, but switch it off."""
    if not parts.config.flag("use_sliding_window", False):
        return [0] * len(parts.layers)
    first = parts.config.count("max_window_layers", 28)
    return parts.windows(lambda layer: layer >= first)
