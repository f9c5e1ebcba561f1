"""The vision towers, which turn an image into vectors that stand among a prompt's embeddings."""

from collections.abc import Callable

from firstword.checkpoint.settings import Settings
from firstword.models.vision import gemma3, gemma4, idefics3, qwen3_vl
from firstword.models.vision.tower import Configs, Tower

TOWERS: dict[str, Callable[[Configs], Tower]] = {
    "gemma3": gemma3.build,
    "gemma4": gemma4.build,
    "gemma4_unified": gemma4.build_unified,
    "idefics3": idefics3.build,
    "qwen3_5": qwen3_vl.build,
    "qwen3_5_moe": qwen3_vl.build,
    "qwen3_vl": qwen3_vl.build,
    "qwen3_vl_moe": qwen3_vl.build,
    "smolvlm": idefics3.build,
}


def with_image_inputs(text: Settings, model: Settings, image_tokens: int | None) -> Settings:
    """Tells a text model to take images. A GGUF model gives its number of DeepStack layers."""
    tapped = text.count("num_deepstack_layers", len(qwen3_vl.tapped_blocks(model)), most=64)
    return text.with_values(image_vectors=1 + tapped, image_tokens=image_tokens)


def build_tower(configs: Configs) -> Tower:
    if (family := str(configs.model.get("model_type"))) not in TOWERS:
        configs.model.refuse(
            f"the vision tower of {family!r} is not supported. These are: {', '.join(TOWERS)}."
        )
    return TOWERS[family](configs)
