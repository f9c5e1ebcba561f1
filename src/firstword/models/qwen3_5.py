"""Qwen3.5: three Gated DeltaNet layers to one of gated attention, dense or with experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from firstword.checkpoint.settings import Settings
from firstword.graph.caches import Recurrence
from firstword.graph.ops.base import Value
from firstword.graph.tracer import Ops
from firstword.graph.weights import Filter, Vector
from firstword.models.decoder import Decoder
from firstword.models.layers import Attention, Chain, Layer, Linear, RMSNorm, Sum
from firstword.models.parts import FULL, Parts
from firstword.models.qwen3 import has_experts
from firstword.models.rope import read_rope, with_image_axes

_LINEAR = "linear_attention"


@dataclass(frozen=True)
class _GatedAttention:
    """The query's projection gives each head a query and then a gate."""

    attention: Attention

    def __call__(self, ops: Ops, x: Value) -> Value:
        dim = self.attention.cache.head_dim
        on_query = Chain(_Half(0, dim), self.attention.on_query)
        both = self.attention.query(ops, x)
        mixed = replace(self.attention, on_query=on_query).attend(ops, x, both)
        return self.attention.out(ops, ops.activate("sigmoid", _Half(1, dim)(ops, both), mixed))


@dataclass(frozen=True)
class _Half:
    index: int
    width: int

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.columns(x, self.index * self.width, self.width, 2 * self.width)


@dataclass(frozen=True)
class _DeltaNet:
    qkv: Linear
    gate: Linear
    forgetting: Linear
    writing: Linear
    recurrence: Recurrence
    norm: RMSNorm
    out: Linear

    def __call__(self, ops: Ops, x: Value) -> Value:
        qkv, gate = self.qkv(ops, x), self.gate(ops, x)
        y = ops.delta_net(qkv, self.forgetting(ops, x), self.writing(ops, x), self.recurrence)
        return self.out(ops, ops.activate("silu", gate, self.norm(ops, y)))


@dataclass(frozen=True)
class _SharedExpert:
    gate: Linear
    mlp: Layer

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.activate("sigmoid", self.gate(ops, x), self.mlp(ops, x))


def build(config: Settings) -> Decoder:
    parts = Parts(config.with_defaults(head_dim=256), plus_one=True)
    return _decoder(parts, [parts.mlp(layer) for layer in parts.layers])


def build_moe(config: Settings) -> Decoder:
    return sparse_decoder(
        config.with_values(norm_topk_prob=True, mlp_only_layers=None, decoder_sparse_step=None)
    )


def sparse_decoder(config: Settings) -> Decoder:
    parts = Parts(config.with_defaults(head_dim=256), plus_one=True)

    def mlp(layer: int) -> Layer:
        if not has_experts(config, layer):
            return parts.mlp(layer)
        name, normalize = f"model.layers.{layer}.mlp", config.flag("norm_topk_prob", True)
        shared = parts.mlp(
            layer, "mlp.shared_expert", config.size("shared_expert_intermediate_size")
        )
        return Sum(
            parts.experts(name, config.size("moe_intermediate_size"), normalize=normalize),
            _SharedExpert(parts.small_linear(f"{name}.shared_expert_gate", 1), shared),
        )

    return _decoder(parts, [mlp(layer) for layer in parts.layers])


def _decoder(parts: Parts, mlps: Sequence[Layer]) -> Decoder:
    config = parts.config.with_defaults(partial_rotary_factor=0.25)
    period = config.size("full_attention_interval", 4)
    usual = [_LINEAR if (layer + 1) % period else FULL for layer in parts.layers]
    kinds = config.listed("layer_types", usual, (FULL, _LINEAR))
    rope = read_rope(config, parts.head_dim, parts.context, partial=True)
    rope = with_image_axes(rope, config, usual=(11, 11, 10))

    def mixer(layer: int) -> Layer:
        if kinds[layer] == _LINEAR:
            return _delta_net(parts, f"model.layers.{layer}.linear_attn")
        attention = parts.attention(layer, rope, normed=True)
        name, outputs = f"model.layers.{layer}.self_attn.q_proj", 2 * attention.query.weight.rows
        query = Linear.named(name, parts.width, outputs, attention.query.bias is not None)
        return _GatedAttention(replace(attention, query=query))

    return parts.decoder([parts.block(i, mixer(i), mlps[i]) for i in parts.layers])


def _delta_net(parts: Parts, name: str) -> _DeltaNet:
    config = parts.config
    key_heads = config.size("linear_num_key_heads", 16, most=1024)
    heads = config.size("linear_num_value_heads", 32, most=1024)
    if heads % key_heads or parts.activation != "silu":
        config.refuse("DeltaNet needs SiLU, and value heads that share key heads evenly.")
    key_dim = config.size("linear_key_head_dim", 128)
    value_dim = config.size("linear_value_head_dim", 128)
    taps = config.size("linear_conv_kernel_dim", 4)
    channels = 2 * key_heads * key_dim + heads * value_dim
    return _DeltaNet(
        qkv=Linear.named(f"{name}.in_proj_qkv", parts.width, channels),
        gate=Linear.named(f"{name}.in_proj_z", parts.width, heads * value_dim),
        forgetting=parts.small_linear(f"{name}.in_proj_a", heads),
        writing=parts.small_linear(f"{name}.in_proj_b", heads),
        recurrence=Recurrence(
            key_heads=key_heads,
            value_heads=heads,
            key_dim=key_dim,
            value_dim=value_dim,
            tiled=config.flag("linear_value_heads_tiled", False),  # as GGUF orders them
            filter=Filter(f"{name}.conv1d.weight", channels, taps=taps),
            rates=Vector(f"{name}.A_log", heads, adjust="negative_exp"),
            biases=Vector(f"{name}.dt_bias", heads),
        ),
        norm=RMSNorm(Vector(f"{name}.norm.weight", value_dim), parts.epsilon),
        out=Linear.named(f"{name}.out_proj", heads * value_dim, parts.width),
    )
