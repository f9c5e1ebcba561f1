"""Qwen3: Llama with a norm on each head's query and key. Qwen3-MoE has experts for its MLP.

Qwen3-VL's text models are the same two.
"""

from collections.abc import Sequence
from dataclasses import replace

from firstword.checkpoint.settings import Settings
from firstword.checkpoint.tensor_rules import Unstack, halves
from firstword.models.decoder import Decoder
from firstword.models.layers import Layer
from firstword.models.parts import Parts
from firstword.models.qwen2 import late_windows
from firstword.models.rope import read_rope, with_image_axes


def build(config: Settings) -> Decoder:
    parts = Parts(config.with_defaults(head_dim=128))
    return _decoder(parts, late_windows(parts), [parts.mlp(layer) for layer in parts.layers])


def build_moe(config: Settings) -> Decoder:
    parts = Parts(config)
    normalize = config.flag("norm_topk_prob", False)
    mlps = [
        parts.experts(
            f"model.layers.{layer}.mlp", config.size("moe_intermediate_size"), normalize=normalize
        )
        if has_experts(config, layer)
        else parts.mlp(layer)
        for layer in parts.layers
    ]
    window = parts.window() if config.flag("use_sliding_window", False) else 0
    return _decoder(parts, [window] * len(parts.layers), mlps)


def build_vl(config: Settings) -> Decoder:
    return build(config.with_defaults(rope_theta=5e5))


def build_vl_moe(config: Settings) -> Decoder:
    decoder = build_moe(config.with_defaults(rope_theta=5e5).with_values(norm_topk_prob=True))
    # The published checkpoints hold their experts as [input, output], and re-saved ones may not.
    width, inner = config.size("hidden_size"), config.size("moe_intermediate_size")
    shapes = {"gate_up_proj": (width, 2 * inner), "down_proj": (inner, width)}
    rules = [
        Unstack(rf"experts\.{name}$", f"experts.{{}}.{name}.weight", None if a == b else (a, b))
        for name, (a, b) in shapes.items()
    ]
    return replace(decoder, rules=(*rules, halves("gate_up_proj", inner, "gate_proj", "up_proj")))


def has_experts(config: Settings, layer: int) -> bool:
    dense = config.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        config.refuse("mlp_only_layers must be a list.")
    return layer not in dense and (layer + 1) % config.size("decoder_sparse_step", 1) == 0


def _decoder(parts: Parts, windows: Sequence[int], mlps: Sequence[Layer]) -> Decoder:
    rope = read_rope(parts.config, parts.head_dim, parts.context)
    rope = with_image_axes(rope, parts.config, usual=(24, 20, 20))
    attentions = [parts.attention(i, rope, windows[i], normed=True) for i in parts.layers]
    return parts.decoder([parts.block(i, attentions[i], mlps[i]) for i in parts.layers])
