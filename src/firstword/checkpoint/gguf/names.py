"""Translates GGUF's tensor names into those of transformers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Names:
    """One family's tables from GGUF names to transformers names.

    `inner` is for the tensors of a layer, whose names start with `layer_prefix` and the layer's
    number, and `outer` is for the rest. A key without .weight or .bias stands for both.
    """

    outer: Mapping[str, str]
    layer_prefix: str
    inner: Mapping[str, str]

    def with_inner(self, **inner: str) -> "Names":
        return replace(self, inner={**self.inner, **inner})

    def translate(self, name: str) -> str:
        """Returns a tensor's transformers name. An unknown name is kept, to be refused later."""
        layer = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
        prefix, table = (
            (f"{self.layer_prefix}.{layer[1]}.", self.inner) if layer else ("", self.outer)
        )
        key = layer[2] if layer else name
        stem, _, kind = key.rpartition(".")
        if key in table:
            return prefix + table[key]
        return f"{prefix}{table[stem]}.{kind}" if stem in table else name


def projection_of(name: str) -> str:
    """Gives "attn_q" for "blk.0.attn_q.weight"."""
    return name.rpartition(".")[0].rpartition(".")[2]


GPT2 = Names(
    {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
    },
    "transformer.h",
    {
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
)
LLAMA = Names(
    {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
        "cls.output": "score",
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
    "model.layers",
    {
        "attn_norm": "input_layernorm",
        **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
        **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
        "ffn_gate_inp": "mlp.gate",
        **{f"ffn_{x}_exps": f"mlp.experts.{x}_proj" for x in ("gate", "up", "gate_up", "down")},
    },
)
PHI3 = LLAMA.with_inner(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj")
GEMMA3 = LLAMA.with_inner(
    ffn_norm="pre_feedforward_layernorm", post_ffw_norm="post_feedforward_layernorm"
)
GEMMA4 = GEMMA3.with_inner(
    inp_gate="per_layer_input_gate",
    proj="per_layer_projection",
    post_norm="post_per_layer_input_norm",
    ffn_gate_inp="router.proj",
    pre_ffw_norm_2="pre_feedforward_layernorm_2",
    post_ffw_norm_1="post_feedforward_layernorm_1",
    post_ffw_norm_2="post_feedforward_layernorm_2",
    **{f"ffn_{x}_exps": f"experts.{x}_proj" for x in ("gate", "up", "gate_up", "down")},
    **{
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
    },
)
QWEN35 = LLAMA.with_inner(
    attn_qkv="linear_attn.in_proj_qkv",
    attn_gate="linear_attn.in_proj_z",
    ssm_in="linear_attn.in_proj_qkvz",
    ssm_ba="linear_attn.in_proj_ba",
    ssm_alpha="linear_attn.in_proj_a",
    ssm_beta="linear_attn.in_proj_b",
    ssm_a="linear_attn.A_log",
    ssm_conv1d="linear_attn.conv1d",
    ssm_norm="linear_attn.norm",
    ssm_out="linear_attn.out_proj",
    ffn_gate_inp_shexp="mlp.shared_expert_gate",
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
    **{"ssm_dt.bias": "linear_attn.dt_bias"},
)
GPT_OSS = LLAMA.with_inner(**{"attn_sinks.weight": "self_attn.sinks"})
_SIGMOID_EXPERTS = LLAMA.with_inner(
    **{f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in ("gate", "up", "down")},
    **{"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"},
)
DEEPSEEK = _SIGMOID_EXPERTS.with_inner(
    attn_kv_a_mqa="self_attn.kv_a_proj_with_mqa",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q_a", "q_b", "k_b", "v_b", "kv_b")},
    **{f"attn_{x}_a_norm": f"self_attn.{x}_a_layernorm" for x in ("q", "kv")},
)
_MAMBA = {
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
}
GRANITE = LLAMA.with_inner(
    **_MAMBA,
    **{
        f"ffn_{x}{suffix}": f"shared_mlp.{x}_proj"
        for x in ("gate", "up", "down")
        for suffix in ("", "_shexp")
    },
)
NEMOTRON = _SIGMOID_EXPERTS.with_inner(
    **_MAMBA, ffn_latent_down="mlp.fc1_latent_proj", ffn_latent_up="mlp.fc2_latent_proj"
)
LFM = replace(_SIGMOID_EXPERTS, outer={**LLAMA.outer, "token_embd_norm": "model.norm"}).with_inner(
    attn_gate="self_attn.g_proj",
    post_attention_norm="post_operator_norm",
    post_ffw_norm="post_ffn_norm",
    **{f"shortconv.{x}": f"conv.{x}" for x in ("conv", "in_proj", "out_proj")},
)
BERT = Names(
    {
        "token_embd": "embeddings.word_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "position_embd": "embeddings.position_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
        "cls": "pooler.dense",
        "cls.output": "classifier",
    },
    "encoder.layer",
    {
        "attn_q": "attention.self.query",
        "attn_k": "attention.self.key",
        "attn_v": "attention.self.value",
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    },
)
NOMIC_BERT = Names(
    BERT.outer,
    "encoder.layers",
    {
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.out_proj",
        "attn_output_norm": "norm1",
        "ffn_up": "mlp.fc11",
        "ffn_gate": "mlp.fc12",
        "ffn_down": "mlp.fc2",
        "layer_output_norm": "norm2",
    },
)
MODERN_BERT = Names(
    {
        "token_embd": "model.embeddings.tok_embeddings",
        "token_embd_norm": "model.embeddings.norm",
        "output_norm": "model.final_norm",
        "cls": "head.dense",
        "cls.norm": "head.norm",
        "cls.output": "classifier",
    },
    "model.layers",
    {
        "attn_norm": "attn_norm",
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.Wo",
        "ffn_norm": "mlp_norm",
        "ffn_up": "mlp.Wi",
        "ffn_down": "mlp.Wo",
    },
)
