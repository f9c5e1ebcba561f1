"""gpt-oss: attention sinks, a window in every other layer, and experts with biases."""

from dataclasses import replace

from firstword.checkpoint.settings import Settings
from firstword.checkpoint.tensor_rules import Rename, SplitRows, Unstack
from firstword.graph.ops.rows import ClampedGLU
from firstword.graph.weights import Vector
from firstword.models.decoder import Decoder
from firstword.models.layers import Chain
from firstword.models.parts import Parts
from firstword.models.rope import read_rope

_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "attention_bias": True,
    "num_experts_per_tok": 4,
}


def build(config: Settings) -> Decoder:
    parts, inner = Parts(config.with_defaults(**_DEFAULTS)), config.size("intermediate_size")
    rope = read_rope(parts.config, parts.head_dim, parts.context)
    windows = parts.windows(lambda layer: layer % 2 == 0)
    swiglu = ClampedGLU(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7))

    def block(layer: int) -> Chain:
        name = f"model.layers.{layer}"
        sinks = Vector(f"{name}.self_attn.sinks", parts.heads)
        attention = replace(parts.attention(layer, rope, windows[layer]), sinks=sinks)
        experts = parts.experts(f"{name}.mlp", inner, bias=True)
        return parts.block(layer, attention, replace(experts, activation=swiglu))

    # An expert's matrices are stored as [input, output], and its gate and up rows alternate.
    rules = (
        Rename(r"\.mlp\.router\.", ".mlp.gate."),
        Unstack(r"experts\.(\w+_proj)[._]bias$", r"experts.{}.\1.bias"),
        Unstack(
            r"experts\.gate_up_proj$", "experts.{}.gate_up_proj.weight", (parts.width, 2 * inner)
        ),
        Unstack(r"experts\.down_proj$", "experts.{}.down_proj.weight", (inner, parts.width)),
        SplitRows("gate_up_proj", 2, {"gate_proj": [[0]], "up_proj": [[1]]}),
    )
    return replace(parts.decoder([block(layer) for layer in parts.layers]), rules=rules)
