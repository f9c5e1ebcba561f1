"""Qwen3: Llama with a norm on each head's query and key. Qwen3-MoE has experts for its MLP."""

from collections.abc import Sequence

from firstword.models.decoder import Decoder
from firstword.models.layers import Layer
from firstword.models.parts import Parts
from firstword.models.qwen2 import late_windows
from firstword.models.rope import read_rope
from firstword.models.settings import Settings


def build(config: Settings) -> Decoder:
    parts = Parts(config.with_defaults(head_dim=128))
    return _decoder(parts, late_windows(parts), [parts.mlp(layer) for layer in parts.layers])


def build_moe(config: Settings) -> Decoder:
    parts = Parts(config)
    dense, step = config.get("mlp_only_layers", []), config.size("decoder_sparse_step", 1)
    if not isinstance(dense, list):
        config.refuse("mlp_only_layers must be a list.")

    def mlp(layer: int) -> Layer:
        if layer in dense or (layer + 1) % step:
            return parts.mlp(layer)
        inner, normalize = (
            config.size("moe_intermediate_size"),
            config.flag("norm_topk_prob", False),
        )
        return parts.experts(f"model.layers.{layer}.mlp", inner, normalize)

    window = parts.window() if config.flag("use_sliding_window", False) else 0
    return _decoder(parts, [window] * len(parts.layers), [mlp(layer) for layer in parts.layers])


def _decoder(parts: Parts, windows: Sequence[int], mlps: Sequence[Layer]) -> Decoder:
    rope = read_rope(parts.config, parts.head_dim, parts.context)
    attentions = [parts.attention(i, rope, windows[i], normed=True) for i in parts.layers]
    return parts.decoder([parts.block(i, attentions[i], mlps[i]) for i in parts.layers])
