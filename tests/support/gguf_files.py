"""GGUF files, written by the gguf package and named by its own tensor map."""

import functools
import itertools
import json
import re
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (lets safetensors read bf16)
import numpy as np
from safetensors.numpy import load_file

from support.gguf_settings import add_settings
from support.gguf_tensors import converted_tensors, with_fused_qkv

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
    """Returns a matrix as random quantization blocks, with each row rounded up to whole blocks."""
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
    "deepseek_v3": "deepseek2",
    "glm4_moe": "glm4moe",
    "glm4_moe_lite": "deepseek2",
    "gpt_oss": "gpt-oss",
    "granitemoehybrid": "granitehybrid",
    "granitemoeshared": "granitemoe",
    "lfm2_moe": "lfm2moe",
    "ministral3": "mistral3",
    "mistral": "llama",
    "mixtral": "llama",
    "olmo3": "olmo2",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
}
# These architectures take their tensors' names from another's map.
_NAMED_AS = {"nemotron_h": "nemotron_h_moe", "lfm3": "lfm2"}


def convert(folder, path, encode=None, edit=None, *, family=None, fuse_qkv=False, **writer_options):
    """`encode(name, floats)` gives a matrix's (data, type); by default it stays f32.

    benchmarks/gguf_families.py puts the same checkpoints through llama.cpp's own converter.
    """
    config = json.loads((Path(folder) / "config.json").read_text())
    model_type = config["model_type"].removesuffix("_text")
    family = family or ARCHITECTURES.get(model_type, model_type)
    writer = gguf.GGUFWriter(path, family, **writer_options)
    layers = add_settings(writer, config)
    _add_tokenizer(writer, Path(folder))
    by_name = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    names, tensors = gguf.get_tensor_name_map(by_name[_NAMED_AS.get(family, family)], layers), {}
    stored = load_file(Path(folder) / "model.safetensors")
    for name, values in converted_tensors(stored, family, config):
        for old, new in (_LFM3_SPELLINGS * (family == "lfm3")) + list(_SPELLINGS.items()):
            name = re.sub(old, new, name)
        is_named = name.startswith(("blk.", "output_norm."))
        tensors[name if is_named else names.get_name(name, (".weight", ".bias"))] = values
    for name, values in (with_fused_qkv(tensors) if fuse_qkv else tensors).items():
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
    r"model\.(layers\.\d+\.feed_forward\.experts)": r"\1",
    r"backbone\.(layers\.\d+)\.mixer\.experts": r"model.\1.mlp.experts",
    r"(experts\.\w+|sinks)$": r"\1.weight",
    r".*\.(\d+)\..*(correction|expert)_bias$": r"blk.\1.exp_probs_b.bias",
}
_LFM3_SPELLINGS = [
    (r".*\.(\d+)\.self_attn\.g(ate)?_proj", r"blk.\1.attn_gate"),
    (r".*\.(\d+)\.post_operator_norm", r"blk.\1.post_attention_norm"),
    (r".*\.(\d+)\.post_ffn_norm", r"blk.\1.post_ffw_norm"),
    ("model.embedding_norm", "output_norm"),
]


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
