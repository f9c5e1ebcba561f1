"""Qwen3-VL and Qwen3.5: an image keeps its own size, and RoPE knows its rows and columns.

Qwen3-VL also adds the features of a few early blocks to the text model's first layers.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from firstword.checkpoint.matching import Naming
from firstword.checkpoint.settings import Settings
from firstword.checkpoint.tensor_rules import Flatten, misshapen
from firstword.checkpoint.tensors import StoredTensor
from firstword.graph.caches import KVCache
from firstword.graph.ops.base import Value
from firstword.graph.ops.rows import Norm
from firstword.graph.tracer import Ops
from firstword.graph.weights import Filter, Vector
from firstword.images.layout import Layout, Markers, View
from firstword.models.decoder import MAX_LAYERS
from firstword.models.layers import (
    MLP,
    Attention,
    Chain,
    Layer,
    LayerNorm,
    Linear,
    Residual,
    Rotate,
    Sum,
)
from firstword.models.rope import grid_rope
from firstword.models.vision.tower import (
    BICUBIC,
    Colours,
    Configs,
    Tower,
    patch_linear,
    side_by_side,
)

_PAD = "<|image_pad|>"
_EPSILON = 1e-6
_FRAMES = "visual.patch_embed.proj"
# The published processors allow 16,384 tokens, for which a CPU would need most of an hour.
_USUAL_TOKENS = 2048


@dataclass(frozen=True)
class _OwnSize:
    token_side: int  # in pixels
    least_pixels: int
    most_pixels: int
    low_detail_tokens: int = 256

    def most_view_tokens(self, bound: int | None) -> int:
        return max(1, min(bound or _USUAL_TOKENS, self.most_pixels // self.token_side**2))

    def layout(self, width: int, height: int, bound: int | None) -> Layout:
        side, tokens = self.token_side, self.most_view_tokens(bound)
        most = min(self.most_pixels, (bound or _USUAL_TOKENS) * side**2)
        least, sides = min(self.least_pixels, most), (width, height)
        grid = [round(length / side) for length in sides]
        if math.prod(grid) > tokens:
            shrinking = math.sqrt(width * height / most)
            grid = [math.floor(length / shrinking / side) for length in sides]
        elif math.prod(grid) * side**2 < least:
            growth = math.sqrt(least / (width * height))
            grid = [math.ceil(length * growth / side) for length in sides]
        # Rounding up can take a thin image past the bound, and then its longer side gives way.
        shorter = min(max(1, min(grid)), math.isqrt(tokens))
        longer = max(1, min(max(grid), tokens // shorter))
        columns, rows = (longer, shorter) if grid[0] >= grid[1] else (shorter, longer)
        return Layout((), (View((columns * side, rows * side)),), _PAD)


@dataclass(frozen=True)
class _SplitFrames:
    """The patch embedding takes two frames of a video. This gives a matrix for each."""

    def __call__(self, name: str, tensor: StoredTensor) -> Mapping[str, StoredTensor]:
        if name != f"{_FRAMES}.weight" or len(tensor.shape) != 5:
            return {name: tensor}
        width, channels, frames, *patch = tensor.shape
        if frames != 2:
            raise misshapen(tensor)
        count, pixels = 2 * width * channels, math.prod(patch)
        planes = replace(tensor, shape=(count, pixels))
        return {
            own: replace(planes.rows_at(range(frame, count, 2)), shape=(width, channels * pixels))
            for frame, own in enumerate([name, f"{_FRAMES}_1.weight"])
        }


@dataclass(frozen=True)
class _Merger:
    """An MLP over the patches of a token. Its norm takes each patch alone, or all at once."""

    name: str
    norm_width: int
    outputs: int

    def __call__(self, ops: Ops, x: Value) -> Value:
        weight, bias = (
            Vector(f"{self.name}.norm.{p}", self.norm_width) for p in ("weight", "bias")
        )
        norm = Norm(
            head_dim=self.norm_width, epsilon=_EPSILON, weight=weight, bias=bias, centre=True
        )
        up = Linear.named(f"{self.name}.linear_fc1", x.width, x.width, bias=True)
        down = Linear.named(f"{self.name}.linear_fc2", x.width, self.outputs, bias=True)
        return MLP(up, down, "gelu")(ops, ops.apply(norm, x))


@dataclass(frozen=True)
class _Mergers:
    """Gives each of a patch's features to a merger of its own."""

    mergers: Sequence[Layer]
    width: int

    def __call__(self, ops: Ops, x: Value) -> Value:
        width, period = self.width, self.width * len(self.mergers)
        numbered = enumerate(self.mergers)
        return side_by_side(
            ops, [m(ops, ops.columns(x, i * width, width, period)) for i, m in numbered]
        )


def tapped_blocks(model: Settings) -> list[int]:
    """Lists the DeepStack blocks, whose outputs also go to the text model."""
    if not str(model.get("model_type")).startswith("qwen3_vl"):
        return []
    taps = model.section("vision_config").get("deepstack_visual_indexes", [8, 16, 24])
    if not isinstance(taps, list) or not all(type(tap) is int for tap in taps):
        model.refuse("deepstack_visual_indexes must be a list of layers.")
    return taps


def build(configs: Configs) -> Tower:
    config, processor = configs.vision, configs.processor
    width, patch_size = config.size("hidden_size", 1152), config.size("patch_size", 16, most=64)
    merge, taps = config.size("spatial_merge_size", 2, most=4), tapped_blocks(configs.model)
    layers = range(config.size("depth", 27, most=MAX_LAYERS))
    places = config.size("num_position_embeddings", 2304)
    if taps != sorted(set(taps) & set(layers)) or math.isqrt(places) ** 2 != places:
        config.refuse("its tapped blocks or its grid of positions do not fit its tower.")
    size, outputs = processor.section("size"), configs.text_width
    early = (f"visual.deepstack_merger_list.{index}" for index in range(len(taps)))
    return Tower(
        cutter=_OwnSize(
            patch_size * merge,
            least_pixels=processor.size("min_pixels", size.get("shortest_edge", 1 << 16)),
            most_pixels=processor.size("max_pixels", size.get("longest_edge", 1 << 24), 1 << 30),
        ),
        markers=Markers(_PAD, inline=f"<|vision_start|>{_PAD}<|vision_end|>", row=_PAD),
        colours=Colours.read(processor, BICUBIC),
        patch_size=patch_size,
        embedding=Sum(
            patch_linear(_FRAMES, patch_size, width),
            patch_linear(f"{_FRAMES}_1", patch_size, width, bias=False),
        ),
        position_grid=Filter("visual.pos_embed.weight", places, taps=width),
        blocks=[_block(config, layer, width) for layer in layers],
        taps=taps,
        merge=merge,
        projector=_Mergers(
            [
                _Merger("visual.merger", width, outputs),
                *(_Merger(name, width * merge**2, outputs) for name in early),
            ],
            width,
        ),
        on_grid=True,
        naming=Naming(
            rules=(_SplitFrames(), Flatten(r"patch_embed\.proj(_1)?\.weight$")), of_tower=True
        ),
    )


def _block(config: Settings, layer: int, width: int) -> Layer:
    name, inner = f"visual.blocks.{layer}", config.size("intermediate_size", 4304)
    heads = config.size("num_heads", 16, most=width)
    if width % heads:
        config.refuse("num_heads must divide the tower's hidden_size.")
    turn = Rotate(grid_rope(config, width // heads, theta=10000, width_first=False))
    query, key, value = Linear.named(f"{name}.attn.qkv", width, 3 * width, True).split([width] * 3)
    attention = Attention(
        query,
        key,
        value,
        out=Linear.named(f"{name}.attn.proj", width, width, bias=True),
        cache=KVCache(layer, heads, width // heads, bidirectional=True),
        scale=1 / math.sqrt(width // heads),
        on_query=turn,
        on_key=turn,
    )
    mlp = MLP(
        Linear.named(f"{name}.mlp.linear_fc1", width, inner, bias=True),
        Linear.named(f"{name}.mlp.linear_fc2", inner, width, bias=True),
        config.activation("hidden_act", "gelu_pytorch_tanh"),
    )
    return Chain(
        Residual(LayerNorm(f"{name}.norm1", width, _EPSILON), attention),
        Residual(LayerNorm(f"{name}.norm2", width, _EPSILON), mlp),
    )
