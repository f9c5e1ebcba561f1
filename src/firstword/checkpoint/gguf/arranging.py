"""Undoes what llama.cpp's converter does to tensors: names, fusions, shapes and row orders."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from firstword.checkpoint.gguf.families import Family
from firstword.checkpoint.gguf.names import projection_of
from firstword.checkpoint.gguf.settings import ROPE_TENSORS, Config
from firstword.checkpoint.tensor_rules import misshapen
from firstword.checkpoint.tensors import StoredTensor

_Tensors = Mapping[str, StoredTensor]


def arrange(
    stored: _Tensors, family: Family, config: Config, stored_layers: int
) -> dict[str, StoredTensor]:
    """Returns the tensors under transformers' names, with fused projections taken apart."""
    heads, tensors = {}, {}
    if family.interleaved:
        heads["attn_q"] = config["num_attention_heads"]
        heads["attn_k"] = config["num_key_value_heads"] or heads["attn_q"]
    # Layers beyond the model's own are for multi-token prediction, which is not used.
    extra = range(config.get("num_hidden_layers", stored_layers), stored_layers)
    unused = tuple(f"blk.{layer}." for layer in extra[:16])
    for whole in stored:
        if whole in ROPE_TENSORS or whole.startswith(unused):
            continue
        for name, tensor in _parts_of(whole, stored, config).items():
            count = heads.get(projection_of(name), 0)
            tensor = replace(tensor, converted=True, interleaved_heads=count)
            tensors[family.names.translate(name)] = tensor
    return tensors


def _parts_of(name: str, stored: _Tensors, config: Config) -> _Tensors:
    tensor, match = stored[name], re.fullmatch(r"(blk\.\d+)\.(\w+)\.(weight|bias)", name)
    if not match or not tensor.shape:
        return {name: tensor}
    layer, stem, kind = match.groups()
    if stem == "ssm_norm":  # Mamba-2's has a row for each group of heads
        return {name: replace(tensor, shape=(math.prod(tensor.shape),))}
    if stem == "attn_kv_b" and f"{layer}.attn_k_b.weight" in stored:  # some files have both forms
        return {}
    parts, first = {}, 0
    for part, rows in _fused_rows(layer, stem, tensor.shape[0], stored, config).items():
        if rows <= 0 or len(tensor.shape) > 2:
            raise misshapen(tensor)
        is_matrix = len(tensor.shape) == 2
        own = tensor.part(first, rows) if is_matrix else tensor.rows_at(range(first, first + rows))
        parts[f"{layer}.{part}.{kind}"] = own
        first += rows
    return parts or {name: tensor}


def _fused_rows(
    layer: str, stem: str, rows: int, stored: _Tensors, config: Config
) -> dict[str, int]:
    """Gives the projections that the converter has fused into this one, with their rows."""
    if stem == "ssm_beta_alpha":
        return {"ssm_beta": rows // 2, "ssm_alpha": rows - rows // 2}
    if stem == "attn_qkv_gate" and (out := stored.get(f"{layer}.ssm_out.weight")):
        return {"attn_qkv": rows - out.shape[-1], "attn_gate": out.shape[-1]}
    is_fused_in_the_original = config["model_type"] in ("gpt2", "phi3", "modernbert", "nomic_bert")
    out = stored.get(f"{layer}.attn_output.weight")
    if stem == "attn_qkv" and out and not is_fused_in_the_original:
        # Beside DeltaNet layers, the queries' projection also gives a gate for each of them.
        queries = out.shape[-1] * (2 if "linear_key_head_dim" in config else 1)
        keys = (rows - queries) // 2
        return {"attn_q": queries, "attn_k": keys, "attn_v": rows - queries - keys}
    return {}
