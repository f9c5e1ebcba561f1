"""The model families: one file for each, named after its `model_type`, over shared layers.

A model is a frozen description that is built from a config, and whose `forward` is traced into a
graph. This package imports `graph` and the naming of `checkpoint`, and knows no device.
"""

from collections.abc import Mapping
from typing import Any

from firstword.models import (
    deepseek_v3,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    lfm3,
    llama,
    ministral3,
    mistral,
    nemotron_h,
    olmo2,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_next,
    smollm3,
)
from firstword.models.decoder import Decoder
from firstword.models.rope import with_rope_base
from firstword.models.settings import Settings

_FAMILIES = {
    "deepseek_v3": deepseek_v3.build,
    "gemma2": gemma2.build,
    "gemma3": gemma3.build,
    "gemma4": gemma4.build,
    "gemma4_unified": gemma4.build_unified,
    "glm4_moe": glm4_moe.build,
    "glm4_moe_lite": glm4_moe.build_lite,
    "gpt2": gpt2.build,
    "gpt_oss": gpt_oss.build,
    "granite": granite.build,
    "granitemoe": granite.build_moe,
    "granitemoehybrid": granite.build_hybrid,
    "granitemoeshared": granite.build_moe,
    "lfm2": lfm2.build,
    "lfm2_moe": lfm2.build_moe,
    "lfm3": lfm3.build,
    "llama": llama.build,
    "ministral3": ministral3.build,
    "mistral": mistral.build,
    "mixtral": mistral.build_mixtral,
    "nemotron_h": nemotron_h.build,
    "olmo2": olmo2.build,
    "olmo3": olmo2.build_olmo3,
    "phi3": phi3.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3_5": qwen3_5.build,
    "qwen3_5_moe": qwen3_5.build_moe,
    "qwen3_moe": qwen3.build_moe,
    "qwen3_next": qwen3_next.build,
    "qwen3_vl": qwen3.build_vl,
    "qwen3_vl_moe": qwen3.build_vl_moe,
    "smollm3": smollm3.build,
}
_MULTIMODAL = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
)


def text_settings(
    values: Mapping[str, Any], origin: str, max_context: int | None = None
) -> Settings:
    """Reads a config. For a multimodal model, it gives the settings of the text model."""
    config = Settings(values, origin, max_context)
    if config.get("model_type") not in _MULTIMODAL or not config.get("text_config"):
        return config
    shared = ("eos_token_id", "tie_word_embeddings")
    outer = {key: values[key] for key in shared if config.get(key) is not None}
    return (
        config.section("text_config")
        .with_defaults(model_type=values["model_type"])
        .with_values(**outer)
    )


def build_model(config: Settings) -> Decoder:
    family = str(config.get("model_type"))
    if family.removesuffix("_text") not in _FAMILIES:
        config.refuse(
            f"the architecture {family!r} is not supported. These are: {', '.join(_FAMILIES)}."
        )
    return _FAMILIES[family.removesuffix("_text")](with_rope_base(config))
