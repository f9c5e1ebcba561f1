"""Turns each architecture's GGUF settings into the config that transformers would have saved.

Values are passed on unchecked, for the model's own file to refuse.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from firstword.checkpoint.floats import dequantize
from firstword.checkpoint.gguf.names import GEMMA3, GEMMA4, GPT2, LLAMA, PHI3, QWEN35, Names
from firstword.checkpoint.tensors import StoredTensor

Config = dict[str, Any]
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class GGUFContents:
    settings: Mapping[str, Any]  # The keys lack their architecture prefix, such as "llama.".
    tensors: Mapping[str, StoredTensor]

    def renamed(self, **keys: str) -> Config:
        """Given config_key="gguf.key" pairs, returns the file's settings under the config keys.

        A setting that the file lacks is left out.
        """
        return {ours: self.settings[key] for ours, key in keys.items() if key in self.settings}

    def numbers(self, name: str) -> list[float] | None:
        tensor = self.tensors.get(name)
        if tensor is None:
            return None
        return list(dequantize(tensor.read(), tensor.type, tensor.where).ravel().tolist())


def _gpt2(file: GGUFContents) -> Config:
    return file.renamed(
        n_layer="block_count",
        n_positions="context_length",
        n_embd="embedding_length",
        n_inner="feed_forward_length",
        n_head="attention.head_count",
        layer_norm_epsilon="attention.layer_norm_epsilon",
    )


def _rope_scaling(file: GGUFContents) -> Config | None:
    # Llama 3 and Gemma 4 store their scaling as a tensor with a divisor for each frequency.
    if divisors := file.numbers("rope_freqs.weight"):
        return {"rope_type": "divisors", "divisors": divisors}
    scaling = file.renamed(factor="rope.scale_linear") | file.renamed(
        factor="rope.scaling.factor",
        original_max_position_embeddings="rope.scaling.original_context_length",
        beta_fast="rope.scaling.yarn_beta_fast",
        beta_slow="rope.scaling.yarn_beta_slow",
        truncate="rope.scaling.yarn_truncate",
        attention_factor="rope.scaling.yarn_attn_factor",
    )
    if long := file.numbers("rope_factors_long.weight"):
        factors = {"long_factor": long, "short_factor": file.numbers("rope_factors_short.weight")}
        gain = file.renamed(attention_factor="rope.scaling.attn_factor")
        return scaling | factors | gain | {"rope_type": "longrope"}
    kind = file.settings.get("rope.scaling.type") or ("linear" if scaling.get("factor") else "none")
    return None if kind == "none" else scaling | {"rope_type": kind}


def _standard(file: GGUFContents) -> Config:
    config = file.renamed(
        num_hidden_layers="block_count",
        max_position_embeddings="context_length",
        hidden_size="embedding_length",
        intermediate_size="feed_forward_length",
        num_attention_heads="attention.head_count",
        head_dim="attention.key_length",
        rms_norm_eps="attention.layer_norm_rms_epsilon",
        rope_theta="rope.freq_base",
        num_experts="expert_count",
        num_experts_per_tok="expert_used_count",
        moe_intermediate_size="expert_feed_forward_length",
        final_logit_softcapping="final_logit_softcapping",
    )
    if file.settings.get("attention.causal") is False:
        config["model_type"] = "an embedding model"
    return config | {
        "num_key_value_heads": file.settings.get("attention.head_count_kv"),
        "sliding_window": file.settings.get("attention.sliding_window"),
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
        "rope_scaling": _rope_scaling(file),
    }


def _llama(file: GGUFContents) -> Config:
    """Reads the "llama" architecture, which Mistral and Mixtral files declare too."""
    return _standard(file) | (
        {"model_type": "mixtral"} if file.settings.get("expert_count") else {}
    )


def _mistral3(file: GGUFContents) -> Config:
    scales_attention = file.settings.get("attention.temperature_scale")
    return _standard(file) | ({"model_type": "ministral3"} if scales_attention else {})


def _with_partial_rotary_factor(file: GGUFContents, config: Config) -> Config:
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    # The model multiplies the factor by the head size and rounds down. Adding a half keeps a
    # floating-point error from losing a dimension.
    rotary_dim = file.settings.get("rope.dimension_count", head_dim)
    return config | {"partial_rotary_factor": min(1, (rotary_dim + 0.5) / head_dim)}


def _granite(file: GGUFContents) -> Config:
    return _standard(file) | file.renamed(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )


def _gemma3(file: GGUFContents) -> Config:
    config = _standard(file) | file.renamed(rope_local_base_freq="rope.freq_base_swa")
    pattern = file.settings.get("attention.sliding_window_pattern", 6)
    if isinstance(pattern, list):
        config["layer_types"] = [_SLIDING if slides else _FULL for slides in pattern]
    else:
        config["sliding_window_pattern"] = pattern if config["sliding_window"] else 1
    # GGUF does not record query_pre_attn_scalar. It equals the head size in every model but the 27B
    # one, which is recognized by its 62 layers.
    by_width = config["hidden_size"] // config["num_attention_heads"]
    largest = config["num_hidden_layers"] == 62
    return config | {"query_pre_attn_scalar": by_width if largest else config["head_dim"]}


def _gemma4(file: GGUFContents) -> Config:
    config = _gemma3(file) | file.renamed(
        head_dim="attention.key_length_swa",
        global_head_dim="attention.key_length",
        num_kv_shared_layers="attention.shared_kv_layers",
        hidden_size_per_layer_input="embedding_length_per_layer_input",
        top_k_experts="expert_used_count",
    )
    kinds, inner = config["layer_types"], config["intermediate_size"]
    if isinstance(inner, list):
        config |= {"intermediate_size": inner[0], "use_double_wide_mlp": inner[-1] > inner[0]}
    if isinstance(kv_heads := config["num_key_value_heads"], list):
        config["num_key_value_heads"] = kv_heads[kinds.index(_SLIDING)]
        config["num_global_key_value_heads"] = kv_heads[-1]
    sliding_rope = {"rope_theta": config.get("rope_local_base_freq", 10000)}
    return config | {
        "attention_k_eq_v": f"blk.{kinds.index(_FULL)}.attn_v.weight" not in file.tensors,
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in file.tensors,
        "rope_parameters": {_FULL: config["rope_scaling"], _SLIDING: sliding_rope},
    }


def _qwen35(file: GGUFContents) -> Config:
    config = _with_partial_rotary_factor(file, _standard(file)) | file.renamed(
        linear_conv_kernel_dim="ssm.conv_kernel",
        linear_key_head_dim="ssm.state_size",
        linear_num_key_heads="ssm.group_count",
        linear_num_value_heads="ssm.time_step_rank",
        full_attention_interval="full_attention_interval",
        shared_expert_intermediate_size="expert_shared_feed_forward_length",
    )
    config["num_hidden_layers"] -= file.settings.get("nextn_predict_layers", 0)
    if recurrent := file.settings.get("attention.recurrent_layers"):
        config["layer_types"] = ["linear_attention" if each else _FULL for each in recurrent]
    value_dim = file.settings["ssm.inner_size"] // config["linear_num_value_heads"]
    return config | {"linear_value_head_dim": value_dim, "linear_value_heads_tiled": True}


@dataclass(frozen=True)
class Family:
    model_type: str
    configure: Callable[[GGUFContents], Config] = _standard
    names: Names = LLAMA
    # The converter has put the query and key rows that RoPE rotates together side by side.
    interleaved: bool = False


FAMILIES = {
    "gemma3": Family("gemma3", _gemma3, GEMMA3),
    "gemma4": Family("gemma4", _gemma4, GEMMA4),
    "gpt2": Family("gpt2", _gpt2, GPT2),
    "granite": Family("granite", _granite, interleaved=True),
    "llama": Family("llama", _llama, interleaved=True),
    "mistral3": Family("mistral", _mistral3, interleaved=True),
    "phi3": Family("phi3", lambda file: _with_partial_rotary_factor(file, _standard(file)), PHI3),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3"),
    "qwen3moe": Family("qwen3_moe", lambda file: _standard(file) | {"norm_topk_prob": True}),
    "qwen35": Family("qwen3_5", _qwen35, QWEN35),
    "qwen35moe": Family("qwen3_5_moe", _qwen35, QWEN35),
    "smollm3": Family(
        "smollm3",
        lambda file: _standard(file) | file.renamed(no_rope_layers="attention.rope_pattern"),
        interleaved=True,
    ),
}
