"""LFM2: most layers mix tokens with a short, gated convolution, and the rest with attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from firstword.checkpoint.settings import Settings
from firstword.checkpoint.tensor_rules import Rename
from firstword.graph.caches import Convolution
from firstword.graph.ops.base import Value
from firstword.graph.ops.state_space import Convolve
from firstword.graph.tracer import Ops
from firstword.models.decoder import Decoder
from firstword.models.layers import Layer, Linear
from firstword.models.parts import FULL, Parts
from firstword.models.rope import read_rope

CONV = "conv"
RENAMED = (
    Rename(r"\.operator_norm\.", ".input_layernorm."),
    Rename(r"\.ffn_norm\.", ".post_attention_layernorm."),
    Rename(r"\.embedding_norm\.", ".norm."),
    Rename(r"\.self_attn\.out_proj\.", ".self_attn.o_proj."),
    Rename(r"\.([qk])_layernorm\.", r".\1_norm."),
    Rename(r"\.feed_forward\.", ".mlp."),
    Rename(r"\.expert_bias$", ".gate.e_score_correction_bias"),
)


@dataclass(frozen=True)
class _ShortConvolution:
    projections: Sequence[Linear]  # These give the gates before and after it, and its input.
    convolution: Convolution
    out: Linear

    def __call__(self, ops: Ops, x: Value) -> Value:
        before, after, y = (projection(ops, x) for projection in self.projections)
        y = ops.apply(Convolve(self.convolution), ops.multiply(before, y))
        return self.out(ops, ops.multiply(after, y))


def build(config: Settings) -> Decoder:
    parts = lfm_parts(config)
    inner = config.size("block_ff_dim" if config.get("block_ff_dim") else "intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):  # as Llama's original code rounds it
        inner, multiple = 2 * inner // 3, config.size("block_multiple_of", 256)
        if config.with_defaults(block_ffn_dim_multiplier=1).get("block_ffn_dim_multiplier"):
            inner = int(config.number("block_ffn_dim_multiplier", 1) * inner)
            inner = -(-inner // multiple) * multiple
    return _decoder(parts, [parts.mlp(layer, inner=max(1, inner)) for layer in parts.layers])


def build_moe(config: Settings) -> Decoder:
    parts, dense = lfm_parts(config), config.count("num_dense_layers", 2)

    def mlp(layer: int) -> Layer:
        if layer < dense:
            return parts.mlp(layer)
        name = f"model.layers.{layer}.mlp"
        routing = replace(parts.sigmoid_routing(name), epsilon=1e-6)
        if not config.flag("use_expert_bias", True):
            routing = replace(routing, biases=None)
        return replace(parts.experts(name, config.size("moe_intermediate_size")), routing=routing)

    return _decoder(parts, [mlp(layer) for layer in parts.layers])


def lfm_parts(config: Settings) -> Parts:
    tied = config.flag("tie_embedding", config.flag("tie_word_embeddings", True))
    config = config.with_values(
        rms_norm_eps=config.number("norm_eps", 1e-5), tie_word_embeddings=tied
    )
    return Parts(config.with_defaults(rope_theta=1e6, num_key_value_heads=8))


def short_convolution(parts: Parts, layer: int) -> Layer:
    name, width = f"model.layers.{layer}.conv", parts.width
    taps, bias = parts.config.size("conv_L_cache", 3), parts.config.flag("conv_bias", False)
    return _ShortConvolution(
        projections=Linear.named(f"{name}.in_proj", width, 3 * width, bias).split([width] * 3),
        convolution=parts.convolution(f"{name}.conv", channels=width, taps=taps, bias=bias),
        out=Linear.named(f"{name}.out_proj", width, width, bias),
    )


def _decoder(parts: Parts, mlps: Sequence[Layer]) -> Decoder:
    config = parts.config
    attending = config.get("full_attn_idxs", list(parts.layers))
    if not isinstance(attending, list):
        config.refuse("full_attn_idxs must be a list.")
    usual = [FULL if layer in attending else CONV for layer in parts.layers]
    kinds = config.listed("layer_types", usual, (FULL, CONV))
    rope = read_rope(config, parts.head_dim, parts.context)
    mixers = [
        short_convolution(parts, i) if kinds[i] == CONV else parts.attention(i, rope, normed=True)
        for i in parts.layers
    ]
    blocks = [parts.block(i, mixers[i], mlps[i]) for i in parts.layers]
    return replace(parts.decoder(blocks), rules=RENAMED)
