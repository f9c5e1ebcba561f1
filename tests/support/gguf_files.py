"""GGUF files, written by the gguf package and named by its own tensor map."""

import functools
import itertools
import json
import re
from collections import defaultdict
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (lets safetensors read bf16)
import numpy as np
from safetensors.numpy import load_file

from support.gguf_settings import add_settings

Type = gguf.GGMLQuantizationType


@functools.cache
def _usable_blocks(kind):
    """Random bytes whose weights are finite and of ordinary size."""
    items, size = gguf.GGML_QUANT_SIZES[kind]
    rng, found = np.random.default_rng(0), []
    while sum(map(len, found)) < 200:
        blocks = rng.integers(0, 256, (200_000 // items, size), np.uint8)
        if kind == Type.NVFP4:
            blocks[:, :4] &= 0x1F
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
        found.append(blocks[(largest > 0.02) & (largest < 2)])
    return np.concatenate(found)


def random_blocks(kind, rows, columns):
    """Rows are whole blocks."""
    kind = Type[kind.upper()]
    shape = rows, -(-columns // gguf.GGML_QUANT_SIZES[kind][0])
    return np.random.default_rng(0).choice(_usable_blocks(kind), shape).reshape(rows, -1)


def random_matrices(kinds):
    """An `encode` for `convert`, which gives matrices random blocks of these types in turn."""
    turns = itertools.cycle(kinds)

    def encode(name, values):
        if "ffn_gate_inp" in name:  # A router keeps its floats.
            return values, None
        kind = next(turns)
        blocks = random_blocks(kind, values[..., 0].size, values.shape[-1])
        return blocks.reshape(*values.shape[:-1], -1), Type[kind.upper()]

    return encode


ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
}


def convert(folder, path, encode=None, edit=None, **writer_options):
    """`encode(name, floats)` gives a matrix's (data, type); by default it stays f32.

    benchmarks/gguf_families.py puts the same checkpoints through llama.cpp's own converter.
    """
    config = json.loads((Path(folder) / "config.json").read_text())
    family = config["model_type"].removesuffix("_text")
    family = ARCHITECTURES.get(family, family)
    writer = gguf.GGUFWriter(path, family, **writer_options)
    layers = add_settings(writer, config)
    _add_tokenizer(writer, Path(folder))
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, layers)
    for name, values in _stacked(load_file(Path(folder) / "model.safetensors")):
        values = np.ascontiguousarray(_rearranged(name, values.astype(np.float32), family, config))
        for old, new in _SPELLINGS.items():
            name = re.sub(old, new, name)
        name = name if name.startswith("blk.") else names.get_name(name, (".weight", ".bias"))
        data, kind = encode(name, values) if encode and values.ndim > 1 else (values, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


_SPELLINGS = {
    r"layer_scalar$": "layer_scalar.weight",
    r"dt_bias$": "dt_proj.bias",
    r".*\.(\d+)\.router\.scale": r"blk.\1.ffn_gate_inp.scale",
    r".*\.(\d+)\.router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
    r"model\.(layers\.\d+)\.block_sparse_moe\.experts": r"\1.feed_forward.experts",
    r"(experts\.\w+)$": r"\1.weight",
}


def _stacked(tensors):
    experts = defaultdict(dict)
    for name, values in tensors.items():
        name = name.replace("language_model.", "")
        if match := re.fullmatch(r"(.*experts)\.(\d+)(.*)", name):
            experts[match[1] + match[3]][int(match[2])] = values
        else:
            yield name, values
    for name, each in experts.items():
        yield name, np.stack([each[index] for index in sorted(each)])


def _rearranged(name, values, family, config):
    if family == "gpt2" and ".c_" in name:
        return values.T
    if family in ("llama", "granite", "smollm3") and re.search("[qk]_proj", name):
        heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        return (
            values.reshape(heads, 2, len(values) // heads // 2, -1)
            .swapaxes(1, 2)
            .reshape(values.shape)
        )
    if "linear_attn" in name and ".norm" not in name:
        values = -np.exp(values) if "A_log" in name else values.squeeze()
        keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
        values = values.T if "out_proj" in name else values
        first = 2 * keys * config["linear_key_head_dim"] if re.search("qkv|conv1d", name) else 0
        own = values[first:]
        tiled = own.reshape(keys, heads // keys, -1).swapaxes(0, 1).reshape(own.shape)
        values = np.concatenate([values[:first], tiled])
        return values.T if "out_proj" in name else values
    shifted = family.startswith(("gemma3", "qwen35")) and "linear_attn" not in name
    return values + 1 if shifted and name.endswith("norm.weight") else values


def _add_tokenizer(writer, folder):
    saved = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
    control = {token["id"] for token in saved["added_tokens"]}
    writer.add_token_list(tokens)
    writer.add_token_types([3 if index in control else 1 for index in range(len(tokens))])
    if saved["model"].get("byte_fallback"):
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(index) for index in range(len(tokens))])
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_merges(saved["model"]["merges"])
    writer.add_chat_template(
        json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    )
