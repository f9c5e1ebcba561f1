"""Undoes what llama.cpp's converter does to tensors: their names, fusions and row orders."""

import re
from collections.abc import Mapping
from dataclasses import replace

from firstword.checkpoint.gguf.families import ROPE_TENSORS, Config, Family
from firstword.checkpoint.tensors import StoredTensor


def arrange(
    stored: Mapping[str, StoredTensor], family: Family, config: Config, stored_layers: int
) -> dict[str, StoredTensor]:
    heads, tensors = {}, {}
    if family.interleaved:
        heads["attn_q"] = config["num_attention_heads"]
        heads["attn_k"] = config["num_key_value_heads"] or heads["attn_q"]
    # Layers beyond the model's own are for multi-token prediction, which is not used.
    extra = range(config.get("num_hidden_layers", stored_layers), stored_layers)
    unused = tuple(f"blk.{layer}." for layer in extra[:16])
    for name, tensor in _unfused(stored).items():
        if name not in ROPE_TENSORS and not name.startswith(unused):
            count = heads.get(["", *name.split(".")][-2], 0)
            tensor = replace(tensor, converted=True, interleaved_heads=count)
            tensors[family.names.translate(name)] = tensor
    return tensors


def _unfused(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Splits the DeltaNet projections that some converters fuse: qkv+gate and beta+alpha."""
    tensors = {}
    for name, tensor in stored.items():
        match = re.fullmatch(r"(blk\.\d+)\.(attn_qkv_gate|ssm_beta_alpha)\.weight", name)
        out = match and stored.get(f"{match[1]}.ssm_out.weight")
        if not match or not out or len(tensor.shape) != 2:
            tensors[name] = tensor
            continue
        rows = tensor.shape[0]
        parts, cut = ("ssm_beta", "ssm_alpha"), rows // 2
        if match[2] == "attn_qkv_gate":
            parts, cut = ("attn_qkv", "attn_gate"), max(0, rows - out.shape[-1])
        tensors[f"{match[1]}.{parts[0]}.weight"] = tensor.part(0, cut)
        tensors[f"{match[1]}.{parts[1]}.weight"] = tensor.part(cut, rows - cut)
    return tensors
