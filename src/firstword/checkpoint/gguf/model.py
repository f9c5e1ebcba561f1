"""A model in one GGUF file, or split over several."""

import re
from dataclasses import replace
from typing import Any

from firstword.checkpoint.checkpoint import Vocabulary
from firstword.checkpoint.gguf.blocks import dequantize
from firstword.checkpoint.gguf.families import FAMILIES
from firstword.checkpoint.gguf.header import read_header
from firstword.checkpoint.gguf.tokenizer import read_vocabulary
from firstword.checkpoint.source import Source
from firstword.checkpoint.tensors import StoredTensor, by_name
from firstword.errors import ModelError

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_ROPE_DIVISORS = "rope_freqs.weight"
_ROPE_SCALING = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# A file has one EOS id, where the original may have listed these too.
_ENDS_OF_TURN = frozenset(["<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"])


class GGUFModel:
    is_gguf = True

    def __init__(self, name: str, source: Source, filename: str) -> None:
        self.name = name
        parts = [filename]
        if split := SPLIT.search(filename):
            numbers = range(1, max(1, int(split[2])) + 1)
            parts = [SPLIT.sub(f"-{n:05}-of-{split[2]}", filename) for n in numbers]
        headers = [read_header(source.get(part, "Download every part.")) for part in parts]
        self._metadata = headers[0].metadata
        self._stored = by_name(tensor for header in headers for tensor in header.tensors)
        if self._metadata.get("split.count", 1) not in (0, len(parts)):
            raise ModelError(
                f"{name} is one of several parts. Keep their names as they were, ending in "
                "-00001-of-0000N.gguf."
            )
        self._architecture = str(self._metadata.get("general.architecture"))
        if self._architecture not in FAMILIES:
            raise ModelError(
                f"{name}: the architecture {self._architecture!r} is not supported. "
                f"These are: {', '.join(FAMILIES)}."
            )
        self._family = FAMILIES[self._architecture]

    @property
    def stored_as(self) -> str:
        from gguf.constants import LlamaFileType

        names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
        kind = self._metadata.get("general.file_type")
        return (isinstance(kind, int) and names.get(kind)) or "GGUF"

    def _setting(self, key: str) -> Any:
        return self._metadata.get(f"{self._architecture}.{key}")

    def config(self) -> dict[str, Any]:
        if self._setting("expert_count"):
            raise ModelError(f"{self.name} is a mixture of experts, which is not supported.")
        if "token_embd.weight" not in self._stored:
            raise ModelError(f"{self.name} lacks the tensor token_embd.weight. Give a whole model.")
        config = {ours: self._setting(key) for key, ours in self._family.settings.items()}
        return config | {
            "model_type": self._architecture,
            "vocab_size": self._stored["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in self._stored,
            "attention_bias": "blk.0.attn_q.bias" in self._stored,
            "mlp_bias": "blk.0.ffn_up.bias" in self._stored,
            "rope_scaling": self._rope_scaling(),
        }

    def _rope_scaling(self) -> dict[str, Any] | None:
        if tensor := self._stored.get(_ROPE_DIVISORS):  # how Llama 3's scaling is stored
            divisors = dequantize(tensor.read(), tensor.type, tensor.where)
            return {"rope_type": "divisors", "divisors": divisors.ravel().tolist()}
        scaling = {ours: self._setting(f"rope.scaling.{k}") for k, ours in _ROPE_SCALING.items()}
        scaling["factor"] = scaling["factor"] or self._setting("rope.scale_linear")
        kind = self._setting("rope.scaling.type") or ("linear" if scaling["factor"] else "none")
        return None if kind == "none" else scaling | {"rope_type": kind}

    def generation_config(self) -> dict[str, Any]:
        get = self._metadata.get
        ends = [get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
        tokens = get("tokenizer.ggml.tokens", ())
        ends += [index for index, token in enumerate(tokens) if token in _ENDS_OF_TURN]
        sampling = {ours: get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()}
        return sampling | {"eos_token_id": ends}

    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self._metadata, self.name)

    def tensors(self) -> dict[str, StoredTensor]:
        tensors = {}
        for name, tensor in self._stored.items():
            counted_by = self._family.interleaved.get(["", *name.split(".")][-2])
            heads = counted_by and (
                self._setting(counted_by) or self._setting("attention.head_count")
            )
            if name != _ROPE_DIVISORS:
                ours = self._family.tensor_name(name)
                tensors[ours] = replace(tensor, outputs_first=True, interleaved_heads=heads or 0)
        return tensors
