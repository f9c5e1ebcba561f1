"""DeepSeek-V3: latent attention, and experts that are chosen by sigmoids, beside shared ones."""

from collections.abc import Sequence
from dataclasses import replace

from firstword.checkpoint.settings import Settings
from firstword.models.decoder import Decoder
from firstword.models.latent_attention import LatentParts
from firstword.models.layers import Layer, Sum
from firstword.models.parts import Parts


def build(config: Settings) -> Decoder:
    defaults = {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "q_lora_rank": 1536}
    return latent_decoder(config.with_defaults(first_k_dense_replace=3, **defaults))


def latent_decoder(config: Settings) -> Decoder:
    parts = Parts(config.with_values(num_key_value_heads=1, head_dim=None))
    latent = LatentParts(parts)
    decoder = sparse_decoder(parts, [latent.attention(layer) for layer in parts.layers])
    return replace(decoder, rules=latent.rules())


def sparse_decoder(parts: Parts, attentions: Sequence[Layer]) -> Decoder:
    """The first few layers have a plain MLP, and the others have experts."""
    config = parts.config
    if (scoring := config.get("scoring_func", "sigmoid")) != "sigmoid":
        config.refuse(f"its experts are scored by {scoring!r}, and only sigmoid is supported.")
    dense = config.count("first_k_dense_replace", 1)
    usual = ["dense" if layer < dense else "sparse" for layer in parts.layers]
    kinds = config.listed("mlp_layer_types", usual, ("dense", "sparse"))

    def mlp(layer: int) -> Layer:
        if kinds[layer] == "dense":
            return parts.mlp(layer)
        name, inner = f"model.layers.{layer}.mlp", config.size("moe_intermediate_size")
        experts = replace(parts.experts(name, inner), routing=parts.sigmoid_routing(name))
        shared_width = inner * config.size("n_shared_experts", 1)
        return Sum(experts, parts.mlp(layer, "mlp.shared_experts", shared_width))

    decoder = parts.decoder([parts.block(i, attentions[i], mlp(i)) for i in parts.layers])
    # The layers for multi-token prediction follow the model's own, and are not used.
    extra = range(config.count("num_nextn_predict_layers", 1, most=16))
    unused = [rf"model\.layers\.{len(parts.layers) + index}\..*" for index in extra]
    return replace(decoder, unused_tensors="|".join([decoder.unused_tensors, *unused]))
