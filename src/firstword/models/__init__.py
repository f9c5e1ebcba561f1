"""One file a family, named after its `model_type`."""

from firstword.models import gpt2, llama
from firstword.models.layers import Decoder
from firstword.models.settings import Settings

_FAMILIES = {"gpt2": gpt2.build, "llama": llama.build}


def build_model(config: Settings) -> Decoder:
    family = str(config.get("model_type"))
    if family not in _FAMILIES:
        config.refuse(
            f"the architecture {family!r} is not supported. These are: {', '.join(_FAMILIES)}."
        )
    if config.get("quantization_config"):
        method = config.section("quantization_config").get("quant_method", "an unknown method")
        config.refuse(
            f"weights quantized with {method!r} cannot be read. Use the unquantized model."
        )
    return _FAMILIES[family](config)
