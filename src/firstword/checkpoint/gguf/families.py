"""What each family's settings and tensors are called in GGUF."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Family:
    settings: Mapping[str, str]  # key under the architecture: key in config.json
    outer: Mapping[str, str]
    layer_prefix: str
    inner: Mapping[str, str]
    # Tensors whose RoPE pairs the converter made neighbours, and the setting that counts heads.
    interleaved: Mapping[str, str] = field(default_factory=dict)

    def tensor_name(self, name: str) -> str:
        """An unknown name stays as it is, to be refused as surplus."""
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        if match and match[1] and match[2] in self.inner:
            return f"{self.layer_prefix}.{match[1]}.{self.inner[match[2]]}.{match[3]}"
        if match and not match[1] and match[2] in self.outer:
            return f"{self.outer[match[2]]}.{match[3]}"
        return name


FAMILIES = {
    "gpt2": Family(
        settings={
            "block_count": "n_layer",
            "context_length": "n_positions",
            "embedding_length": "n_embd",
            "feed_forward_length": "n_inner",
            "attention.head_count": "n_head",
            "attention.layer_norm_epsilon": "layer_norm_epsilon",
        },
        outer={
            "token_embd": "transformer.wte",
            "position_embd": "transformer.wpe",
            "output_norm": "transformer.ln_f",
            "output": "lm_head",
        },
        layer_prefix="transformer.h",
        inner={
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
    ),
    "llama": Family(
        settings={
            "block_count": "num_hidden_layers",
            "context_length": "max_position_embeddings",
            "embedding_length": "hidden_size",
            "feed_forward_length": "intermediate_size",
            "attention.head_count": "num_attention_heads",
            "attention.head_count_kv": "num_key_value_heads",
            "attention.key_length": "head_dim",
            "attention.layer_norm_rms_epsilon": "rms_norm_eps",
            "rope.freq_base": "rope_theta",
        },
        outer={
            "token_embd": "model.embed_tokens",
            "output_norm": "model.norm",
            "output": "lm_head",
        },
        layer_prefix="model.layers",
        inner={
            "attn_norm": "input_layernorm",
            "attn_q": "self_attn.q_proj",
            "attn_k": "self_attn.k_proj",
            "attn_v": "self_attn.v_proj",
            "attn_output": "self_attn.o_proj",
            "ffn_norm": "post_attention_layernorm",
            "ffn_gate": "mlp.gate_proj",
            "ffn_up": "mlp.up_proj",
            "ffn_down": "mlp.down_proj",
        },
        interleaved={"attn_q": "attention.head_count", "attn_k": "attention.head_count_kv"},
    ),
}
