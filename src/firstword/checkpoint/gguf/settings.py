"""Reads the settings that most GGUF architectures share, under transformers' config keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from firstword.checkpoint.floats import dequantize
from firstword.checkpoint.tensors import StoredTensor

Config = dict[str, Any]
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
FULL, SLIDING = "full_attention", "sliding_attention"
_MOST_LAYERS = 1 << 12
_SIGMOID = 2  # as a value of expert_gating_func


@dataclass(frozen=True)
class GGUFContents:
    """A file's settings and tensors, from which a family's config is worked out."""

    settings: Mapping[str, Any]  # The keys lack their architecture prefix, such as "llama.".
    tensors: Mapping[str, StoredTensor]

    def renamed(self, **keys: str) -> Config:
        """Given config_key="gguf.key" pairs, returns the file's settings under the config keys.

        A setting that the file lacks is left out.
        """
        return {ours: self.settings[key] for ours, key in keys.items() if key in self.settings}

    @property
    def num_layers(self) -> Any:
        """The number of layers, without those for multi-token prediction, which is not used."""
        extra = self.settings.get("nextn_predict_layers")
        return self.settings["block_count"] - extra if extra else self.settings.get("block_count")

    def layers_with(self, *names: str) -> list[bool]:
        """Says for each layer whether it has any of these tensors."""
        layers = range(min(self.num_layers, _MOST_LAYERS))
        return [any(f"blk.{i}.{name}" in self.tensors for name in names) for i in layers]

    def rows_of(self, name: str) -> int:
        """Gives the rows of this tensor in the first layer that has it, or 0 if none does."""
        tensors = (each for key, each in self.tensors.items() if key.endswith(f".{name}"))
        return next((tensor.shape[0] for tensor in tensors), 0)

    def numbers(self, name: str) -> list[float] | None:
        tensor = self.tensors.get(name)
        if tensor is None:
            return None
        return list(dequantize(tensor.read(), tensor.type, tensor.where).ravel().tolist())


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


def standard(file: GGUFContents) -> Config:
    """Reads the settings of a Llama-like decoder, to which a family may add its own."""
    config = file.renamed(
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
        mrope_section="rope.dimension_sections",
    )
    if file.settings.get("attention.causal") is False:
        # No family has this name, so building the model refuses it in these words.
        config["model_type"] = "a decoder with bidirectional attention"
    kv_heads = file.settings.get("attention.head_count_kv")
    if isinstance(pattern := file.settings.get("attention.sliding_window_pattern"), list):
        config["layer_types"] = [SLIDING if slides else FULL for slides in pattern]
    return config | {
        "num_hidden_layers": file.num_layers,
        # A list has a count for each layer, which is 0 in those without attention.
        "num_key_value_heads": max(kv_heads) if isinstance(kv_heads, list) else kv_heads,
        "num_deepstack_layers": file.settings.get("n_deepstack_layers", 0),
        "sliding_window": file.settings.get("attention.sliding_window"),
        "attention_bias": bool(file.rows_of("attn_q.bias") or file.rows_of("attn_qkv.bias")),
        "mlp_bias": bool(file.rows_of("ffn_up.bias")),
        "rope_scaling": _rope_scaling(file),
    }


def with_partial_rotary_factor(file: GGUFContents, config: Config) -> Config:
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    # The model multiplies the factor by the head size and rounds down. Adding a half keeps a
    # floating-point error from losing a dimension.
    rotary_dim = file.settings.get("rope.dimension_count", head_dim)
    return config | {"partial_rotary_factor": min(1, (rotary_dim + 0.5) / head_dim)}


def sigmoid_experts(file: GGUFContents) -> Config:
    """Reads the settings of DeepSeek-V3's routing, which other families have adopted."""
    groups = file.settings.get("expert_group_count") or 1
    # Files that name no function, or the number 0, are of models that use sigmoids.
    function = file.settings.get("expert_gating_func") or _SIGMOID
    return file.renamed(n_shared_experts="expert_shared_count") | {
        "scoring_func": "sigmoid" if function == _SIGMOID else f"expert_gating_func {function}",
        "n_group": groups,
        "topk_group": file.settings.get("expert_group_used_count") or groups,
        "norm_topk_prob": file.settings.get("expert_weights_norm", False),
        "routed_scaling_factor": file.settings.get("expert_weights_scale") or 1,
        "mlp_layer_types": [
            "sparse" if has else "dense" for has in file.layers_with("ffn_gate_inp.weight")
        ],
    }
