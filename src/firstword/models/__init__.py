"""The model families: one file for each, named after its `model_type`, over shared layers.

A model is a frozen description that is built from a config, and whose `forward` is traced into a
graph. This package imports `graph` and the naming of `checkpoint`, and knows no device.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from firstword.checkpoint.pipeline import Pipeline
from firstword.checkpoint.settings import Settings
from firstword.graph.tracer import trace
from firstword.models import (
    bert,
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
    modernbert,
    mpnet,
    nemotron_h,
    nomic_bert,
    olmo2,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_next,
    smollm3,
)
from firstword.models.decoder import Decoder
from firstword.models.encoder import Encoder, float_linear
from firstword.models.rope import with_rope_base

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
# These give an encoder with its family's reranking head, which an embedding model then replaces.
_ENCODERS: dict[str, Callable[[Settings], Encoder]] = {
    "bert": bert.build,
    "camembert": bert.build_roberta,
    "distilbert": bert.build_distilbert,
    "modernbert": modernbert.build,
    "mpnet": mpnet.build,
    "nomic_bert": nomic_bert.build,
    "roberta": bert.build_roberta,
    "xlm-roberta": bert.build_roberta,
}
_MULTIMODAL = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "idefics3",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "smolvlm",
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
    family = "llama" if values["model_type"] in ("idefics3", "smolvlm") else values["model_type"]
    return config.section("text_config").with_defaults(model_type=family).with_values(**outer)


def build_model(config: Settings) -> Decoder:
    family = str(config.get("model_type"))
    if family in _ENCODERS:
        config.refuse(f"the architecture {family!r} embeds or reranks, and generates no text.")
    if family.removesuffix("_text") not in _FAMILIES:
        supported = ", ".join([*_FAMILIES, *_ENCODERS])
        config.refuse(f"the architecture {family!r} is not supported. These are: {supported}.")
    return _FAMILIES[family.removesuffix("_text")](with_rope_base(config))


def build_encoder(config: Settings, pipeline: Pipeline) -> Encoder:
    if (family := str(config.get("model_type"))) in _ENCODERS:
        encoder = _ENCODERS[family](config)
    else:
        encoder = Encoder.of_decoder(build_model(config))
        if not config.flag("is_causal", True):
            if any(cache.window for cache in trace(encoder.forward).caches):
                config.refuse("is_causal must be true in a model with a sliding window.")
            encoder = replace(encoder, opens_attention=True)
        # llama.cpp's converter gives a judge two outputs: the logits of "yes" and "no".
        outputs = config.size("score_outputs", 1, most=2)
        score = float_linear("score", encoder.embedding.columns, outputs, bias=False)
        encoder = replace(encoder, pooling="lasttoken", head=score)
    if pipeline.task == "rerank":
        return encoder
    width = encoder.embedding.columns
    for dense in pipeline.dense:
        if dense.inputs != width:
            config.refuse(f"{dense.name} takes {dense.inputs} numbers, but would get {width}.")
        width = dense.outputs
    return encoder.for_vectors(pipeline)
