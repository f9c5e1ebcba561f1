"""Reads the GGUF settings of the architectures that may have recurrent layers."""

from firstword.checkpoint.gguf.settings import (
    FULL,
    SLIDING,
    Config,
    GGUFContents,
    sigmoid_experts,
    standard,
    with_partial_rotary_factor,
)

_RECURRENT = "linear_attention"


def qwen35(file: GGUFContents) -> Config:
    config = with_partial_rotary_factor(file, standard(file)) | file.renamed(
        linear_conv_kernel_dim="ssm.conv_kernel",
        linear_key_head_dim="ssm.state_size",
        linear_num_key_heads="ssm.group_count",
        linear_num_value_heads="ssm.time_step_rank",
        full_attention_interval="full_attention_interval",
        shared_expert_intermediate_size="expert_shared_feed_forward_length",
    )
    if recurrent := file.settings.get("attention.recurrent_layers"):
        config["layer_types"] = [_RECURRENT if each else FULL for each in recurrent]
    value_dim = file.settings["ssm.inner_size"] // config["linear_num_value_heads"]
    return config | {"linear_value_head_dim": value_dim, "linear_value_heads_tiled": True}


def qwen3next(file: GGUFContents) -> Config:
    return qwen35(file) | {"linear_value_heads_tiled": False}


def granite(file: GGUFContents) -> Config:
    config = standard(file) | file.renamed(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )
    # llama.cpp uses the flag for fine-tuned RoPE to say whether a Granite has RoPE at all.
    has_rope = file.settings.get("rope.scaling.finetuned", True)
    dense, shared = file.rows_of("ffn_up.weight"), file.rows_of("ffn_up_shexp.weight")
    return config | {
        "position_embedding_type": "rope" if has_rope else "nope",
        "num_local_experts": file.settings.get("expert_count", 0),
        # Granite 4's one MLP is its shared one, and the file's feed_forward_length is not its size.
        "intermediate_size": dense or config.get("intermediate_size"),
        "shared_intermediate_size": dense or shared,
    }


def granite_hybrid(file: GGUFContents) -> Config:
    kinds = [_RECURRENT if has else FULL for has in file.layers_with("ssm_in.weight")]
    return granite(file) | _mamba(file) | {"layer_types": kinds}


def nemotron_h(file: GGUFContents) -> Config:
    telltales = {_RECURRENT: "ssm_in", FULL: "attn_output", "moe": "ffn_gate_inp"}
    kinds = ["mlp"] * len(file.layers_with())
    for kind, name in telltales.items():
        layers = zip(file.layers_with(f"{name}.weight"), kinds, strict=True)
        kinds = [kind if has else other for has, other in layers]
    config = standard(file) | _mamba(file) | sigmoid_experts(file)
    config |= file.renamed(
        layer_norm_epsilon="attention.layer_norm_rms_epsilon", moe_latent_size="moe_latent_size"
    )
    return config | {
        "layers_block_type": kinds,
        "intermediate_size": file.rows_of("ffn_up.weight"),
        "moe_shared_expert_intermediate_size": file.rows_of("ffn_up_shexp.weight"),
        "mamba_num_heads": config["mamba_n_heads"],
        "mamba_head_dim": config["mamba_d_head"],
        "ssm_state_size": config["mamba_d_state"],
        "use_bias": config["mamba_proj_bias"],
    }


def _mamba(file: GGUFContents) -> Config:
    config = file.renamed(
        mamba_d_conv="ssm.conv_kernel",
        mamba_d_state="ssm.state_size",
        mamba_n_groups="ssm.group_count",
        mamba_n_heads="ssm.time_step_rank",
    )
    return config | {
        "mamba_d_head": file.settings["ssm.inner_size"] // config["mamba_n_heads"],
        "mamba_conv_bias": bool(file.rows_of("ssm_conv1d.bias")),
        "mamba_proj_bias": bool(file.rows_of("ssm_in.bias")),
    }


def lfm2(file: GGUFContents) -> Config:
    config = standard(file) | file.renamed(
        conv_L_cache="shortconv.l_cache",
        norm_eps="attention.layer_norm_rms_epsilon",
        num_dense_layers="leading_dense_block_count",
        routed_scaling_factor="expert_weights_scale",
    )
    convolves = file.layers_with("shortconv.conv.weight")
    attention = config.get("layer_types", [FULL] * len(convolves))
    return config | {
        "layer_types": ["conv" if has else attention[i] for i, has in enumerate(convolves)],
        "block_auto_adjust_ff_dim": False,
        "conv_bias": bool(file.rows_of("shortconv.conv.bias")),
        "use_expert_bias": bool(file.rows_of("exp_probs_b.bias")),
    }


def lfm3(file: GGUFContents) -> Config:
    config = lfm2(file)
    sliding_rope = {"rope_theta": file.settings.get("rope.freq_base_swa", 10000)}
    return config | {
        "rope_parameters": {FULL: config["rope_scaling"], SLIDING: sliding_rope},
        "use_attention_gate": bool(file.rows_of("attn_gate.weight")),
        "use_sandwich_norm": bool(file.rows_of("post_ffw_norm.weight")),
    }
