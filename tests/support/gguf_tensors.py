"""What llama.cpp's converter does to a checkpoint's tensors, before it names them."""

import re
from collections import defaultdict

import numpy as np

_INTERLEAVED = "llama", "granite", "smollm3", "mistral3", "nemotron_h"


def converted_tensors(tensors, family, config):
    for whole_name, whole in _stacked(tensors):
        for name, values in _split(whole_name, whole.astype(np.float32), family, config):
            yield name, np.ascontiguousarray(_rearranged(name, values, family, config))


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


def _split(name, values, family, config):
    """Gives the parts of a fused tensor under their GGUF names, or the tensor as it is."""
    if name.endswith("input_linear.weight"):
        kind = "_exps" if values.ndim == 3 else "_shexp" * bool(config["num_local_experts"])
        gate, up = np.split(values, 2, axis=-2)
        parts = {f"ffn_gate{kind}.weight": gate, f"ffn_up{kind}.weight": up}
    elif name.endswith("shared_mlp.output_linear.weight") and not config["num_local_experts"]:
        parts = {"ffn_down.weight": values}
    elif family == "gpt-oss" and ".experts." in name:
        kind, values = ("bias", values) if values.ndim == 2 else ("weight", values.mT)
        parts = {f"ffn_gate_exps.{kind}": values[:, ::2], f"ffn_up_exps.{kind}": values[:, 1::2]}
        parts = parts if "gate_up" in name else {f"ffn_down_exps.{kind}": values}
    elif "kv_b_proj" in name:
        by_head = values.reshape(config["num_attention_heads"], -1, values.shape[1])
        keys, outputs = np.split(by_head, [config["qk_nope_head_dim"]], axis=1)
        parts = {"attn_k_b.weight": keys.mT, "attn_v_b.weight": outputs}
    else:
        return [(name, values)]
    layer = re.search(r"\d+", name)[0]
    return [(f"blk.{layer}.{part}", each) for part, each in parts.items()]


def _rearranged(name, values, family, config):
    if family == "gpt2" and ".c_" in name:
        return values.T
    if family.startswith(_INTERLEAVED) and re.search("[qk]_proj", name):
        heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        halves = values.reshape(heads, 2, len(values) // heads // 2, -1)
        return halves.swapaxes(1, 2).reshape(values.shape)
    values = -np.exp(values) if "A_log" in name else values.squeeze() if ".conv" in name else values
    if family.startswith("qwen35") and "linear_attn" in name and ".norm" not in name:
        keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
        values = values.T if "out_proj" in name else values
        first = 2 * keys * config["linear_key_head_dim"] if re.search("qkv|conv1d", name) else 0
        own = values[first:]
        tiled = own.reshape(keys, heads // keys, -1).swapaxes(0, 1).reshape(own.shape)
        values = np.concatenate([values[:first], tiled])
        return values.T if "out_proj" in name else values
    if re.search(r"(mamba|mixer)\.(A_log|D|norm)", name):
        groups = config.get("n_groups", config.get("mamba_n_groups"))
        return values.reshape(groups if ".norm" in name else len(values), -1)
    shifted = family.startswith(("gemma2", "gemma3", "qwen35", "qwen3next"))
    return values + 1 if shifted and re.search(r"(?<!linear_attn\.)norm\.weight$", name) else values


def with_fused_qkv(tensors):
    """Does what the converter's --fuse-qkv does, to tensors that have their GGUF names."""
    tensors = dict(tensors)
    for name in [name for name in tensors if ".attn_v." in name]:
        parts = [tensors.pop(name.replace("attn_v", f"attn_{x}")) for x in "qkv"]
        tensors[name.replace("attn_v", "attn_qkv")] = np.concatenate(parts)
    return tensors
