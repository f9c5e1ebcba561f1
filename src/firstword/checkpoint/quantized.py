"""Safetensors checkpoints whose config says that the weights are quantized."""

from collections.abc import Mapping
from typing import Any

from firstword.errors import ModelError


def require_readable(config: Mapping[str, Any], origin: str) -> None:
    for values in (config, config.get("text_config")):
        if not isinstance(values, dict):
            continue
        if settings := values.get("quantization_config") or values.get("quantization"):
            method = settings.get("quant_method") if isinstance(settings, dict) else None
            raise ModelError(
                f"{origin}: weights quantized with {method or 'an unknown method'!r} cannot be "
                "read. Use a GGUF file of this model, or its unquantized original with --weights "
                "q8 or q4."
            )
