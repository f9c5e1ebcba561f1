"""Multi-head latent attention, in the form that attends to the compressed vectors themselves.

A token's cache entry is its rotated key part and then its latent vector. Each head's key matrix is
applied to the query instead, and its value matrix to attention's output. So all heads share one
entry, as both key and value.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from firstword.checkpoint.tensor_rules import Rule, SplitRows, Unstack, misshapen
from firstword.checkpoint.tensors import StoredTensor
from firstword.graph.caches import KVCache
from firstword.graph.ops.base import Value
from firstword.graph.ops.columns import Concatenate
from firstword.graph.tracer import Ops, Rope
from firstword.graph.weights import Matrix, Vector
from firstword.models.decoder import MAX_HEAD_DIM
from firstword.models.layers import Chain, Layer, Linear, RMSNorm
from firstword.models.parts import Parts
from firstword.models.rope import read_rope, yarn_score_gain

_EPSILON = 1e-6  # The norms of the query and the latent vector ignore the config's epsilon.


@dataclass(frozen=True)
class LatentAttention:
    compress_query: Layer
    plain_query: Linear
    rotary_query: Linear
    latent: Linear
    latent_norm: RMSNorm
    rotary_key: Linear
    keys: Sequence[Matrix]  # for each head, from its plain query to the latent space
    values: Sequence[Matrix]  # for each head, from the latent space to its output
    out: Linear
    rope: Rope
    cache: KVCache
    scale: float

    def __call__(self, ops: Ops, x: Value) -> Value:
        latent, rotary_key = self.latent(ops, x), self.rotary_key(ops, x)
        x = self.compress_query(ops, x)
        plain, rotary = self.plain_query(ops, x), self.rotary_query(ops, x)
        plain = ops.head_linear(plain, self.keys)
        queries = ops.apply(Concatenate(len(self.keys)), ops.rope(rotary, self.rope), plain)
        latent = self.latent_norm(ops, latent)
        entry = ops.apply(Concatenate(1), ops.rope(rotary_key, self.rope), latent)
        ops.store_kv(entry, entry, self.cache)
        mixed = ops.attend(queries, self.cache, self.scale)
        mixed = ops.columns(mixed, rotary_key.width, latent.width, entry.width)
        return self.out(ops, ops.head_linear(mixed, self.values))


class LatentParts:
    def __init__(self, parts: Parts) -> None:
        self._parts, config = parts, parts.config
        self._rank, self._plain_dim, self._rotary_dim, self._value_dim = (
            config.size(key, most=MAX_HEAD_DIM)
            for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        )
        self._rope = read_rope(config, self._rotary_dim, parts.context)
        self._scale = yarn_score_gain(config) / math.sqrt(self._plain_dim + self._rotary_dim)

    def attention(self, layer: int) -> LatentAttention:
        parts, name = self._parts, f"model.layers.{layer}.self_attn"
        bias, heads = parts.config.flag("attention_bias", False), parts.heads

        def norm(part: str, width: int) -> RMSNorm:
            return RMSNorm(Vector(f"{name}.{part}_a_layernorm.weight", width), _EPSILON)

        def by_head(part: str, inputs: int, outputs: int) -> list[Matrix]:
            names = (f"{name}.heads.{head}.{part}.weight" for head in range(heads))
            return [Matrix(each, outputs, columns=inputs) for each in names]

        compress_query, query_width = Chain(), parts.width
        if parts.config.get("q_lora_rank"):
            query_width = parts.config.size("q_lora_rank")
            down = Linear.named(f"{name}.q_a_proj", parts.width, query_width, bias)
            compress_query = Chain(down, norm("q", query_width))
        return LatentAttention(
            compress_query=compress_query,
            plain_query=Linear.named(f"{name}.q_nope", query_width, heads * self._plain_dim),
            rotary_query=Linear.named(f"{name}.q_rope", query_width, heads * self._rotary_dim),
            latent=Linear.named(f"{name}.kv_latent", parts.width, self._rank, bias),
            latent_norm=norm("kv", self._rank),
            rotary_key=Linear.named(f"{name}.k_rope", parts.width, self._rotary_dim, bias),
            keys=by_head("k_b_proj", self._plain_dim, self._rank),
            values=by_head("v_b_proj", self._rank, self._value_dim),
            out=Linear.named(f"{name}.o_proj", heads * self._value_dim, parts.width, bias),
            rope=self._rope,
            cache=KVCache(layer, 1, self._rotary_dim + self._rank, is_latent=True),
            scale=self._scale,
        )

    def rules(self) -> tuple[Rule, ...]:
        def split(projection: str, plain_rows: int, plain: str, rotary: str) -> SplitRows:
            rows: Sequence[int] = range(plain_rows, plain_rows + self._rotary_dim)
            if self._parts.config.flag("rope_interleave", True):  # neighbours turn together
                rows = [*rows[::2], *rows[1::2]]
            period = plain_rows + self._rotary_dim
            return SplitRows(projection, period, {plain: [range(plain_rows)], rotary: [rows]})

        query = "q_b_proj" if self._parts.config.get("q_lora_rank") else "q_proj"
        return (
            split(query, self._plain_dim, "q_nope", "q_rope"),
            split("kv_a_proj_with_mqa", self._rank, "kv_latent", "k_rope"),
            _SplitByHead(self._parts.heads, self._plain_dim, self._value_dim),
            Unstack(r"self_attn\.([kv]_b_proj)\.weight$", r"self_attn.heads.{}.\1.weight"),
        )


@dataclass(frozen=True)
class _SplitByHead:
    """Splits kv_b_proj into each head's key and value matrices, which GGUF stores apart."""

    heads: int
    key_rows: int
    value_rows: int

    def __call__(self, name: str, tensor: StoredTensor) -> Mapping[str, StoredTensor]:
        prefix, period = name.removesuffix("kv_b_proj.weight"), self.key_rows + self.value_rows
        if prefix == name:
            return {name: tensor}
        if len(tensor.shape) != 2 or tensor.shape[0] != self.heads * period:
            raise misshapen(tensor)
        parts = {}
        for head in range(self.heads):
            keys = tensor.part(head * period, self.key_rows)
            values = tensor.part(head * period + self.key_rows, self.value_rows)
            parts[f"{prefix}heads.{head}.k_b_proj.weight"] = keys.transposed()
            parts[f"{prefix}heads.{head}.v_b_proj.weight"] = values
        return parts
