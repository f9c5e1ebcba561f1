"""Real models, and tiny random ones saved by transformers."""

import copy
import json
import shutil

import tokenizers
from tokenizers import decoders, pre_tokenizers, processors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITES = "ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCAB = 301
WEIGHTS = "full", "q8", "q4"
KV_CACHES = "f16", "q8", "turbo4", "turbo3", "q8/turbo4", "turbo3/f16"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

# No size is a multiple of a vector, a group or a panel, and no head is width / heads.
LLAMA = {
    "hidden_size": 78,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 1024,
}
_NO_HEAD_DIM = {key: value for key, value in LLAMA.items() if key != "head_dim"}
_NO_HEAD_DIM["hidden_size"] = 84  # for families whose heads are always width / heads
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 41}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA4 = LLAMA | {
    "num_hidden_layers": 4,
    "layer_types": [_SLIDING, _FULL] * 2,
    "sliding_window": 45,
    "global_head_dim": 40,
    "final_logit_softcapping": 3.0,
    "num_kv_shared_layers": 0,
    "vocab_size_per_layer_input": VOCAB,
}
_QWEN35 = LLAMA | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", _FULL, "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 35,
}
_GRANITE = _NO_HEAD_DIM | {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
}
_GRANITE_MOE = _GRANITE | {"num_local_experts": 7, "intermediate_size": 41}
_SIGMOID_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 41,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_NEMOTRON = LLAMA | {
    "num_hidden_layers": 3,
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "ssm_state_size": 19,
    "n_groups": 2,
}
_LATENT = _NO_HEAD_DIM | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 45,
    "qk_nope_head_dim": 19,
    "qk_rope_head_dim": 10,
    "v_head_dim": 21,
    "first_k_dense_replace": 1,
}
_LFM = _NO_HEAD_DIM | {"num_hidden_layers": 3, "layer_types": ["conv", _FULL, "conv"]}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 128,
}
# By model_type; a word after it names a variant.
FAMILIES = {
    "llama": LLAMA,
    "gpt2": {"n_embd": 78, "n_head": 3, "n_layer": 2, "n_positions": 1024},
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"tie_word_embeddings": True},
    "mistral": LLAMA | {"sliding_window": 70},
    "phi3": _NO_HEAD_DIM
    | {
        "hidden_size": 120,
        "original_max_position_embeddings": 32,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.5,
            "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0],
            "long_factor": [1.5, 2.0, 4.0, 9.0, 30.0],
        },
    },
    "smollm3": _NO_HEAD_DIM | {"no_rope_layers": [1, 0]},
    "granite": _GRANITE,
    "gemma3_text": LLAMA
    | {
        "num_hidden_layers": 6,
        "sliding_window": 45,
        "query_pre_attn_scalar": 20,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4_text": _GEMMA4
    | {
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 10,
    },
    "gemma4_text experts": _GEMMA4
    | {
        "num_hidden_layers": 2,
        "layer_types": [_SLIDING, _FULL],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 7,
        "top_k_experts": 2,
        "moe_intermediate_size": 41,
    },
    "qwen3_moe": LLAMA | _EXPERTS | {"norm_topk_prob": True},
    "mixtral": LLAMA | {"num_local_experts": 5},
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 50},
    "granitemoehybrid": _GRANITE_MOE
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", _FULL, "linear_attention"],
        "shared_intermediate_size": 50,
        "position_embedding_type": "nope",
        "mamba_n_heads": 8,
        "mamba_d_state": 19,
    },
    "gpt_oss": LLAMA
    | {
        "num_local_experts": 9,
        "hidden_size": 54,
        "intermediate_size": 39,
        "sliding_window": 45,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "lfm3": LLAMA
    | {"num_hidden_layers": 3, "layer_types": ["conv", _SLIDING, _FULL], "sliding_window": 45},
    "deepseek_v3": _LATENT
    | _SIGMOID_EXPERTS
    | {
        "q_lora_rank": 38,
        "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    },
}
# These add no kind of cache or stage to those above, so the slowest tests give each one format.
RELATIVES = {
    "granitemoe": _GRANITE_MOE,
    "granitemoeshared": _GRANITE_MOE | {"shared_intermediate_size": 50},
    "nemotron_h": _NEMOTRON | {"layers_block_type": ["linear_attention", _FULL, "mlp"]},
    "nemotron_h experts": _NEMOTRON
    | _SIGMOID_EXPERTS
    | {
        "layers_block_type": ["linear_attention", _FULL, "moe"],
        "moe_shared_expert_intermediate_size": 50,
        "moe_latent_size": 35,
        "topk_group": 3,
    },
    "lfm2": _LFM | {"block_multiple_of": 7},
    "lfm2_moe": _LFM | _EXPERTS | {"num_dense_layers": 1},
    "glm4_moe_lite": _LATENT | _SIGMOID_EXPERTS | {"q_lora_rank": None, "n_shared_experts": 2},
    "glm4_moe": LLAMA | _SIGMOID_EXPERTS | {"use_qk_norm": True, "attention_bias": True},
    "ministral3": LLAMA
    | {
        "rope_parameters": _YARN
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
    },
    "qwen3_next": _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 50},
    "gemma2": LLAMA
    | {
        "sliding_window": 45,
        "query_pre_attn_scalar": 20,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "olmo2": _NO_HEAD_DIM,
    "olmo3": _NO_HEAD_DIM
    | {
        "layer_types": [_SLIDING, _FULL],
        "sliding_window": 45,
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": 5e5},
            _FULL: _YARN | {"rope_theta": 5e5},
        },
    },
}
FAMILIES |= RELATIVES
_OTHERS = {
    "llama deep": LLAMA | {"num_hidden_layers": 4},
    "gemma4_unified_text": _GEMMA4,
    "qwen3_vl_text": LLAMA
    | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 3, 3]}},
}
_OTHERS["qwen3_vl_moe_text"] = _OTHERS["qwen3_vl_text"] | _EXPERTS


def format_cases(families):
    """Pairs each family with each weight format, or a relative with one. KV formats take turns."""
    return [
        (family, weights, KV_CACHES[(i + 2 * j + i // 6) % 6])
        for i, family in enumerate(families)
        for j, weights in enumerate(WEIGHTS)
        if family not in RELATIVES or j == i % 3
    ]


def tiny_tokenizer():
    """As SentencePiece: it adds BOS, marks a text's start with a space and falls back to bytes."""
    pieces = ["<unk>", "<s>", "</s>", "<|turn|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz", "▁t", "he", "▁the"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:4])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def tiny_config(family, **overrides):
    import transformers

    settings = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    settings |= copy.deepcopy((FAMILIES | _OTHERS)[family]) | overrides
    return transformers.AutoConfig.for_model(family.split()[0], **settings)


def randomize(model):
    """Weights are large, so that attention is sharp and a wrong position or scale shows."""
    import torch

    torch.manual_seed(0)
    buffers = [
        (name, x) for name, x in model.named_buffers() if name.endswith(("layer_scalar", "_bias"))
    ]
    with torch.no_grad():
        for name, weight in [*model.named_parameters(), *buffers]:
            # Some families store a gain minus one, and start it at zero.
            is_gain = weight.ndim == 1 and not name.endswith("bias") and weight.any()
            weight.normal_(1.0 if is_gain else 0.0, 0.17)
            if name.endswith("A_log"):  # from heads that remember far back to those that forget
                weight.uniform_(-6, 1)
    return model


def save_tiny(family, folder, dtype="float32", shard_size="1GB", **overrides):
    import torch
    import transformers

    model = randomize(
        transformers.AutoModelForCausalLM.from_config(tiny_config(family, **overrides))
    )
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    return add_tokenizer(folder)


def respell_as_published(folder):
    """transformers now saves some settings under other names than published configs have."""
    path = folder / "config.json"
    config = json.loads(path.read_text())
    family, dropped, published = config["model_type"], ["rope_parameters"], {}
    rope = dict(config.get("rope_parameters") or {})
    rope = dict(rope.get(_FULL, rope))
    if family in ("lfm3", "ministral3") or not rope:
        dropped = []
    else:
        published = {"rope_theta": rope.pop("rope_theta")}
        published["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    if family == "granitemoehybrid":
        kinds = ["attention" if kind == _FULL else "mamba" for kind in config["layer_types"]]
        published["layer_types"] = kinds
    elif family == "nemotron_h":
        letters = {"linear_attention": "M", _FULL: "*", "mlp": "-", "moe": "E"}
        pattern = "".join(letters[kind] for kind in config["layers_block_type"])
        published |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        dropped += ["layers_block_type", *["num_experts_per_tok"] * ("E" not in pattern)]
    elif family == "lfm2":
        published |= {"block_ff_dim": config["intermediate_size"], "full_attn_idxs": [1]}
        dropped.append("intermediate_size")
    elif family == "qwen3_next":
        published["full_attention_interval"] = 2
        dropped.append("layer_types")
    elif family in ("gemma2", "glm4_moe_lite"):
        dropped += ["layer_types", "mlp_layer_types"]
    edit_json(path, dropped, **published)
    return folder


def add_tokenizer(folder):
    tiny_tokenizer().save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


def edit_json(path, drop=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in drop}))
