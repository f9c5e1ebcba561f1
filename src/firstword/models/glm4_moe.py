"""GLM-4.5 and later: DeepSeek-V3's experts, with plain attention or, in Flash, latent attention."""

from dataclasses import replace

from firstword.checkpoint.settings import Settings
from firstword.models.decoder import Decoder
from firstword.models.deepseek_v3 import latent_decoder, sparse_decoder
from firstword.models.layers import Layer
from firstword.models.parts import Parts
from firstword.models.rope import read_rope


def build(config: Settings) -> Decoder:
    parts = Parts(config.with_defaults(rms_norm_eps=1e-5, partial_rotary_factor=0.5))
    rope = read_rope(parts.config, parts.head_dim, parts.context, partial=True)

    def attention(layer: int) -> Layer:
        usual = parts.attention(layer, rope, normed=config.flag("use_qk_norm", False))
        return replace(usual, out=replace(usual.out, bias=None))

    return sparse_decoder(parts, [attention(layer) for layer in parts.layers])


def build_lite(config: Settings) -> Decoder:
    defaults = {"rms_norm_eps": 1e-5, "routed_scaling_factor": 1.8, "q_lora_rank": 768}
    return latent_decoder(config.with_defaults(**defaults))
