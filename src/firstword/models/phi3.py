"""Phi-3 and Phi-4: Llama with fused projections, and perhaps LongRoPE on part of each head."""

from dataclasses import replace

from firstword.checkpoint.settings import Settings
from firstword.models.decoder import Decoder
from firstword.models.layers import Chain, Linear
from firstword.models.parts import Parts
from firstword.models.rope import read_rope, rope_section


def build(config: Settings) -> Decoder:
    parts = Parts(config.with_defaults(rms_norm_eps=1e-5))
    scaling = rope_section(config)
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names
        scaling = scaling.with_values(rope_type="longrope")
    trained = config.get("original_max_position_embeddings")
    scaling = scaling.with_values(original_max_position_embeddings=trained) if trained else scaling
    rope = read_rope(config, parts.head_dim, parts.context, scaling, partial=True)
    widths = [heads * parts.head_dim for heads in (parts.heads, parts.kv_heads, parts.kv_heads)]
    inner = config.size("intermediate_size")

    def block(layer: int) -> Chain:
        name = f"model.layers.{layer}"
        q, k, v = Linear.named(f"{name}.self_attn.qkv_proj", parts.width, sum(widths)).split(widths)
        gate_up = Linear.named(f"{name}.mlp.gate_up_proj", parts.width, 2 * inner)
        gate, up = gate_up.split([inner] * 2)
        attention = replace(parts.attention(layer, rope, parts.window()), query=q, key=k, value=v)
        return parts.block(layer, attention, replace(parts.mlp(layer), gate=gate, up=up))

    return parts.decoder([block(layer) for layer in parts.layers])
