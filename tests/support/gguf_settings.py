"""A config's settings, through the gguf package's own writer."""

import gguf
import numpy as np

# The writer's method, and the keys that may hold its value.
_PLAIN = {
    "block_count": ("n_layer", "num_hidden_layers"),
    "context_length": ("n_positions", "max_position_embeddings"),
    "embedding_length": ("n_embd", "hidden_size"),
    "feed_forward_length": ("intermediate_size",),
    "head_count": ("n_head", "num_attention_heads"),
    "head_count_kv": ("num_key_value_heads",),
    "key_length": ("head_dim",),
    "layer_norm_eps": ("layer_norm_epsilon",),
    "layer_norm_rms_eps": ("rms_norm_eps", "norm_eps", "layer_norm_epsilon"),
    "sliding_window": ("sliding_window",),
    "bos_token_id": ("bos_token_id",),
    "eos_token_id": ("eos_token_id",),
    "expert_count": ("num_local_experts", "num_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok", "top_k_experts"),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
    "attention_scale": ("attention_multiplier",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logits_scaling",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "shared_kv_layers": ("num_kv_shared_layers",),
    "embedding_length_per_layer_input": ("hidden_size_per_layer_input",),
    "ssm_conv_kernel": ("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel"),
    "ssm_state_size": ("linear_key_head_dim", "mamba_d_state", "ssm_state_size"),
    "ssm_group_count": ("linear_num_key_heads", "mamba_n_groups", "n_groups"),
    "ssm_time_step_rank": ("linear_num_value_heads", "mamba_n_heads", "mamba_num_heads"),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "shortconv_l_cache": ("conv_L_cache",),
    "leading_dense_block_count": ("num_dense_layers", "first_k_dense_replace"),
    "expert_shared_count": ("n_shared_experts",),
    "expert_group_count": ("n_group",),
    "expert_group_used_count": ("topk_group",),
    "expert_weights_scale": ("routed_scaling_factor",),
    "expert_weights_norm": ("norm_topk_prob",),
    "moe_latent_size": ("moe_latent_size",),
    "q_lora_rank": ("q_lora_rank",),
    "kv_lora_rank": ("kv_lora_rank",),
    "key_length_mla": ("qk_head_dim",),
    "value_length_mla": ("v_head_dim",),
    "rope_dimension_count": ("qk_rope_head_dim",),
}


def add_settings(writer, config):
    """Returns the number of layers."""
    values = {
        method: config[key]
        for method, keys in _PLAIN.items()
        for key in keys
        if config.get(key) is not None
    }
    rope = config.get("rope_parameters") or config
    rope, kinds = rope.get("full_attention", rope), config.get("layers_block_type")
    layers = values.setdefault("block_count", len(kinds or ()))
    if writer.arch.startswith(("lfm", "nemotron", "granite")):
        _add_hybrid(writer, config, values, kinds or config.get("layer_types"))
    if writer.arch in ("lfm3", "olmo2") and "layer_types" in config:
        values["sliding_window_pattern"] = ["sliding" in kind for kind in config["layer_types"]]
    if rope.get("rope_type") == "yarn" and writer.arch != "llama":
        _add_yarn(writer, rope, values)
    if "rope_theta" in rope:
        values["rope_freq_base"] = rope["rope_theta"]
    if writer.arch == "gemma4":
        _add_gemma4(writer, config, values)
    elif writer.arch == "lfm3":
        pairs = config["head_dim"] // 2
        divisors = [1 if i < pairs // 2 else 1e30 for i in range(pairs)]
        writer.add_tensor("rope_freqs.weight", np.float32(divisors))
    elif "partial_rotary_factor" in rope:
        head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        values["rope_dimension_count"] = int(head_dim * rope["partial_rotary_factor"])
    if "long_factor" in rope:
        values["rope_scaling_orig_ctx_len"] = rope["original_max_position_embeddings"]
        for length in ("long", "short"):
            writer.add_tensor(f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"]))
    if writer.arch == "gemma3":
        values |= {
            "rope_scaling_type": gguf.RopeScalingType.LINEAR,
            "rope_scaling_factor": rope["factor"],
        }
    if "no_rope_layers" in config:
        writer.add_array(
            "smollm3.attention.rope_pattern", list(map(bool, config["no_rope_layers"]))
        )
    if "linear_value_head_dim" in config:
        values["ssm_inner_size"] = (
            config["linear_value_head_dim"] * config["linear_num_value_heads"]
        )
        values["full_attention_interval"] = config["layer_types"].index("full_attention") + 1
    for method, value in values.items():
        getattr(writer, f"add_{method}")(value)
    return layers


def _add_yarn(writer, rope, values):
    values["rope_scaling_type"] = gguf.RopeScalingType.YARN
    values["rope_scaling_factor"] = rope["factor"]
    values["rope_scaling_orig_ctx_len"] = rope["original_max_position_embeddings"]
    if "truncate" in rope:
        writer.add_bool(f"{writer.arch}.rope.scaling.yarn_truncate", rope["truncate"])
    if "mscale_all_dim" in rope:
        share = 0.1 if writer.arch == "deepseek2" else 1
        values["rope_scaling_yarn_log_mul"] = share * rope["mscale_all_dim"]
    if "llama_4_scaling_beta" in rope:
        values["attn_temperature_scale"] = rope["llama_4_scaling_beta"]


def _add_hybrid(writer, config, values, kinds):
    if kinds:
        attending = ("full_attention", "sliding_attention")
        values["head_count_kv"] = [values["head_count_kv"] * (k in attending) for k in kinds]
    if "ssm_time_step_rank" in values:
        head_dim = config.get("mamba_d_head") or config["mamba_head_dim"]
        values["ssm_inner_size"] = values["ssm_time_step_rank"] * head_dim
        values["rope_scaling_finetuned"] = config.get("position_embedding_type") == "rope"
    if writer.arch == "lfm2":
        multiple = config["block_multiple_of"]
        values["feed_forward_length"] = (
            -(-(2 * config["intermediate_size"] // 3) // multiple) * multiple
        )


def _add_gemma4(writer, config, values):
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    full = next(iter(config["per_layer_config"].values()))
    near_heads, inner = config["num_key_value_heads"], config["intermediate_size"]
    values["sliding_window_pattern"] = slides
    values["key_length_swa"], values["key_length"] = config["head_dim"], full["head_dim"]
    values["head_count_kv"] = [
        near_heads if s else full.get("num_key_value_heads", near_heads) for s in slides
    ]
    if config["use_double_wide_mlp"]:
        shared = config["num_kv_shared_layers"]
        values["feed_forward_length"] = [inner] * (len(slides) - shared) + [2 * inner] * shared
    pairs = full["head_dim"] // 2
    writer.add_tensor(
        "rope_freqs.weight", np.float32([1 if i < pairs // 4 else 1e30 for i in range(pairs)])
    )
