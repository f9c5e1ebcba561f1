"""SigLIP, the tower of SmolVLM and Gemma 3: a transformer over the patches of a fixed square."""

import math
from dataclasses import dataclass

from firstword.checkpoint.settings import Settings
from firstword.checkpoint.tensor_rules import Flatten, Rename
from firstword.graph.caches import KVCache
from firstword.graph.weights import Matrix
from firstword.models.decoder import MAX_LAYERS
from firstword.models.layers import (
    MLP,
    AddEmbedding,
    Attention,
    Chain,
    Layer,
    LayerNorm,
    Linear,
    Residual,
)
from firstword.models.vision.tower import patch_linear

RULES = (
    Rename(r"^vision_tower\.(vision_model\.)?", "vision_model."),
    Flatten(r"patch_embedding\.weight$"),
)
UNUSED = r"vision_model\.(head\..*|embeddings\.position_ids)"


@dataclass(frozen=True)
class Siglip:
    width: int
    image_size: int
    patch_size: int
    embedding: Layer
    blocks: list[Layer]
    final_norm: Layer

    @property
    def side(self) -> int:
        """The number of patches along an edge."""
        return self.image_size // self.patch_size


def build(config: Settings) -> Siglip:
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads, epsilon = config.size("num_attention_heads"), config.number("layer_norm_eps", 1e-6)
    image_size = config.size("image_size", most=4096)
    patch_size = config.size("patch_size", most=64)
    if width % heads or image_size < patch_size:
        config.refuse("the tower's heads must divide its width, and its patches fit its image.")
    activation = config.activation("hidden_act", "gelu_pytorch_tanh")

    def block(layer: int) -> Layer:
        name = f"vision_model.encoder.layers.{layer}"
        query, key, value, out = (
            Linear.named(f"{name}.self_attn.{part}_proj", width, width, bias=True)
            for part in ("q", "k", "v", "out")
        )
        cache = KVCache(layer, heads, width // heads, bidirectional=True)
        attention = Attention(query, key, value, out, cache, 1 / math.sqrt(cache.head_dim))
        up = Linear.named(f"{name}.mlp.fc1", width, inner, bias=True)
        down = Linear.named(f"{name}.mlp.fc2", inner, width, bias=True)
        return Chain(
            Residual(LayerNorm(f"{name}.layer_norm1", width, epsilon), attention),
            Residual(LayerNorm(f"{name}.layer_norm2", width, epsilon), MLP(up, down, activation)),
        )

    name, patches = "vision_model.embeddings", (image_size // patch_size) ** 2
    positions = Matrix(
        f"{name}.position_embedding.weight", patches, columns=width, keep_floats=True
    )
    return Siglip(
        width,
        image_size,
        patch_size,
        embedding=Chain(
            patch_linear(f"{name}.patch_embedding", patch_size, width),
            AddEmbedding(positions, "position"),
        ),
        blocks=[block(i) for i in range(config.size("num_hidden_layers", most=MAX_LAYERS))],
        final_norm=LayerNorm("vision_model.post_layernorm", width, epsilon),
    )
