"""Reads the mmproj file that llama.cpp keeps a model's vision tower in."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from firstword.checkpoint.gguf.header import Header, file_type, read_header
from firstword.checkpoint.gguf.settings import Config, GGUFContents
from firstword.checkpoint.source import Source
from firstword.checkpoint.tensors import StoredTensor, by_name
from firstword.errors import ModelError

_BLOCK = r"v\.blk\.(\d+)\."
_SWAPPED = {"up": "ffn_down", "down": "ffn_up"}
_AUDIO = re.compile(r"(mm\.)?a\.")


def _blocks(prefix: str, **parts: str) -> dict[str, str]:
    return {rf"{_BLOCK}{theirs}\.": rf"{prefix}.\1.{ours}." for theirs, ours in parts.items()}


_SIGLIP = {
    r"v\.patch_embd": "vision_model.embeddings.patch_embedding",
    r"v\.position_embd": "vision_model.embeddings.position_embedding",
    r"v\.post_ln": "vision_model.post_layernorm",
    r"mm\.model\.fc": "connector.modality_projection.proj",
    r"mm\.input_projection\.weight": "multi_modal_projector.mm_input_projection_weight",
    r"mm\.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    rf"{_BLOCK}attn_(q|k|v|out)\.": r"vision_model.encoder.layers.\1.self_attn.\2_proj.",
} | _blocks(
    "vision_model.encoder.layers",
    ln1="layer_norm1",
    ln2="layer_norm2",
    ffn_up="mlp.fc1",
    ffn_down="mlp.fc2",
)
_GEMMA4 = {
    r"v\.patch_embd": "vision_tower.patch_embedder.input_proj",
    r"v\.position_embd\.weight": "vision_tower.patch_embedder.position_embedding_table",
    r"v\.std_(bias|scale)(\.weight)?": r"vision_tower.std_\1",
    r"mm\.input_projection": "embed_vision.embedding_projection",
    rf"{_BLOCK}attn_(q|k|v)\.": r"vision_tower.encoder.layers.\1.self_attn.\2_proj.",
    rf"{_BLOCK}attn_(q|k)_norm\.": r"vision_tower.encoder.layers.\1.self_attn.\2_norm.",
    rf"{_BLOCK}ffn_(gate|up|down)\.": r"vision_tower.encoder.layers.\1.mlp.\2_proj.",
} | _blocks(
    "vision_tower.encoder.layers",
    attn_out="self_attn.o_proj",
    ln1="input_layernorm",
    ln2="pre_feedforward_layernorm",
    attn_post_norm="post_attention_layernorm",
    ffn_post_norm="post_feedforward_layernorm",
)
_GEMMA4_UNIFIED = {
    r"v\.patch_embd": "vision_embedder.patch_dense",
    r"v\.patch_norm\.3": "vision_embedder.pos_norm",
    r"v\.patch_norm\.(\d)": r"vision_embedder.patch_ln\1",
    r"v\.position_embd": "vision_embedder.positions",
    r"mm\.input_projection": "embed_vision.embedding_projection",
}
_QWEN = {
    r"v\.patch_embd\.weight\.1": "visual.patch_embed.proj_1.weight",
    r"v\.patch_embd": "visual.patch_embed.proj",
    r"v\.position_embd": "visual.pos_embed",
    r"v\.post_ln": "visual.merger.norm",
    r"mm\.0": "visual.merger.linear_fc1",
    r"mm\.2": "visual.merger.linear_fc2",
} | _blocks(
    "visual.blocks",
    attn_qkv="attn.qkv",
    attn_out="attn.proj",
    ln1="norm1",
    ln2="norm2",
    ffn_up="mlp.linear_fc1",
    ffn_down="mlp.linear_fc2",
)


def _vision(file: GGUFContents) -> Config:
    return file.renamed(
        hidden_size="embedding_length",
        intermediate_size="feed_forward_length",
        num_hidden_layers="block_count",
        num_attention_heads="attention.head_count",
        image_size="image_size",
        patch_size="patch_size",
    )


def _idefics3(file: GGUFContents) -> Config:
    vision = _vision(file) | file.renamed(layer_norm_eps="attention.layer_norm_epsilon")
    return {"vision_config": vision} | file.renamed(scale_factor="projector.scale_factor")


def _gemma3(file: GGUFContents) -> Config:
    side = file.settings["image_size"] // file.settings["patch_size"]
    tokens = (side // file.settings.get("projector.scale_factor", 4)) ** 2
    return _idefics3(file) | {"mm_tokens_per_image": tokens}


def _gemma4(file: GGUFContents) -> Config:
    dim = file.rows_of("attn_q_norm.weight")
    vision = _vision(file) | file.renamed(pooling_kernel_size="projector.scale_factor")
    vision |= {
        "channels_first": True,
        "position_embedding_size": file.tensors["v.position_embd.weight"].shape[1],
        "mm_posemb_size": file.tensors["v.position_embd.weight"].shape[1],
        "mm_embed_dim": vision["hidden_size"],
        "head_dim": dim,
        "num_key_value_heads": dim and file.rows_of("attn_k.weight") // dim,
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in file.tensors,
        "standardize": any(name.startswith("v.std_bias") for name in file.tensors),
    }
    return {"vision_config": vision}


def _qwen(file: GGUFContents) -> Config:
    vision = _vision(file) | file.renamed(
        depth="block_count",
        num_heads="attention.head_count",
        spatial_merge_size="spatial_merge_size",
    )
    vision["num_position_embeddings"] = file.tensors["v.position_embd.weight"].shape[0]
    vision["deepstack_visual_indexes"] = _tapped_blocks(file)
    return {"vision_config": vision}


def _tapped_blocks(file: GGUFContents) -> list[int]:
    """Lists the DeepStack blocks, whose outputs also go to the text model."""
    flags = file.settings.get("is_deepstack_layers", ())
    return [block for block, is_tapped in enumerate(flags) if is_tapped]


@dataclass(frozen=True)
class _Kind:
    model_type: str
    configure: Callable[[GGUFContents], Config]
    names: Mapping[str, str]  # patterns for the start of a tensor's name, and their replacements
    normalizes: bool = True  # Pixels are normalized by the file's means and deviations.


_KINDS = {
    "gemma3": _Kind("gemma3", _gemma3, _SIGLIP),
    "gemma4uv": _Kind("gemma4_unified", _gemma4, _GEMMA4_UNIFIED, normalizes=False),
    "gemma4v": _Kind("gemma4", _gemma4, _GEMMA4, normalizes=False),
    "idefics3": _Kind("idefics3", _idefics3, _SIGLIP),
    "qwen3vl_merger": _Kind("qwen3_vl", _qwen, _QWEN),
}


class GGUFProjector:
    """The `TowerFiles` of a GGUF model. `types` lists the projector types that suit that model."""

    is_gguf = True

    def __init__(
        self, name: str, source: Source, filename: str, model_filename: str, types: tuple[str, ...]
    ) -> None:
        self._model_filename = model_filename
        self.name, self._source, self._filename, self._types = name, source, filename, types

    @cached_property
    def _header(self) -> Header:
        return read_header(self._source.get(self._filename))

    @cached_property
    def _contents(self) -> GGUFContents:
        settings = {re.sub(r"^clip\.vision\.", "", k): v for k, v in self._header.metadata.items()}
        return GGUFContents(
            settings, by_name(t for t in self._header.tensors if not _AUDIO.match(t.name))
        )

    @property
    def _kind(self) -> _Kind:
        settings = self._contents.settings
        found = settings.get("projector_type", settings.get("clip.projector_type"))
        if found not in self._types:
            raise ModelError(
                f"{self._filename} is a projector of type {found!r:.40}, but {self.name} can use "
                f"only {' or '.join(self._types)}. Put the model's own mmproj file beside it."
            )
        return _KINDS[found]

    @property
    def stored_as(self) -> str:
        return file_type(self._header.metadata)

    def config(self) -> dict[str, Any]:
        try:
            return {"model_type": self._kind.model_type, **self._kind.configure(self._contents)}
        except (LookupError, TypeError, ValueError, ArithmeticError) as cause:
            raise ModelError(
                f"{self._filename} has a missing or damaged setting ({cause}). Download it again."
            ) from None

    def stored_settings(self) -> dict[str, Any]:
        return {key: v for key, v in self._header.metadata.items() if key.startswith("clip.")}

    def image_processor(self) -> dict[str, Any]:
        file = self._contents
        size = file.renamed(longest_edge="preproc_image_size")
        pixels = file.renamed(min_pixels="image_min_pixels", max_pixels="image_max_pixels")
        colours = file.renamed(image_mean="image_mean", image_std="image_std")
        return {"size": size, "do_normalize": self._kind.normalizes} | pixels | colours

    def model_file(self) -> Path | None:
        return self._source.find(self._model_filename)

    def listed_tensors(self) -> dict[str, StoredTensor]:
        names, file = dict(self._kind.names), self._contents
        for index, block in enumerate(_tapped_blocks(file)):
            merger = f"visual.deepstack_merger_list.{index}"
            names[rf"v\.deepstack\.{block}\.fc"] = f"{merger}.linear_fc"
            names[rf"v\.deepstack\.{block}\.norm"] = f"{merger}.norm"
        # Early converters gave the two matrices of SigLIP's MLP each other's names.
        width = file.settings["embedding_length"]
        is_swapped = file.rows_of("ffn_up.weight") == width != file.rows_of("ffn_down.weight")
        tensors = {}
        for name, tensor in file.tensors.items():
            if is_swapped:
                name = re.sub(r"ffn_(up|down)", lambda m: _SWAPPED[m[1]], name)
            pattern = next((each for each in names if re.match(each, name)), None)
            if pattern is None:
                raise ModelError(f"{tensor.where} has no place in this kind of tower.")
            ours = re.sub(pattern, names[pattern], name, count=1)
            tensor = replace(tensor, converted=True)
            # Unlike every other matrix, Gemma 3's projection is stored as transformers has it.
            tensors[ours] = tensor.transposed() if ours.endswith("projection_weight") else tensor
        return tensors

    def tensors(self, encodes: bool = False) -> dict[str, StoredTensor]:
        return self.listed_tensors()
