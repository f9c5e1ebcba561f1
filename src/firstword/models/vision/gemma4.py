"""Gemma 4: an image keeps its shape, and is scaled to fill a budget of tokens.

The unified models have no transformer of their own for images, but only embed large patches.
"""

import math
from dataclasses import dataclass, replace

from firstword.checkpoint.matching import Naming
from firstword.checkpoint.settings import Settings
from firstword.checkpoint.tensor_rules import Flatten, Rename, SplitRows
from firstword.graph.caches import KVCache
from firstword.graph.ops.base import Value
from firstword.graph.ops.columns import Concatenate, Constant
from firstword.graph.ops.rows import Clamp
from firstword.graph.tracer import Ops
from firstword.graph.weights import Matrix, Vector
from firstword.images.layout import Layout, Markers, View
from firstword.models.decoder import MAX_HEAD_DIM, MAX_LAYERS
from firstword.models.gemma4 import image_rows
from firstword.models.layers import (
    AddEmbedding,
    Attention,
    Chain,
    GatedMLP,
    Layer,
    LayerNorm,
    Linear,
    Residual,
    RMSNorm,
    Rotate,
    Scale,
)
from firstword.models.rope import grid_rope
from firstword.models.vision.tower import BICUBIC, Average, Colours, Configs, Tower, patch_linear

_IMAGE = "<|image|>"
_MARKERS = Markers(placeholder=_IMAGE, inline=_IMAGE, row=_IMAGE)
_PROJECTION = "embed_vision.embedding_projection"


@dataclass(frozen=True)
class _Budget:
    token_side: int  # in pixels
    usual_tokens: int
    low_detail_tokens: int = 70

    def most_view_tokens(self, bound: int | None) -> int:
        return image_rows(bound or self.usual_tokens)

    def layout(self, width: int, height: int, bound: int | None) -> Layout:
        side, tokens = self.token_side, self.most_view_tokens(bound)
        factor = math.sqrt(tokens * side**2 / (width * height))
        columns, rows = (math.floor(factor * length / side) for length in (width, height))
        if not (rows and columns):  # A very thin image gets one row or column of tokens.
            columns, rows = (
                min(max(1, a // b), tokens) for a, b in [(width, height), (height, width)]
            )
        return Layout((), (View((columns * side, rows * side)),), f"<|image>{_IMAGE}<image|>")


@dataclass(frozen=True)
class _ClampedLinear(Linear):
    """A linear layer that clamps its input and its output to the ranges seen in training."""

    def __call__(self, ops: Ops, x: Value) -> Value:
        def clamp(side: str) -> Clamp:
            name = f"{self.weight.name.removesuffix('.weight')}.{side}"
            return Clamp(*(Vector(f"{name}_{end}", 1, adjust="finite") for end in ("min", "max")))

        return ops.apply(clamp("output"), super().__call__(ops, ops.apply(clamp("input"), x)))


@dataclass(frozen=True)
class _PairUp:
    """Reorders a head for our RoPE, since the original rotates each half of it by itself."""

    head_dim: int

    def __call__(self, ops: Ops, x: Value) -> Value:
        quarter = self.head_dim // 4
        firsts, seconds = (ops.columns(x, at, quarter, 2 * quarter) for at in (0, quarter))
        return ops.apply(Concatenate(x.width // self.head_dim), firsts, seconds)


@dataclass(frozen=True)
class _Standardize:
    def __call__(self, ops: Ops, x: Value) -> Value:
        means, gains = (
            ops.apply(Constant(Vector(f"vision_tower.std_{name}", x.width)))
            for name in ("bias", "scale")
        )
        return ops.multiply(ops.add(x, ops.scale(means, -1)), gains)


def build(configs: Configs) -> Tower:
    config = configs.vision
    width, epsilon = config.size("hidden_size", 768), config.number("rms_norm_eps", 1e-6)
    patch_size, merge = config.size("patch_size", 16, most=64), _pooling(config)
    name = "vision_tower.patch_embedder"
    colours = Colours.read(configs.processor, BICUBIC, normalizes=False)
    places = config.size("position_embedding_size", 10240)
    layers = range(config.size("num_hidden_layers", 16, most=MAX_LAYERS))
    return Tower(
        cutter=_budget(configs, patch_size * merge),
        markers=_MARKERS,
        # The model moves the processor's values from 0..1 to -1..1.
        colours=replace(
            colours,
            means=[m + d / 2 for m, d in zip(colours.means, colours.deviations, strict=True)],
            deviations=[deviation / 2 for deviation in colours.deviations],
        ),
        patch_size=patch_size,
        channels_last=not config.flag("channels_first", False),
        embedding=Chain(
            patch_linear(f"{name}.input_proj", patch_size, width, bias=False),
            _positions(f"{name}.position_embedding_table", places, width),
        ),
        blocks=[_block(config, layer, width, epsilon) for layer in layers],
        merge=merge,
        projector=Chain(
            Average(width),
            Scale(math.sqrt(width)),
            _Standardize() if config.flag("standardize", False) else None,
            RMSNorm(width, epsilon),
            Linear.named(_PROJECTION, width, configs.text_width),
        ),
        stand_in=configs.text.count("pad_token_id", 0),
        naming=Naming(
            rules=(
                Rename(r"\.linear\.weight$", ".weight"),
                Flatten(r"input_proj\.weight$"),
                Flatten(r"position_embedding_table$", keeps="columns"),
            ),
            of_tower=True,
        ),
    )


def build_unified(configs: Configs) -> Tower:
    config, name = configs.vision, "vision_embedder"
    width, epsilon = config.size("mm_embed_dim", 3840), config.number("rms_norm_eps", 1e-6)
    patch_size = config.size("patch_size", 16, most=64) * _pooling(config)
    return Tower(
        cutter=_budget(configs, patch_size),
        markers=_MARKERS,
        colours=Colours.read(configs.processor, BICUBIC, normalizes=False),
        patch_size=patch_size,
        channels_last=not config.flag("channels_first", False),
        embedding=Chain(
            LayerNorm(f"{name}.patch_ln1", 3 * patch_size**2, 1e-5),
            patch_linear(f"{name}.patch_dense", patch_size, width),
            LayerNorm(f"{name}.patch_ln2", width, 1e-5),
            _positions(f"{name}.positions.weight", config.size("mm_posemb_size", 1120), width),
            LayerNorm(f"{name}.pos_norm", width, 1e-5),
        ),
        merge=1,
        projector=Chain(
            RMSNorm(width, epsilon), Linear.named(_PROJECTION, width, configs.text_width)
        ),
        stand_in=configs.text.count("pad_token_id", 0),
        naming=Naming(
            rules=(
                Rename(r"^embed_vision\.(?=patch_|pos_)", f"{name}."),
                Rename(r"multimodal_embedder\.", ""),
                Flatten(r"\.(pos_embedding|positions\.weight)$", keeps="columns"),
                # Transformers stores the two axes' vectors in turns, and GGUF one axis first.
                Rename(r"pos_embedding$", "in_turns.weight"),
                SplitRows("in_turns", 2, {"positions": [[0], [1]]}),
            ),
            of_tower=True,
        ),
    )


def _pooling(config: Settings) -> int:
    return config.size("pooling_kernel_size", 3, most=5)


def _budget(configs: Configs, token_side: int) -> _Budget:
    # The processor may only lower the budget, as the text model's steps were sized without it.
    usual = image_rows(None)
    return _Budget(token_side, min(usual, configs.processor.size("max_soft_tokens", usual)))


def _positions(name: str, places: int, width: int) -> Layer:
    table = Matrix(name, 2 * places, columns=width, keep_floats=True)
    by_column, by_row = table.split([places, places])
    return Chain(AddEmbedding(by_column, "token"), AddEmbedding(by_row, "token_type"))


def _block(config: Settings, layer: int, width: int, epsilon: float) -> Layer:
    name, inner = f"vision_tower.encoder.layers.{layer}", config.size("intermediate_size", 3072)
    heads, dim = config.size("num_attention_heads", 12), config.size("head_dim", 64, MAX_HEAD_DIM)
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_attention_heads must be a multiple of num_key_value_heads.")
    kind = _ClampedLinear if config.flag("use_clipped_linears", False) else Linear
    turn = Chain(_PairUp(dim), Rotate(grid_rope(config, dim, theta=100, width_first=True)))

    def norm(part: str, size: int = width) -> Layer:
        return RMSNorm(Vector(f"{name}.{part}.weight", size), epsilon)

    attention = Attention(
        query=kind.named(f"{name}.self_attn.q_proj", width, heads * dim),
        key=kind.named(f"{name}.self_attn.k_proj", width, kv_heads * dim),
        value=kind.named(f"{name}.self_attn.v_proj", width, kv_heads * dim),
        out=kind.named(f"{name}.self_attn.o_proj", heads * dim, width),
        cache=KVCache(layer, kv_heads, dim, bidirectional=True),
        scale=1,
        on_query=Chain(norm("self_attn.q_norm", dim), turn),
        on_key=Chain(norm("self_attn.k_norm", dim), turn),
        on_value=RMSNorm(dim, epsilon),
    )
    mlp = GatedMLP(
        gate=kind.named(f"{name}.mlp.gate_proj", width, inner),
        up=kind.named(f"{name}.mlp.up_proj", width, inner),
        down=kind.named(f"{name}.mlp.down_proj", inner, width),
        activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
    )
    return Chain(
        Residual(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
        Residual(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")),
    )
