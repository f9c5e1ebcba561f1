"""Gemma 3: every image is squeezed into one square, whose patches are averaged into tokens."""

import math
from dataclasses import dataclass

from firstword.checkpoint.matching import Naming
from firstword.graph.weights import Matrix, Vector
from firstword.images.layout import Layout, Markers, View
from firstword.models.gemma3 import IMAGE_ROWS
from firstword.models.layers import Chain, Linear, RMSNorm
from firstword.models.vision import siglip
from firstword.models.vision.tower import BILINEAR, Average, Colours, Configs, Tower

_START = "<start_of_image>"


@dataclass(frozen=True)
class _Square:
    side: int
    low_detail_tokens: int

    def most_view_tokens(self, bound: int | None) -> int:
        return self.low_detail_tokens

    def layout(self, width: int, height: int, bound: int | None) -> Layout:
        return Layout((), (View((self.side, self.side)),), f"\n\n{_START}<end_of_image>\n\n")


def build(configs: Configs) -> Tower:
    usual = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
    usual |= {"num_attention_heads": 12, "image_size": 224, "patch_size": 16}
    tower = siglip.build(configs.vision.with_defaults(**usual))
    tokens = configs.model.size("mm_tokens_per_image", IMAGE_ROWS, most=IMAGE_ROWS)
    merge = tower.side // math.isqrt(tokens)
    if (merge**2 * tokens, tower.side * tower.patch_size) != (tower.side**2, tower.image_size):
        configs.model.refuse("mm_tokens_per_image does not fit its tower.")
    name, epsilon = "multi_modal_projector.mm", configs.vision.number("layer_norm_eps", 1e-6)
    gains = Vector(f"{name}_soft_emb_norm.weight", tower.width, adjust="plus_one")
    projection = Matrix(
        f"{name}_input_projection_weight", configs.text_width, columns=tower.width, transposed=True
    )
    return Tower(
        cutter=_Square(tower.image_size, tokens),
        markers=Markers(_START, inline=_START, row="<image_soft_token>", keeps_placeholder=True),
        colours=Colours.read(configs.processor, BILINEAR),
        patch_size=tower.patch_size,
        embedding=tower.embedding,
        blocks=tower.blocks,
        final_norm=tower.final_norm,
        merge=merge,
        projector=Chain(Average(tower.width), RMSNorm(gains, epsilon), Linear(projection)),
        naming=Naming(unused=siglip.UNUSED, rules=siglip.RULES, of_tower=True),
    )
