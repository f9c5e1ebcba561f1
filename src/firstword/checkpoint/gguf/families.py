"""Turns each architecture's GGUF settings into the config that transformers would have saved.

Values are passed on unchecked, for the model's own file to refuse.
"""

from collections.abc import Callable
from dataclasses import dataclass

from firstword.checkpoint.gguf import encoders, hybrids, names
from firstword.checkpoint.gguf.names import Names
from firstword.checkpoint.gguf.settings import (
    FULL,
    SLIDING,
    Config,
    GGUFContents,
    sigmoid_experts,
    standard,
    with_partial_rotary_factor,
)

_DEEPSEEK_V3_WIDTH_AND_EXPERTS = 7168, 256


def _gpt2(file: GGUFContents) -> Config:
    return file.renamed(
        n_layer="block_count",
        n_positions="context_length",
        n_embd="embedding_length",
        n_inner="feed_forward_length",
        n_head="attention.head_count",
        layer_norm_epsilon="attention.layer_norm_epsilon",
    )


def _llama(file: GGUFContents) -> Config:
    """Reads the "llama" architecture, which Mistral and Mixtral files declare too."""
    return standard(file) | ({"model_type": "mixtral"} if file.settings.get("expert_count") else {})


def _mistral3(file: GGUFContents) -> Config:
    config = standard(file)
    if config["rope_scaling"]:
        gains = file.renamed(mscale_all_dim="rope.scaling.yarn_log_multiplier") | {"mscale": 1}
        config["rope_scaling"] |= gains
    if strength := file.settings.get("attention.temperature_scale"):
        config["rope_scaling"] |= {"llama_4_scaling_beta": strength}
        config["model_type"] = "ministral3"
    return config


def _gpt_oss(file: GGUFContents) -> Config:
    config = standard(file)
    # Most files do not record that gpt-oss leaves the ends of YaRN's ramp unrounded.
    if config["rope_scaling"]:
        config["rope_scaling"].setdefault("truncate", False)
    return config | {"rope_parameters": {}}  # A file without scaling has none, unlike a config.


def _qwen3_moe(file: GGUFContents) -> Config:
    return standard(file) | {"norm_topk_prob": True}


def _olmo2(file: GGUFContents) -> Config:
    """Reads the "olmo2" architecture, which OLMo 3 files declare too."""
    config = standard(file)
    if not config["sliding_window"]:
        return config
    sliding_rope = file.renamed(rope_theta="rope.freq_base_swa")
    return config | {"model_type": "olmo3", "rope_parameters": {SLIDING: sliding_rope}}


def _glm4_moe(file: GGUFContents) -> Config:
    config = with_partial_rotary_factor(file, standard(file)) | sigmoid_experts(file)
    return config | {"use_qk_norm": bool(file.rows_of("attn_q_norm.weight"))}


def _deepseek2(file: GGUFContents) -> Config:
    """Reads the "deepseek2" architecture, which DeepSeek-V3 and GLM's Flash models declare too."""
    config, settings = standard(file) | sigmoid_experts(file), file.settings
    if not file.rows_of("exp_probs_b.bias"):  # Only DeepSeek-V2 has no biases in its routing.
        config["model_type"] = "deepseek_v2"
    # Older files do not record that DeepSeek-V3 and R1 choose from 4 of 8 groups of experts.
    sizes = config["hidden_size"], config.get("num_experts")
    if "expert_group_count" not in settings and sizes == _DEEPSEEK_V3_WIDTH_AND_EXPERTS:
        config |= {"n_group": 8, "topk_group": 4}
    if config["rope_scaling"] and (tenth := settings.get("rope.scaling.yarn_log_multiplier")):
        config["rope_scaling"] |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * tenth, 6))
    # Older files have the sizes of the uncompressed heads under the plain keys.
    key_dim, value_dim = (
        settings.get(f"attention.{kind}_length_mla") or settings[f"attention.{kind}_length"]
        for kind in ("key", "value")
    )
    return config | {
        "q_lora_rank": settings.get("attention.q_lora_rank"),
        "kv_lora_rank": settings["attention.kv_lora_rank"],
        "qk_rope_head_dim": settings["rope.dimension_count"],
        "qk_nope_head_dim": key_dim - settings["rope.dimension_count"],
        "v_head_dim": value_dim,
        "attention_bias": bool(file.rows_of("attn_kv_a_mqa.bias")),
    }


def _gemma2(file: GGUFContents) -> Config:
    config = standard(file) | file.renamed(attn_logit_softcapping="attn_logit_softcapping")
    config["sliding_window"] = config["sliding_window"] or 4096  # the earliest files lack it
    return _with_query_scale(config, layers_of_27b=46)


def _with_query_scale(config: Config, layers_of_27b: int) -> Config:
    """GGUF lacks query_pre_attn_scalar. It is the head size in every Gemma but the 27B ones."""
    by_width = config["hidden_size"] // config["num_attention_heads"]
    is_largest = config["num_hidden_layers"] == layers_of_27b
    return config | {"query_pre_attn_scalar": by_width if is_largest else config["head_dim"]}


def _gemma3(file: GGUFContents) -> Config:
    config = standard(file) | file.renamed(rope_local_base_freq="rope.freq_base_swa")
    pattern = file.settings.get("attention.sliding_window_pattern", 6)
    if not isinstance(pattern, list):
        config["sliding_window_pattern"] = pattern if config["sliding_window"] else 1
    return _with_query_scale(config, layers_of_27b=62)


def _gemma_embedding(file: GGUFContents) -> Config:
    return _gemma3(file) | {"model_type": "gemma3", "use_bidirectional_attention": True}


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
    if isinstance(kv_heads := file.settings.get("attention.head_count_kv"), list):
        config["num_key_value_heads"] = kv_heads[kinds.index(SLIDING)]
        config["num_global_key_value_heads"] = kv_heads[-1]
    sliding_rope = {"rope_theta": config.get("rope_local_base_freq", 10000)}
    has_values = file.layers_with("attn_v.weight", "attn_qkv.weight")[kinds.index(FULL)]
    # Files do not say it, but only the models with per-layer embeddings read images causally.
    reads_images_causally = config.get("hidden_size_per_layer_input")
    return config | {
        "use_bidirectional_attention": None if reads_images_causally else "vision",
        "attention_k_eq_v": not has_values,
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in file.tensors,
        "rope_parameters": {FULL: config["rope_scaling"], SLIDING: sliding_rope},
    }


@dataclass(frozen=True)
class Family:
    """Says how the files of one GGUF architecture become a transformers model."""

    model_type: str
    configure: Callable[[GGUFContents], Config] = standard
    names: Names = names.LLAMA
    # The converter has put the query and key rows that RoPE rotates together side by side.
    interleaved: bool = False
    projectors: tuple[str, ...] = ()  # the types of mmproj file that may come with it


_QWEN_VL = ("qwen3vl_merger",)
FAMILIES = {
    "bert": Family("bert", encoders.bert_or_distilbert, names.BERT),
    "deepseek2": Family("deepseek_v3", _deepseek2, names.DEEPSEEK),
    "gemma-embedding": Family("gemma3", _gemma_embedding, names.GEMMA3),
    "gemma2": Family("gemma2", _gemma2, names.GEMMA3),
    "gemma3": Family("gemma3", _gemma3, names.GEMMA3, projectors=("gemma3",)),
    "gemma4": Family("gemma4", _gemma4, names.GEMMA4, projectors=("gemma4v", "gemma4uv")),
    "glm4moe": Family("glm4_moe", _glm4_moe, names.DEEPSEEK),
    "gpt-oss": Family("gpt_oss", _gpt_oss, names.GPT_OSS),
    "gpt2": Family("gpt2", _gpt2, names.GPT2),
    "granite": Family("granite", hybrids.granite, interleaved=True),
    "granitehybrid": Family(
        "granitemoehybrid", hybrids.granite_hybrid, names.GRANITE, interleaved=True
    ),
    "granitemoe": Family("granitemoeshared", hybrids.granite, names.GRANITE, interleaved=True),
    "lfm2": Family("lfm2", hybrids.lfm2, names.LFM),
    "lfm2moe": Family("lfm2_moe", hybrids.lfm2, names.LFM),
    "lfm3": Family("lfm3", hybrids.lfm3, names.LFM),
    "llama": Family("llama", _llama, interleaved=True, projectors=("idefics3",)),
    "mistral3": Family("mistral", _mistral3, interleaved=True),
    "modern-bert": Family("modernbert", encoders.modern_bert, names.MODERN_BERT),
    "nemotron_h": Family("nemotron_h", hybrids.nemotron_h, names.NEMOTRON, interleaved=True),
    "nemotron_h_moe": Family("nemotron_h", hybrids.nemotron_h, names.NEMOTRON, interleaved=True),
    "nomic-bert": Family("nomic_bert", encoders.bert, names.NOMIC_BERT),
    "olmo2": Family("olmo2", _olmo2, names.GEMMA3),
    "phi3": Family(
        "phi3", lambda file: with_partial_rotary_factor(file, standard(file)), names.PHI3
    ),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3", encoders.qwen3),
    "qwen35": Family("qwen3_5", hybrids.qwen35, names.QWEN35, projectors=_QWEN_VL),
    "qwen35moe": Family("qwen3_5_moe", hybrids.qwen35, names.QWEN35, projectors=_QWEN_VL),
    "qwen3moe": Family("qwen3_moe", _qwen3_moe),
    "qwen3next": Family("qwen3_next", hybrids.qwen3next, names.QWEN35),
    "qwen3vl": Family("qwen3_vl", projectors=_QWEN_VL),
    "qwen3vlmoe": Family("qwen3_moe", _qwen3_moe, projectors=_QWEN_VL),
    "smollm3": Family(
        "smollm3",
        lambda file: standard(file) | file.renamed(no_rope_layers="attention.rope_pattern"),
        interleaved=True,
    ),
}
