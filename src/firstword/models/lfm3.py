"""LFM3: LFM2 with sliding-window layers too, a gate on each head, and norms after each part."""

from dataclasses import dataclass, replace

from firstword.checkpoint.settings import Settings
from firstword.checkpoint.tensor_rules import Rename
from firstword.graph.ops.base import Value
from firstword.graph.ops.columns import Repeat
from firstword.graph.tracer import Ops
from firstword.models.decoder import Decoder
from firstword.models.layers import Attention, Chain, Layer, Linear
from firstword.models.lfm2 import CONV, RENAMED, lfm_parts, short_convolution
from firstword.models.parts import FULL, SLIDING
from firstword.models.rope import read_rope

_DEFAULTS = {
    "head_dim": 128,
    "num_key_value_heads": 4,
    "conv_L_cache": 7,
    "sliding_window": 256,
    "rope_parameters": {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    },
}


@dataclass(frozen=True)
class _GatedHeads:
    attention: Attention
    gates: Linear  # has an output for each head

    def __call__(self, ops: Ops, x: Value) -> Value:
        mixed = self.attention.attend(ops, x, self.attention.query(ops, x))
        gates = ops.apply(Repeat(self.attention.cache.head_dim), self.gates(ops, x))
        return self.attention.out(ops, ops.activate("sigmoid", gates, mixed))


def build(config: Settings) -> Decoder:
    parts = lfm_parts(config.with_defaults(**_DEFAULTS))
    config = parts.config
    usual = [(SLIDING if i else CONV, CONV, FULL, CONV)[i % 4] for i in parts.layers]
    kinds = config.listed("layer_types", usual, (FULL, SLIDING, CONV))
    ropes = {
        kind: read_rope(config, parts.head_dim, parts.context, _rope_section(config, kind))
        for kind in (FULL, SLIDING)
    }

    def mixer(layer: int) -> Layer:
        if kinds[layer] == CONV:
            return short_convolution(parts, layer)
        window = parts.window() if kinds[layer] == SLIDING else 0
        attention = parts.attention(layer, ropes[kinds[layer]], window, normed=True)
        if not config.flag("use_attention_gate", True):
            return attention
        name = f"model.layers.{layer}.self_attn.g_proj"
        return _GatedHeads(attention, parts.small_linear(name, parts.heads))

    def normed(part: Layer, name: str) -> Layer:
        return Chain(part, parts.norm(name)) if config.flag("use_sandwich_norm", True) else part

    blocks = [
        parts.block(
            i,
            normed(mixer(i), f"model.layers.{i}.post_operator_norm"),
            normed(parts.mlp(i), f"model.layers.{i}.post_ffn_norm"),
        )
        for i in parts.layers
    ]
    rules = *RENAMED, Rename(r"\.self_attn\.gate_proj\.", ".self_attn.g_proj.")
    return replace(parts.decoder(blocks), rules=rules)


def _rope_section(config: Settings, kind: str) -> Settings:
    """Published configs name the default RoPE type, but their partial RoPE is proportional.

    The slowest pairs of the whole head do not turn, and the others keep their frequencies.
    """
    section = config.section("rope_parameters").section(kind)
    if section.get("rope_type", "default") == "default" and section.get("partial_rotary_factor"):
        return section.with_values(rope_type="proportional")
    return section
