"""GPT-2: LayerNorm, learned positions, biases and GELU. Its matrices are stored transposed."""

import math

from firstword.checkpoint.settings import Settings
from firstword.graph.caches import KVCache
from firstword.graph.weights import Matrix
from firstword.models.decoder import MAX_HEAD_DIM, MAX_LAYERS, Decoder
from firstword.models.layers import MLP, AddEmbedding, Attention, Chain, LayerNorm, Linear, Residual


def build(config: Settings) -> Decoder:
    width, heads = config.size("n_embd"), config.size("n_head", most=1024)
    head_dim = width // heads
    if width % heads or head_dim > MAX_HEAD_DIM:
        config.refuse(f"n_embd must be n_head times a head size of at most {MAX_HEAD_DIM}.")
    inner, context = config.size("n_inner", 4 * width), config.size("n_positions", 1024)
    epsilon = config.number("layer_norm_epsilon", 1e-5)

    def block(layer: int) -> Chain:
        name = f"transformer.h.{layer}"

        def linear(part: str, inputs: int, outputs: int) -> Linear:
            return Linear.named(f"{name}.{part}", inputs, outputs, bias=True, transposed=True)

        scale = 1 / math.sqrt(head_dim) if config.flag("scale_attn_weights", True) else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx", False):
            scale /= layer + 1
        query, key, value = linear("attn.c_attn", width, 3 * width).split([width] * 3)
        out = linear("attn.c_proj", width, width)
        attention = Attention(query, key, value, out, KVCache(layer, heads, head_dim), scale)
        activation = config.activation("activation_function", "gelu_new")
        mlp = MLP(linear("mlp.c_fc", width, inner), linear("mlp.c_proj", inner, width), activation)
        return Chain(
            Residual(LayerNorm(f"{name}.ln_1", width, epsilon), attention),
            Residual(LayerNorm(f"{name}.ln_2", width, epsilon), mlp),
        )

    return Decoder(
        embedding=Matrix("transformer.wte.weight", config.size("vocab_size"), columns=width),
        on_embedding=AddEmbedding(
            Matrix("transformer.wpe.weight", context, columns=width, keep_floats=True), "position"
        ),
        blocks=[block(i) for i in range(config.size("n_layer", most=MAX_LAYERS))],
        final_norm=LayerNorm("transformer.ln_f", width, epsilon),
        tied=config.flag("tie_word_embeddings", True),
        max_context=context,
        optional_prefix="transformer.",
        unused_tensors=r".*\.attn\.(masked_)?bias",
    )
