"""Ministral 3: Mistral whose queries grow once a text passes the length that it was trained on."""

from dataclasses import dataclass, replace

from firstword.graph.ops.base import Value
from firstword.graph.ops.rows import PositionGain
from firstword.graph.tracer import Ops
from firstword.models.decoder import Decoder
from firstword.models.layers import Chain
from firstword.models.parts import Parts
from firstword.models.rope import read_rope, rope_section
from firstword.models.settings import Settings


@dataclass(frozen=True)
class _Amplify:
    gain: PositionGain

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.multiply(ops.apply_once(self.gain), x)


def build(config: Settings) -> Decoder:
    parts = Parts(config.with_defaults(head_dim=128, num_key_value_heads=8, rms_norm_eps=1e-5))
    rope, scaling = read_rope(config, parts.head_dim, parts.context), rope_section(config)
    amplify = None
    if scaling.get("llama_4_scaling_beta"):
        trained = scaling.size("original_max_position_embeddings")
        amplify = _Amplify(PositionGain(scaling.number("llama_4_scaling_beta"), trained))

    def block(layer: int) -> Chain:
        attention = parts.attention(layer, rope, parts.window())
        attention = replace(attention, on_query=Chain(attention.on_query, amplify))
        return parts.block(layer, attention, parts.mlp(layer))

    return parts.decoder([block(layer) for layer in parts.layers])
