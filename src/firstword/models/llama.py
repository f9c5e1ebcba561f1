"""Llama 2 and 3, SmolLM2, TinyLlama: RMSNorm, RoPE, grouped-query attention and SwiGLU."""

from firstword.checkpoint.settings import Settings
from firstword.models.decoder import Decoder
from firstword.models.parts import Parts
from firstword.models.rope import read_rope


def build(config: Settings) -> Decoder:
    parts = Parts(config)
    rope = read_rope(config, parts.head_dim, parts.context)
    blocks = [parts.block(i, parts.attention(i, rope), parts.mlp(i)) for i in parts.layers]
    return parts.decoder(blocks)
