"""SmolLM3: Llama with no RoPE in every fourth layer."""

from firstword.checkpoint.settings import Settings
from firstword.models.decoder import Decoder
from firstword.models.parts import Parts
from firstword.models.rope import read_rope


def build(config: Settings) -> Decoder:
    config = config.with_defaults(rope_theta=2e6, tie_word_embeddings=True)
    parts, interval = Parts(config), config.size("no_rope_layer_interval", 4)
    rope = read_rope(config, parts.head_dim, parts.context)
    # Despite its name, the list has a 1 for each layer with RoPE.
    turns = config.listed("no_rope_layers", [(i + 1) % interval > 0 for i in parts.layers], (0, 1))
    slides = config.flag("use_sliding_window", False)
    windows = parts.windows(lambda layer: slides and not turns[layer])
    attentions = [parts.attention(i, rope if turns[i] else None, windows[i]) for i in parts.layers]
    return parts.decoder([parts.block(i, attentions[i], parts.mlp(i)) for i in parts.layers])
