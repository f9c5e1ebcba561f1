"""SmolVLM and Idefics3: an image is cut into square tiles, and shown once more as a whole."""

from dataclasses import dataclass

from firstword.checkpoint.matching import Naming
from firstword.images.layout import Layout, Markers, Size, View
from firstword.models.layers import Linear
from firstword.models.vision import siglip
from firstword.models.vision.tower import LANCZOS, Colours, Configs, Tower

_EDGE, _IMAGE = "<fake_token_around_image>", "<image>"
_MOST_TILES = 6  # The vocabulary can name only so many rows and columns of tiles.
_LONGEST_EDGE = 4096


@dataclass(frozen=True)
class _Tiles:
    tile: int
    tile_tokens: int
    longest_edge: int
    splits: bool

    @property
    def low_detail_tokens(self) -> int:
        return self.tile_tokens

    def most_view_tokens(self, bound: int | None) -> int:
        return self.tile_tokens

    def layout(self, width: int, height: int, bound: int | None) -> Layout:
        edge = self.longest_edge
        while True:
            layout = self._with_edge(width, height, edge)
            if not bound or len(layout.views) <= max(1, bound // self.tile_tokens):
                return layout
            edge = (edge - 1) // self.tile * self.tile

    def _with_edge(self, width: int, height: int, edge: int) -> Layout:
        tile, whole = self.tile, f"{_EDGE}<global-img>{_IMAGE}{_EDGE}"
        scaled = _scaled(width, height, edge, multiple=2, least=1)
        tiled = (
            _scaled(*scaled, -(-edge // tile) * tile, tile, least=tile)
            if self.splits
            else (tile, tile)
        )
        columns, rows = tiled[0] // tile, tiled[1] // tile
        views, text = [], ""
        for row in range(rows if rows * columns > 1 else 0):
            for column in range(columns):
                left, top = column * tile, row * tile
                views.append(View((tile, tile), (left, top, left + tile, top + tile)))
                text += f"{_EDGE}<row_{row + 1}_col_{column + 1}>{_IMAGE}"
            text += "\n"
        text += f"\n{whole}" if views else whole
        return Layout((scaled, tiled), (*views, View((tile, tile))), text)


def _scaled(width: int, height: int, edge: int, multiple: int, least: int) -> Size:
    """Gives the longer side the length `edge`, and rounds the other up to a multiple."""
    ratio = width / height
    shorter = int(edge / ratio if width >= height else edge * ratio)
    shorter = max(least, -(-shorter // multiple) * multiple)
    return (edge, shorter) if width >= height else (shorter, edge)


def build(configs: Configs) -> Tower:
    usual = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12}
    usual |= {"num_attention_heads": 16, "image_size": 224, "patch_size": 32}
    tower, processor = siglip.build(configs.vision.with_defaults(**usual)), configs.processor
    merge, tile = configs.model.size("scale_factor", 2), tower.image_size
    if tower.side % merge or processor.section("max_image_size").size("longest_edge", tile) != tile:
        configs.model.refuse("its scale_factor or its processor's tiles do not fit its tower.")
    edge = processor.section("size").size("longest_edge", 4 * tile)
    name, inputs = "connector.modality_projection.proj", tower.width * merge**2
    return Tower(
        cutter=_Tiles(
            tile,
            tile_tokens=(tower.side // merge) ** 2,
            longest_edge=min(edge, _MOST_TILES * tile, _LONGEST_EDGE),
            splits=processor.flag("do_image_splitting", True),
        ),
        markers=Markers(placeholder=_IMAGE, inline=_IMAGE, row=_IMAGE),
        colours=Colours.read(processor, LANCZOS),
        patch_size=tower.patch_size,
        embedding=tower.embedding,
        blocks=tower.blocks,
        final_norm=tower.final_norm,
        merge=merge,
        projector=Linear.named(name, inputs, configs.text_width),
        naming=Naming(unused=siglip.UNUSED, rules=siglip.RULES, of_tower=True),
    )
