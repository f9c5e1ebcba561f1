"""Reads a model in the format that transformers saves: JSON files beside safetensors."""

from functools import cached_property
from typing import Any, Self

import tokenizers

from firstword.checkpoint.bpe import start_with_bos
from firstword.checkpoint.checkpoint import Vocabulary
from firstword.checkpoint.pipeline import Pipeline
from firstword.checkpoint.quantized import join_scales
from firstword.checkpoint.safetensors import read_safetensors
from firstword.checkpoint.sentence_transformers import dense_tensors, read_pipeline
from firstword.checkpoint.source import Source
from firstword.checkpoint.tekken import TEKKEN_ROLES, read_tekken
from firstword.checkpoint.tensors import StoredTensor
from firstword.checkpoint.wordpiece import with_separators, word_piece
from firstword.errors import ModelError
from firstword.files import read_model_json, read_text, refuse_placeholder

_MODELOPT = "hf_quant_config.json"  # NVIDIA's checkpoints may describe their quantization only here
_TOKEN_ROLES = ("bos", "eos", "unk", "pad", "sep", "cls", "mask")
_PROVENANCE = ("_name_or_path", "transformers_version")  # they say only how a config was saved


class Pretrained:
    is_gguf = False
    stored_as = "full"

    def __init__(self, source: Source) -> None:
        self.name, self.source = source.name, source

    def config(self) -> dict[str, Any]:
        remedy = "Give a model in the transformers format, or a GGUF file."
        config = read_model_json(self.source.get("config.json", remedy))
        if not config.get("quantization_config") and _MODELOPT in self.source.filenames():
            settings = self.source.optional_json(_MODELOPT).get("quantization")
            config["quantization_config"] = settings
        return config

    def stored_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.config().items() if key not in _PROVENANCE}

    def generation_config(self) -> dict[str, Any]:
        return self.source.optional_json("generation_config.json")

    def pipeline(self) -> Pipeline | None:
        return self._pipeline

    @cached_property
    def _pipeline(self) -> Pipeline | None:
        return read_pipeline(self.source, self.config())

    def tower(self) -> Self | None:
        return self if self.config().get("vision_config") else None

    def image_processor(self) -> dict[str, Any]:
        nested = self.source.optional_json("processor_config.json").get("image_processor")
        own_file = "preprocessor_config.json"
        return nested if isinstance(nested, dict) else self.source.optional_json(own_file)

    def model_file(self) -> None:
        return None

    def listed_tensors(self) -> None:
        return None

    def tensors(self, encodes: bool = False) -> dict[str, StoredTensor]:
        tensors = join_scales(read_safetensors(self.source), self.config(), self.name)
        if encodes and self._pipeline:
            tensors |= dense_tensors(self.source, self._pipeline)
        return tensors

    def vocabulary(self, encodes: bool = False) -> Vocabulary:
        config = self.source.optional_json("tokenizer_config.json")
        if "eos_token" not in config:
            config = {**self.source.optional_json("special_tokens_map.json"), **config}
        named = {}
        for key in (f"{role}_token" for role in _TOKEN_ROLES):
            value = config.get(key)
            spelling = value.get("content") if isinstance(value, dict) else value
            if isinstance(spelling, str):
                named[key] = spelling
        names = self.source.filenames()
        if "tokenizer.json" not in names and "tekken.json" in names:
            backend, named = read_tekken(self.source.get("tekken.json")), TEKKEN_ROLES | named
        elif "tokenizer.json" not in names and "vocab.txt" in names:
            backend = self._word_piece(config, named)
        else:
            backend = self._tokenizer()
            # As in transformers, BERT's settings win over those that tokenizer.json was saved with.
            if isinstance(normalizer := backend.normalizer, tokenizers.normalizers.BertNormalizer):
                normalizer.lowercase = bool(config.get("do_lower_case", normalizer.lowercase))
        # Gemma 4 needs BOS, although some of its tokenizers leave that to the chat template.
        is_gemma4 = str(self.config().get("model_type")).startswith("gemma4")
        bos = named.get("bos_token", "<bos>")
        if is_gemma4 and backend.token_to_id(bos) is not None:
            start_with_bos(backend, bos)
            named = {"bos_token": bos} | named
        return Vocabulary(backend, named, read_chat_template(self.source))

    def _tokenizer(self) -> tokenizers.Tokenizer:
        remedy = "Save its tokenizer, or its base model's, there with a recent transformers."
        path = self.source.get("tokenizer.json", remedy)
        text = read_text(path, ModelError)
        refuse_placeholder(path, text[:64].encode())
        try:
            return tokenizers.Tokenizer.from_str(text)
        except Exception as cause:  # the library raises nothing more specific
            raise ModelError(f"{path} is not a valid tokenizer: {cause}.") from None

    def _word_piece(self, config: dict[str, Any], named: dict[str, str]) -> tokenizers.Tokenizer:
        """Builds the tokenizer from vocab.txt, which is all that older BERT models have."""
        path, kind = self.source.get("vocab.txt"), config.get("tokenizer_class") or "BertTokenizer"
        if kind.removesuffix("Fast") not in ("BertTokenizer", "DistilBertTokenizer"):
            return self._tokenizer()  # it names the file that is missing
        tokens = read_text(path, ModelError).removesuffix("\n").split("\n")
        bert_roles = "unk", "pad", "sep", "cls", "mask"
        roles = {role: named.get(f"{role}_token", f"[{role.upper()}]") for role in bert_roles}
        if missing := [roles[r] for r in ("unk", "cls", "sep") if roles[r] not in tokens]:
            raise ModelError(f"{path} lacks the token {missing[0]}. Download it again.")
        backend = word_piece(
            tokens,
            unknown=roles["unk"],
            lowercase=bool(config.get("do_lower_case", True)),
            strip_accents=config.get("strip_accents"),
            splits_chinese=bool(config.get("tokenize_chinese_chars", True)),
        )
        backend.add_special_tokens([token for token in roles.values() if token in tokens])
        with_separators(backend, first=roles["cls"], separator=roles["sep"])
        return backend


def read_chat_template(source: Source) -> str | None:
    """Takes the first of chat_template.jinja, the tokenizer config and chat_template.json."""
    if path := source.find("chat_template.jinja"):
        return read_text(path, ModelError)
    text = source.optional_json("tokenizer_config.json").get("chat_template")
    if text is None:
        text = source.optional_json("chat_template.json").get("chat_template")
    if isinstance(text, list):
        defaults = (t for t in text if isinstance(t, dict) and t.get("name") == "default")
        text = next(defaults, {}).get("template")
    return text if isinstance(text, str) else None
