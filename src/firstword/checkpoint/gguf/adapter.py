"""Reads a LoRA adapter that llama.cpp's converter has written."""

import re
from dataclasses import replace

from firstword.checkpoint.adapter import Adapter, Changes
from firstword.checkpoint.gguf.families import FAMILIES
from firstword.checkpoint.gguf.header import read_header
from firstword.checkpoint.gguf.names import projection_of
from firstword.checkpoint.settings import Settings
from firstword.checkpoint.source import Source
from firstword.checkpoint.tensors import by_name
from firstword.errors import ModelError


class GGUFAdapter(Adapter):
    is_gguf = True

    def __init__(self, name: str, source: Source, filename: str) -> None:
        super().__init__(name, source)
        self._filename = filename
        metadata = read_header(source.get_header(filename)).metadata
        self._settings = Settings(metadata, name)
        if metadata.get("general.type") != "adapter":
            raise ModelError(f"{name} is a model, not a LoRA adapter. Give the adapter's own file.")
        url = str(metadata.get("general.base_model.0.repo_url"))
        repo = re.fullmatch(r"https://huggingface\.co/([\w.-]+/[\w.-]+)/?", url)
        self.base = repo[1] if repo else None

    def changes(self, base_config: Settings) -> Changes:
        get = self._settings.get
        if get("adapter.alora.invocation_tokens"):
            self.refuse("activated LoRA")
        if (family := FAMILIES.get(str(get("general.architecture")))) is None:
            self.refuse(f"the architecture {get('general.architecture')!r:.40}")
        heads = {}
        if family.interleaved:
            heads["attn_q"] = base_config.size("num_attention_heads")
            heads["attn_k"] = base_config.size("num_key_value_heads", heads["attn_q"])
        alpha = get("adapter.lora.alpha") and self._settings.number("adapter.lora.alpha")
        stored = by_name(read_header(self.source.get(self._filename)).tensors)
        found = Changes()
        for name, tensor in stored.items():
            weight, _, kind = name.rpartition(".")
            if weight == "token_embd.weight":
                self.refuse(f"a change to the embeddings ({name})")
            if kind == "lora_b":
                down = self._down_of(tensor, stored.get(f"{weight}.lora_a"))
                count = heads.get(projection_of(weight), 0)
                if count and tensor.shape[0] % (2 * count):
                    count = 0  # The adapter is for another base, and its shape is refused later.
                up = replace(tensor, converted=True, interleaved_heads=count)
                found.ups[family.names.translate(weight)], found.downs[name] = up, down
                found.scales[name] = alpha / down.shape[-2] if alpha else 1.0
            elif kind == "lora_a":  # This only checks that it has its other half.
                self._down_of(stored.get(f"{weight}.lora_b", tensor), tensor)
            else:
                found.copies[family.names.translate(name)] = replace(tensor, converted=True)
        return found
