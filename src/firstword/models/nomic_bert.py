"""Nomic BERT: BERT with RoPE and a gated MLP, and without biases."""

from dataclasses import replace

from firstword.checkpoint.settings import Settings
from firstword.models.bert import BERT_HEAD, EncoderParts, with_renamed
from firstword.models.encoder import Encoder
from firstword.models.layers import Chain, GatedMLP, Linear, Rotate
from firstword.models.rope import read_rope

# The published configs have the keys of Nomic's own code, which are on the right.
_OLDER_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
    "max_position_embeddings": "n_positions",
    "rope_theta": "rotary_emb_base",
}
# That code has variants, of which only these are supported.
_REQUIRED = {
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "prenorm": False,
    "causal": False,
    "use_rms_norm": False,
    "moe_every_n_layers": 0,
}


def build(config: Settings) -> Encoder:
    for key, value in _REQUIRED.items():
        if config.get(key, value) != value:
            config.refuse(f"{key} is {config.get(key)!r:.40}, but only {value!r} is supported.")
    older = {key: config.get(old) for key, old in _OLDER_KEYS.items() if config.get(old)}
    usual = {"hidden_act": "silu", "rope_theta": 1000, "max_position_embeddings": 2048}
    config = config.with_defaults(**usual | older)
    parts = EncoderParts(config)
    if config.get("rotary_scaling_factor"):  # RoPE would stretch for each text that is longer
        parts.context = min(parts.context, config.size("max_trained_positions", 2048))
    width, rotate = parts.width, Rotate(read_rope(config, parts.head_dim, parts.context))

    def block(layer: int) -> Chain:
        name = f"encoder.layers.{layer}"
        qkv = Linear.named(f"{name}.attn.Wqkv", width, 3 * width).split([width] * 3)
        out = Linear.named(f"{name}.attn.out_proj", width, width)
        attention = replace(parts.both_ways(layer, qkv, out), on_query=rotate, on_key=rotate)
        mlp = GatedMLP(
            gate=Linear.named(f"{name}.mlp.fc12", width, parts.inner),
            up=Linear.named(f"{name}.mlp.fc11", width, parts.inner),
            down=Linear.named(f"{name}.mlp.fc2", parts.inner, width),
            activation=parts.activation,
        )
        return parts.post_norm_block(attention, mlp, (f"{name}.norm1", f"{name}.norm2"))

    encoder = parts.encoder(list(map(block, parts.layers)), first_position=None, head=BERT_HEAD)
    return with_renamed(encoder, {r"^emb_ln\.": "embeddings.LayerNorm."})
