"""Gemma 4: Gemma 3 with wider heads in its full layers, and by size: late layers that read
earlier layers' KV, an embedding for each layer, or experts beside the MLP.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from firstword.checkpoint.settings import Settings
from firstword.graph.caches import KVCache
from firstword.graph.ops.base import Value
from firstword.graph.ops.routing import Route
from firstword.graph.ops.rows import Activation
from firstword.graph.tracer import Ops
from firstword.graph.weights import Matrix, Vector
from firstword.models.decoder import Decoder
from firstword.models.gemma3 import gemma_block, gemma_decoder, with_gemma_defaults
from firstword.models.layers import Attention, Chain, Layer, Linear, RMSNorm, Scale, Sum
from firstword.models.parts import FULL, SLIDING, Parts
from firstword.models.rope import read_rope

_ROPES = {
    SLIDING: {"rope_theta": 10000},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclass(frozen=True)
class _Stack:
    """All the layers, each followed by its own slice of the token's per-layer embedding."""

    blocks: Sequence[Layer]
    scales: Sequence[Layer]
    table: Matrix  # [token, layer * width]
    from_embedding: Layer
    gates: Sequence[Linear]
    ups: Sequence[Layer]
    activation: Activation

    def __call__(self, ops: Ops, x: Value) -> Value:
        width = self.table.columns // len(self.blocks)
        own = ops.scale(ops.embed(self.table), math.sqrt(width))
        inputs = ops.scale(ops.add(self.from_embedding(ops, x), own), math.sqrt(0.5))
        for i, block in enumerate(ops.layers(self.blocks)):
            x = block(ops, x)
            gate = self.gates[i](ops, x)
            share = ops.columns(inputs, i * width, width, self.table.columns)
            x = ops.add(x, self.ups[i](ops, ops.activate(self.activation, gate, share)))
            x = self.scales[i](ops, x)
        return x


def image_rows(wanted: int | None) -> int:
    """Gives the most tokens that an image gets, if --image-tokens is `wanted`."""
    return min(wanted or 280, 1120)


def build_unified(config: Settings) -> Decoder:
    return build(config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))


def build(config: Settings) -> Decoder:
    config = with_gemma_defaults(config).with_defaults(sliding_window=512, rope_parameters=_ROPES)
    parts = Parts(config)
    usual = [SLIDING if (layer + 1) % 6 else FULL for layer in parts.layers]
    kinds = [*config.listed("layer_types", usual, (FULL, SLIDING))[:-1], FULL]
    storing = len(kinds) - config.count("num_kv_shared_layers", 0, most=len(kinds) - 1)
    caches: dict[str, KVCache] = {}  # the latest of each kind
    blocks = []
    for layer, kind in enumerate(kinds):
        attention = _attention(parts, layer, kind)
        if layer < storing:
            caches[kind] = attention.cache
        elif kind in caches and replace(caches[kind], layer=layer) == attention.cache:
            attention = replace(attention, key=None, value=None, cache=caches[kind])
        else:
            config.refuse(f"layer {layer} shares KV, but no earlier layer is like it.")
        wide = layer >= storing and config.flag("use_double_wide_mlp", False)
        blocks.append(gemma_block(parts, layer, attention, _mlp(parts, layer, wide)))
    sharing = "|".join(map(str, parts.layers[storing:]))
    unused = rf"model\.layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\.weight"
    return replace(gemma_decoder(parts, _with_inputs(parts, blocks)), unused_tensors=unused)


def _attention(parts: Parts, layer: int, kind: str) -> Attention:
    config = parts.config
    keys_as_values = kind == FULL and config.flag("attention_k_eq_v", False)
    if isinstance(by_layer := config.get("per_layer_config"), dict):
        # Its keys are layer numbers, perhaps padded with zeros.
        key = next((k for k in by_layer if str(k).lstrip("0") == str(layer).lstrip("0")), "")
        own = config.section("per_layer_config").section(key)
        head_dim, kv_heads = own.get("head_dim"), own.get("num_key_value_heads")
    else:
        head_dim = config.get("global_head_dim", 512) if kind == FULL else None
        kv_heads = config.get("num_global_key_value_heads") if keys_as_values else None
    sizes = {
        "head_dim": head_dim or parts.head_dim,
        "num_key_value_heads": kv_heads or parts.kv_heads,
    }
    parts = Parts(config.with_values(**sizes))
    scaling = config.section("rope_parameters").section(kind)
    rope = read_rope(config, parts.head_dim, parts.context, scaling)
    attention = parts.attention(layer, rope, parts.window() if kind == SLIDING else 0, normed=True)
    # In the larger models, the rows of an image see each other in the sliding layers.
    is_open = kind == SLIDING and config.get("use_bidirectional_attention") == "vision"
    if is_open and config.get("image_vectors"):
        rows = image_rows(config.count("image_tokens", 0))
        attention = replace(attention, cache=replace(attention.cache, image_rows=rows))
    value = None if keys_as_values else attention.value
    return replace(attention, value=value, scale=1, on_value=RMSNorm(parts.head_dim, parts.epsilon))


def _mlp(parts: Parts, layer: int, wide: bool) -> Layer:
    name, config = f"model.layers.{layer}", parts.config
    mlp = parts.mlp(layer, inner=config.size("intermediate_size") * (2 if wide else 1))
    dense = Chain(parts.norm(f"{name}.pre_feedforward_layernorm"), mlp)
    if not config.flag("enable_moe_block", False):
        return dense
    parts = Parts(config.with_values(num_experts_per_tok=config.get("top_k_experts")))
    inner = config.size("moe_intermediate_size", config.get("expert_intermediate_size"))
    experts, count = parts.experts(name, inner), parts.expert_count()
    experts = replace(
        experts,
        router=Chain(
            RMSNorm(Vector(f"{name}.router.scale", parts.width), parts.epsilon),
            Scale(1 / math.sqrt(parts.width)),
            parts.small_linear(f"{name}.router.proj", count),
        ),
        routing=Route(
            experts.routing.choices, gains=Vector(f"{name}.router.per_expert_scale", count)
        ),
        on_input=parts.norm(f"{name}.pre_feedforward_layernorm_2"),
    )
    return Sum(
        Chain(dense, parts.norm(f"{name}.post_feedforward_layernorm_1")),
        Chain(experts, parts.norm(f"{name}.post_feedforward_layernorm_2")),
    )


def _with_inputs(parts: Parts, blocks: Sequence[Layer]) -> Sequence[Layer]:
    """Adds each layer's output scale, and the per-layer embeddings if the model has them."""
    names = [f"model.layers.{layer}" for layer in parts.layers]
    scales = [Scale(Vector(f"{name}.layer_scalar", 1)) for name in names]
    width = parts.config.count("hidden_size_per_layer_input", 256)
    if not width:
        return [Chain(*pair) for pair in zip(blocks, scales, strict=True)]
    tokens, total = parts.config.size("vocab_size"), width * len(blocks)
    table = Matrix("model.embed_tokens_per_layer.weight", tokens, columns=total)
    from_embedding = Chain(
        Linear.named("model.per_layer_model_projection", parts.width, total),
        Scale(1 / math.sqrt(parts.width)),
        parts.norm("model.per_layer_projection_norm", width),
    )
    gates = [Linear.named(f"{name}.per_layer_input_gate", parts.width, width) for name in names]
    ups = [
        Chain(
            Linear.named(f"{name}.per_layer_projection", width, parts.width),
            parts.norm(f"{name}.post_per_layer_input_norm"),
        )
        for name in names
    ]
    return [_Stack(blocks, scales, table, from_embedding, gates, ups, parts.activation)]
