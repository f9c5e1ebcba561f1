"""Reads a LoRA adapter as peft saves it."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property

from firstword.arrays import Bytes
from firstword.checkpoint import safetensors
from firstword.checkpoint.adapter import Adapter, Changes
from firstword.checkpoint.settings import Settings
from firstword.checkpoint.source import Source
from firstword.checkpoint.tensors import StoredTensor, by_name
from firstword.errors import ModelError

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
        found.trains_copies = bool(self._config.get("modules_to_save"))
        for name, tensor in stored.items():
            own = name.removeprefix("base_model.model.")
            if own.endswith(".lora_B.weight"):
                module = own.removesuffix(".lora_B.weight").replace(".base_layer", "")
                down = self._down_of(tensor, stored.get(name.replace(".lora_B.", ".lora_A.")))
                up, weight = tensor, f"{module}.weight"
                if module.endswith(".experts") and len(up.shape) == 2:
                    parameter, up, down = _as_stacks(up, down, base_config)
                    weight = f"{module}.{parameter}"
                found.ups[weight], found.downs[name] = up, down
                found.scales[name] = self._scale(module, weight, rank=down.shape[-2])
            elif own.endswith(".lora_A.weight"):  # This only checks that it has its other half.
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
        if (start := str(config.get("init_lora_weights"))).lower().startswith(_CHANGES_THE_BASE):
            self.refuse(f"an initialization that changes its base model ({start:.40})")

    def _scale(self, module: str, weight: str, rank: int) -> float:
        """Gives a module's scale. The matrices show its rank, so `rank_pattern` is not read."""
        config = self._config
        patterns, parameters = config.section("alpha_pattern"), config.get("target_parameters")
        if isinstance(parameters, list) and any(f".{weight}".endswith(f".{x}") for x in parameters):
            module = weight
        try:
            keys = config.get("alpha_pattern", {})
            key = next((key for key in keys if re.match(rf"(.*\.)?({key})$", module)), None)
        except re.error as cause:
            config.refuse(f"alpha_pattern has a key that is no regular expression ({cause}).")
        alpha = config.number("lora_alpha", 8) if key is None else patterns.number(key)
        return alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)


def _as_stacks(
    up: StoredTensor, down: StoredTensor, config: Settings
) -> tuple[str, StoredTensor, StoredTensor]:
    """Takes apart the two matrices that peft keeps for all the experts of one projection.

    Their names do not say which projection that is, so it is told from their shapes.
    """
    counts = filter(config.get, ("n_routed_experts", "num_local_experts", "num_experts"))
    experts = config.size(next(counts, "num_experts"), 1)
    inner = config.size("moe_intermediate_size", config.get("intermediate_size", 1))
    (outputs, ranks), inputs = up.shape, down.shape[1]
    if ranks % experts:
        raise ModelError(f"{up.where} is not for {experts} experts. Give the adapter's own base.")
    parameter = "gate_up_proj" if outputs == 2 * inner else "up_proj"
    if inputs == inner and (inner != config.get("hidden_size") or outputs == inner):
        parameter = "down_proj"
    rank = ranks // experts
    ups = up.viewed(
        _ByExpert(up, experts), (experts, outputs, rank), up.nbytes // outputs // experts
    )
    return parameter, replace(ups, converted=True), replace(down, shape=(experts, rank, inputs))


@dataclass(frozen=True)
class _ByExpert:
    """Shows a matrix of [output, rank, expert] as [expert, output, rank]."""

    source: StoredTensor
    experts: int

    @property
    def sources(self) -> tuple[StoredTensor, ...]:
        return (self.source,)

    @cached_property
    def _rows(self) -> Bytes:
        outputs, ranks = self.source.shape
        numbers = self.source.read().reshape(outputs, ranks // self.experts, self.experts, -1)
        return numbers.transpose(2, 0, 1, 3).reshape(self.experts * outputs, -1)

    def read(self, first_row: int, rows: int) -> Bytes:
        return self._rows[first_row : first_row + rows].copy()
