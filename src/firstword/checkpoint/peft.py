"""Reads a LoRA adapter as peft saves it."""

import math
import re

from firstword.checkpoint import safetensors
from firstword.checkpoint.adapter import Adapter, Changes
from firstword.checkpoint.settings import Settings
from firstword.checkpoint.source import Source
from firstword.checkpoint.tensors import by_name

CONFIG = "adapter_config.json"
# peft's settings for what is more than a sum of low-rank terms, each with the words for it.
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
    "lora_bias": "a bias of its own",
    "trainable_token_indices": "replaced embeddings",
}
# These change the base model's weights before training, so the adapter fits only the changed ones.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class PeftAdapter(Adapter):
    def __init__(self, source: Source) -> None:
        super().__init__(source.name, source)
        source.get(CONFIG, "Give a folder that peft saved, or a GGUF adapter's file.")
        self._config = Settings(source.optional_json(CONFIG), f"{CONFIG} of {source.name}")
        base = self._config.get("base_model_name_or_path")
        self.base = base if isinstance(base, str) and base else None

    def changes(self, base_config: Settings) -> Changes:
        self._check_settings()
        remedy = "Pickled .bin weights are not read: save the adapter as safetensors."
        path = self.source.get("adapter_model.safetensors", remedy)
        stored, found = by_name(safetensors.read_header(path)), Changes()
        for name, tensor in stored.items():
            own = name.removeprefix("base_model.model.")
            if own.endswith(".lora_B.weight"):
                module = own.removesuffix(".lora_B.weight")
                down = self._down_of(tensor, stored.get(name.replace(".lora_B.", ".lora_A.")))
                found.ups[f"{module}.weight"], found.downs[name] = tensor, down
                found.scales[name] = self._scale(module, rank=down.shape[0])
            elif own.endswith(".lora_A.weight"):
                self._down_of(stored.get(name.replace(".lora_A.", ".lora_B."), tensor), tensor)
            elif ".lora_embedding_" in own:
                self.refuse(f"a change to the embeddings ({own})")
            else:
                found.copies[own.replace(".base_layer.", ".")] = tensor
        return found

    def _check_settings(self) -> None:
        config = self._config
        if (kind := config.get("peft_type", "LORA")) != "LORA":
            self.refuse(f"the type {kind!r:.40} instead of LoRA")
        for key, words in _UNSUPPORTED.items():
            if config.get(key):
                self.refuse(f"{words} ({key})")
        if config.get("target_parameters"):
            self.refuse("a change to experts (target_parameters)")
        if (start := str(config.get("init_lora_weights"))).lower().startswith(_CHANGES_THE_BASE):
            self.refuse(f"an initialization that changes its base model ({start:.40})")

    def _scale(self, module: str, rank: int) -> float:
        """A module's rank is that of its matrices, so `rank_pattern` need not be read."""
        config = self._config
        patterns = config.section("alpha_pattern")
        try:
            keys = config.get("alpha_pattern", {})
            key = next((key for key in keys if re.match(rf"(.*\.)?({key})$", module)), None)
        except re.error as cause:
            config.refuse(f"alpha_pattern has a key that is no regular expression ({cause}).")
        alpha = config.number("lora_alpha", 8) if key is None else patterns.number(key)
        return alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)
