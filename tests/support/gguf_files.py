"""GGUF files, written by the gguf package and named by its own tensor map."""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (lets safetensors read bf16)
import numpy as np
from safetensors.numpy import load_file

Type = gguf.GGMLQuantizationType


def random_blocks(kind, rows, columns, seed=0):
    """Random bytes whose weights are finite and of ordinary size. Rows are whole blocks."""
    kind = Type[kind.upper()]
    items, size = gguf.GGML_QUANT_SIZES[kind]
    wanted, found = rows * -(-columns // items), []
    rng = np.random.default_rng(seed)
    while sum(map(len, found)) < wanted:
        blocks = rng.integers(0, 256, (max(4 * wanted, 20_000 // items), size), np.uint8)
        if kind == Type.NVFP4:
            blocks[:, :4] &= 0x1F
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
        found.append(blocks[(largest > 0.02) & (largest < 2)])
    return np.concatenate(found)[:wanted].reshape(rows, -1)


def convert(folder, path, encode=None, edit=None, **writer_options):
    """`encode(name, floats)` gives a matrix's (data, type); by default it stays f32."""
    config = json.loads((Path(folder) / "config.json").read_text())
    family = config["model_type"]
    writer = gguf.GGUFWriter(path, family, **writer_options)
    layers = _add_settings(writer, config)
    _add_tokenizer(writer, Path(folder))
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, layers)
    for name, values in load_file(Path(folder) / "model.safetensors").items():
        values = values.astype(np.float32)
        if family == "gpt2" and ".c_" in name:
            values = values.T
        for part, key in (("q_proj", "num_attention_heads"), ("k_proj", "num_key_value_heads")):
            if part in name:
                halves = values.reshape(config[key], 2, len(values) // config[key] // 2, -1)
                values = halves.swapaxes(1, 2).reshape(values.shape)
        name, values = names.get_name(name, (".weight", ".bias")), np.ascontiguousarray(values)
        data, kind = encode(name, values) if encode and values.ndim == 2 else (values, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_settings(writer, config):
    if config["model_type"] == "gpt2":
        writer.add_context_length(config["n_positions"])
        writer.add_embedding_length(config["n_embd"])
        writer.add_head_count(config["n_head"])
        writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    else:
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
        if "head_dim" in config:
            writer.add_key_length(config["head_dim"])
    layers = config.get("n_layer") or config["num_hidden_layers"]
    writer.add_block_count(layers)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    return layers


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
