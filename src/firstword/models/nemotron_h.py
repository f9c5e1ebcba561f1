"""Nemotron-H: each layer is just one of Mamba-2, attention without RoPE, an MLP, or experts."""

from dataclasses import replace

from firstword.checkpoint.settings import Settings
from firstword.checkpoint.tensor_rules import Rename
from firstword.models.decoder import Decoder
from firstword.models.layers import MLP, Chain, Layer, Linear, Residual, Sum
from firstword.models.mamba import MAMBA, OLD_LAYER_TYPES, mamba
from firstword.models.parts import FULL, Parts

_LETTERS = {"M": MAMBA, "*": FULL, "-": "mlp", "E": "moe"}
_RENAMED = (
    Rename(r"^backbone\.", "model."),
    Rename(r"^model\.embeddings?\.", "model.embed_tokens."),
    Rename(r"^model\.norm_f\.", "model.norm."),
    Rename(r"(\.\d+)\.norm\.", r"\1.input_layernorm."),
    Rename(r"\.mixer\.(?=[qkvo]_proj)", ".self_attn."),
    Rename(r"\.mixer\.(?=in_proj|out_proj|conv1d|norm|dt_bias|A_log|D$)", ".mamba."),
    Rename(r"\.mixer\.", ".mlp."),
)


def build(config: Settings) -> Decoder:
    kinds = _layer_kinds(config)
    if config.activation("mamba_hidden_act", "silu") != "silu":
        config.refuse("Mamba-2 needs SiLU.")
    config = config.with_defaults(
        head_dim=config.get("attention_head_dim", 128),
        num_key_value_heads=8,
        mamba_n_groups=config.get("n_groups", 8),
        mamba_d_conv=config.get("conv_kernel"),
        mamba_conv_bias=config.get("use_conv_bias"),
    ).with_values(
        num_hidden_layers=len(kinds),
        rms_norm_eps=config.number("layer_norm_epsilon", 1e-5),
        hidden_act=config.get("mlp_hidden_act", "relu2"),
        mamba_n_heads=config.size("mamba_num_heads", 128),
        mamba_d_head=config.size("mamba_head_dim", 64),
        mamba_d_state=config.size("ssm_state_size", 128),
        mamba_proj_bias=config.flag("use_bias", False),
    )
    parts = Parts(config)

    def mixer(layer: int) -> Layer:
        name = f"model.layers.{layer}.mlp"
        if kinds[layer] == MAMBA:
            return mamba(parts, layer)
        if kinds[layer] == FULL:
            return parts.attention(layer, rope=None)
        if kinds[layer] == "moe":
            return _experts(parts, name)
        return _mlp(parts, name, config.size("intermediate_size"))

    norms = [parts.norm(f"model.layers.{layer}.input_layernorm") for layer in parts.layers]
    blocks = [Residual(norms[layer], mixer(layer)) for layer in parts.layers]
    return replace(parts.decoder(blocks), rules=_RENAMED)


def _layer_kinds(config: Settings) -> list[str]:
    keys = "layers_block_type", "layer_types", "hybrid_override_pattern"
    listed = next(filter(None, map(config.get, keys)), None)
    spellings = _LETTERS | OLD_LAYER_TYPES | {kind: kind for kind in _LETTERS.values()}
    if not isinstance(listed, str | list) or not all(str(kind) in spellings for kind in listed):
        config.refuse("hybrid_override_pattern must be made of M, *, - and E.")
    return [spellings[kind] for kind in listed]


def _mlp(parts: Parts, name: str, inner: int) -> MLP:
    bias = parts.config.flag("mlp_bias", False)
    return MLP(
        up=Linear.named(f"{name}.up_proj", parts.width, inner, bias),
        down=Linear.named(f"{name}.down_proj", inner, parts.width, bias),
        activation=parts.activation,
    )


def _experts(parts: Parts, name: str) -> Layer:
    """In some models the experts work in a narrower space, with a projection at each end."""
    config = parts.config
    width, bias = config.size("moe_latent_size", parts.width), config.flag("mlp_bias", False)
    experts = parts.experts(name, config.size("moe_intermediate_size"), width=width)
    experts = replace(experts, routing=parts.sigmoid_routing(name), gates=())
    routed: Layer = experts
    if config.get("moe_latent_size"):
        narrow = Linear.named(f"{name}.fc1_latent_proj", parts.width, width, bias)
        widen = Linear.named(f"{name}.fc2_latent_proj", width, parts.width, bias)
        routed = Chain(replace(experts, on_input=narrow), widen)
    shared_width = config.size("moe_shared_expert_intermediate_size")
    return Sum(routed, _mlp(parts, f"{name}.shared_experts", shared_width))
