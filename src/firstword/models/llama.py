"""Llama 2 and 3, SmolLM2, TinyLlama: RMSNorm, RoPE, grouped-query attention and SwiGLU."""

import math

from firstword.models.layers import MAX_LAYERS, Attention, Block, Decoder, GatedMLP, Linear, RMSNorm
from firstword.models.rope import read_rope
from firstword.models.settings import Settings
from firstword.ops.interface import Cache, Matrix
from firstword.ops.packed import MAX_HEAD_DIM


def build(config: Settings) -> Decoder:
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads = config.size("num_attention_heads", most=1024)
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_attention_heads must be a multiple of num_key_value_heads.")
    head_dim = config.size("head_dim", width // heads, most=MAX_HEAD_DIM)
    context = config.size("max_position_embeddings", 2048)
    epsilon = config.number("rms_norm_eps", 1e-6)
    rope = read_rope(config, head_dim, context)

    def attention(name: str, layer: int) -> Attention:
        bias = config.flag("attention_bias", False)
        return Attention(
            query=Linear.named(f"{name}.q_proj", width, heads * head_dim, bias),
            key=Linear.named(f"{name}.k_proj", width, kv_heads * head_dim, bias),
            value=Linear.named(f"{name}.v_proj", width, kv_heads * head_dim, bias),
            out=Linear.named(f"{name}.o_proj", heads * head_dim, width, bias),
            cache=Cache(layer, kv_heads, head_dim),
            scale=1 / math.sqrt(head_dim),
            rope=rope,
        )

    def mlp(name: str) -> GatedMLP:
        bias = config.flag("mlp_bias", False)
        return GatedMLP(
            gate=Linear.named(f"{name}.gate_proj", width, inner, bias),
            up=Linear.named(f"{name}.up_proj", width, inner, bias),
            down=Linear.named(f"{name}.down_proj", inner, width, bias),
            activation=config.activation("hidden_act", "silu"),
        )

    def block(layer: int) -> Block:
        name = f"model.layers.{layer}"
        return Block(
            RMSNorm(f"{name}.input_layernorm", width, epsilon),
            attention(f"{name}.self_attn", layer),
            RMSNorm(f"{name}.post_attention_layernorm", width, epsilon),
            mlp(f"{name}.mlp"),
        )

    return Decoder(
        embedding=Matrix("model.embed_tokens.weight", config.size("vocab_size"), columns=width),
        blocks=[block(i) for i in range(config.size("num_hidden_layers", most=MAX_LAYERS))],
        final_norm=RMSNorm("model.norm", width, epsilon),
        tied=config.flag("tie_word_embeddings", False),
        max_context=context,
        optional_prefix="model.",
        unused_tensors=r".*\.rotary_emb\.inv_freq",
    )
