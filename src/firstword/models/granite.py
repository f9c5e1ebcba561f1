"""Granite: Llama with constant factors on embeddings, scores, residuals and logits.

Later ones have experts, perhaps beside a shared MLP. Granite 4 may have Mamba-2 layers and no RoPE.
"""

from collections.abc import Sequence
from dataclasses import replace

from firstword.checkpoint.settings import Settings
from firstword.checkpoint.tensor_rules import Rename, halves
from firstword.models.decoder import Decoder
from firstword.models.layers import Chain, Layer, Scale, Sum
from firstword.models.mamba import MAMBA, OLD_LAYER_TYPES, mamba
from firstword.models.parts import FULL, Parts
from firstword.models.rope import read_rope

_RENAMED = (
    Rename(r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
    Rename(r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
    Rename(r"\.mlp\.router(\.layer)?\.", ".mlp.gate."),
    Rename(r"\.shared_mlp\.output_linear\.", ".shared_mlp.down_proj."),
)


def build(config: Settings) -> Decoder:
    parts = Parts(config)
    return _decoder(parts, [FULL] * len(parts.layers), [parts.mlp(i) for i in parts.layers])


def build_moe(config: Settings) -> Decoder:
    parts = Parts(config)
    return _with_experts(parts, [FULL] * len(parts.layers))


def build_hybrid(config: Settings) -> Decoder:
    config = config.with_defaults(
        shared_intermediate_size=1024, mamba_n_heads=128, mamba_n_groups=1, mamba_d_state=256
    )
    config = config.with_values(position_embedding_type=config.get("position_embedding_type", ""))
    if config.get("mamba_d_head", "auto") == "auto":
        inner = config.size("mamba_expand", 2) * config.size("hidden_size")
        config = config.with_values(mamba_d_head=inner // config.size("mamba_n_heads"))
    parts = Parts(config)
    kinds = config.listed(
        "layer_types", [MAMBA] * len(parts.layers), (FULL, MAMBA, *OLD_LAYER_TYPES)
    )
    kinds = [OLD_LAYER_TYPES.get(kind, kind) for kind in kinds]
    if MAMBA in kinds and parts.activation != "silu":
        config.refuse("Mamba-2 needs SiLU.")
    return _with_experts(parts, kinds)


def _with_experts(parts: Parts, kinds: Sequence[str]) -> Decoder:
    config = parts.config
    shared_width = config.count("shared_intermediate_size", 0)

    def mlp(layer: int) -> Layer:
        shared = parts.mlp(layer, "shared_mlp", shared_width) if shared_width else None
        if shared and config.get("num_local_experts") == 0:
            return shared
        experts = parts.experts(f"model.layers.{layer}.mlp", config.size("intermediate_size"))
        return Sum(experts, shared) if shared else experts

    fused = halves(
        "shared_mlp.input_linear", shared_width or 1, "shared_mlp.gate_proj", "shared_mlp.up_proj"
    )
    return replace(_decoder(parts, kinds, list(map(mlp, parts.layers))), rules=(*_RENAMED, fused))


def _decoder(parts: Parts, kinds: Sequence[str], mlps: Sequence[Layer]) -> Decoder:
    config, rope = parts.config, None
    if config.get("position_embedding_type", "rope") == "rope":
        rope = read_rope(config, parts.head_dim, parts.context)
    scale = config.number("attention_multiplier", 1)
    residual = Scale(config.number("residual_multiplier", 1))

    def mixer(layer: int) -> Layer:
        if kinds[layer] == MAMBA:
            return mamba(parts, layer)
        return replace(parts.attention(layer, rope), scale=scale)

    decoder = parts.decoder(
        [parts.block(i, Chain(mixer(i), residual), Chain(mlps[i], residual)) for i in parts.layers]
    )
    return replace(
        decoder,
        on_embedding=Scale(config.number("embedding_multiplier", 1)),
        final_norm=Chain(decoder.final_norm, Scale(1 / config.number("logits_scaling", 1))),
    )
