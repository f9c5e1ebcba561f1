"""OLMo 2: norms after each part instead of before, and one over all of the queries and the keys.

OLMo 3 has three sliding-window layers to one full layer, and scales RoPE only in the full ones.
"""

from collections.abc import Sequence
from dataclasses import replace

from firstword.checkpoint.settings import Settings
from firstword.graph.tracer import Rope
from firstword.models.decoder import Decoder
from firstword.models.layers import Chain, Residual
from firstword.models.parts import FULL, SLIDING, Parts
from firstword.models.rope import read_rope


def build(config: Settings) -> Decoder:
    parts = Parts(config.with_defaults(rms_norm_eps=1e-5))
    rope = read_rope(config, parts.head_dim, parts.context)
    return _decoder(parts, [(rope, 0)] * len(parts.layers))


def build_olmo3(config: Settings) -> Decoder:
    config = config.with_defaults(rms_norm_eps=1e-5, rope_theta=5e5, sliding_window=4096)
    by_kind = config.section("rope_parameters")
    if flat_theta := by_kind.get("rope_theta"):  # one section, with the full layers' scaling
        scaling = config.get("rope_scaling", config.get("rope_parameters"))
        config = config.with_values(rope_theta=flat_theta, rope_scaling=scaling)
    parts = Parts(config)
    full = config.section("rope_scaling") if config.get("rope_scaling") else by_kind.section(FULL)
    sliding = read_rope(config, parts.head_dim, parts.context, by_kind.section(SLIDING))
    layers = {
        FULL: (read_rope(config, parts.head_dim, parts.context, full), 0),
        SLIDING: (sliding, parts.window()),
    }
    usual = [SLIDING if (layer + 1) % 4 else FULL for layer in parts.layers]
    kinds = config.listed("layer_types", usual, (FULL, SLIDING))
    return _decoder(parts, [layers[kind] for kind in kinds])


def _decoder(parts: Parts, ropes_and_windows: Sequence[tuple[Rope, int]]) -> Decoder:
    def block(layer: int) -> Chain:
        name, attention = f"model.layers.{layer}", parts.attention(layer, *ropes_and_windows[layer])
        query_norm = parts.norm(f"{name}.self_attn.q_norm", parts.heads * parts.head_dim)
        key_norm = parts.norm(f"{name}.self_attn.k_norm", parts.kv_heads * parts.head_dim)
        attention = replace(
            attention,
            on_query=Chain(query_norm, attention.on_query),
            on_key=Chain(key_norm, attention.on_key),
        )
        return Chain(
            Residual(attention, parts.norm(f"{name}.post_attention_layernorm")),
            Residual(parts.mlp(layer), parts.norm(f"{name}.post_feedforward_layernorm")),
        )

    return parts.decoder([block(layer) for layer in parts.layers])
