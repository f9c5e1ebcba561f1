"""Ministral 3: Mistral whose queries grow once a text passes the length that it was trained on."""

from dataclasses import dataclass, replace

from firstword.checkpoint.settings import Settings
from firstword.graph.ops.base import Value
from firstword.graph.ops.rows import PositionGain
from firstword.graph.tracer import Ops
from firstword.models.decoder import Decoder
from firstword.models.layers import Chain
from firstword.models.parts import Parts
from firstword.models.rope import read_rope, rope_section

_DEFAULTS = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    },
}


@dataclass(frozen=True)
class _Amplify:
    gain: PositionGain

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.multiply(ops.apply_once(self.gain), x)


def build(config: Settings) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    parts = Parts(config)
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
