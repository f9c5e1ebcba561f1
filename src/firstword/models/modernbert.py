"""ModernBERT: RoPE, a gated MLP, norms before each part, and windows in two layers of three."""

from dataclasses import replace

from firstword.checkpoint.matching import Naming
from firstword.checkpoint.pipeline import TextPooling
from firstword.checkpoint.settings import Settings
from firstword.graph.weights import Matrix
from firstword.models.bert import EncoderParts
from firstword.models.encoder import Activate, Encoder, float_linear
from firstword.models.layers import Chain, GatedMLP, LayerNorm, Linear, Residual, Rotate
from firstword.models.parts import FULL, SLIDING
from firstword.models.rope import read_rope

_BASES = {FULL: ("global_rope_theta", 160000), SLIDING: ("local_rope_theta", 10000)}


def build(config: Settings) -> Encoder:
    config = config.with_defaults(max_position_embeddings=8192).with_values(
        hidden_act=config.get("hidden_activation", "gelu"),
        layer_norm_eps=config.number("norm_eps", 1e-5),
        position_embedding_type=None,  # some configs have one, which nothing reads
    )
    parts, period = EncoderParts(config), config.size("global_attn_every_n_layers", 3)
    width, inner = parts.width, parts.inner
    usual = [SLIDING if layer % period else FULL for layer in parts.layers]
    kinds = config.listed("layer_types", usual, (FULL, SLIDING))
    windows = {FULL: 0, SLIDING: config.size("local_attention", 128) // 2 + 1}

    def rotation(kind: str) -> Rotate:
        based = config.with_values(rope_theta=config.number(*_BASES[kind]))
        own = config.section("rope_parameters").section(kind)
        scaling = config.section("rope_scaling") if config.get("rope_scaling") else own
        return Rotate(read_rope(based, parts.head_dim, parts.context, scaling))

    def norm(name: str) -> LayerNorm:
        return replace(parts.layer_norm(name), bias=config.flag("norm_bias", False))

    def block(layer: int) -> Chain:
        name, rotate = f"model.layers.{layer}", rotation(kinds[layer])
        bias = config.flag("attention_bias", False)
        qkv = Linear.named(f"{name}.attn.Wqkv", width, 3 * width, bias).split([width] * 3)
        out = Linear.named(f"{name}.attn.Wo", width, width, bias)
        attention = parts.both_ways(layer, qkv, out, windows[kinds[layer]])
        bias = config.flag("mlp_bias", False)
        gate, up = Linear.named(f"{name}.mlp.Wi", width, 2 * inner, bias).split([inner] * 2)
        down = Linear.named(f"{name}.mlp.Wo", inner, width, bias)
        return Chain(
            Residual(
                norm(f"{name}.attn_norm") if layer else None,  # the embeddings were just normalized
                replace(attention, on_query=rotate, on_key=rotate),
            ),
            Residual(norm(f"{name}.mlp_norm"), GatedMLP(gate, up, down, parts.activation)),
        )

    pooling: TextPooling = "mean" if config.get("classifier_pooling") == "mean" else "cls"
    vocab_size = config.size("vocab_size")
    return Encoder(
        embedding=Matrix("model.embeddings.tok_embeddings.weight", vocab_size, columns=width),
        on_embedding=norm("model.embeddings.norm"),
        blocks=list(map(block, parts.layers)),
        final_norm=norm("model.final_norm"),
        pooling=pooling,
        head=Chain(
            float_linear("head.dense", width, width, config.flag("classifier_bias", False)),
            Activate(config.activation("classifier_activation", "gelu")),
            norm("head.norm"),
            float_linear("classifier", width, 1),
        ),
        max_context=parts.context,
        naming=Naming("model.", unused=r"(head|decoder|classifier)\..*"),
    )
