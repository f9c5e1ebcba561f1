"""Builds a tokenizer from GGUF metadata."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from firstword.checkpoint.checkpoint import Vocabulary
from firstword.errors import ModelError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_PHI3_PLAIN = ("<unk>", "<s>", "<|endoftext|>")
_SPACE = "\u2581"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}

# A GGUF file names its pre-tokenizer, which splits text into words before BPE, but does not hold
# the patterns. They are listed here by that name.
_SUFFIXES = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"{_SUFFIXES}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _gpt4_like(digits: str, letters: str = r"\p{L}") -> str:
    word, symbols = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+", rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"(?i:{_SUFFIXES})|{word}|\p{{N}}{digits}|{symbols}|\s*[\r\n]+|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    lead, upper = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower, rest = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
    words = f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    return rf"{words}|\p{{N}}{digits}|{rest}|{_SPACES}"


_LLAMA3 = ("llama-bpe", "llama3", "llama-v3", "falcon3")
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_PATTERNS = {
    name: patterns
    for names, patterns in (
        (("gpt-2", "phi-2", "mpt", "olmo"), [_GPT2]),
        (("smollm", "starcoder", "refact", "command-r"), [r"\p{N}", _GPT2]),
        ((*_LLAMA3, "smaug-bpe", "dbrx"), [_gpt4_like("{1,3}")]),
        (("qwen2", "deepseek-r1-qwen", "stablelm2"), [_gpt4_like("")]),
        (("qwen35",), [_gpt4_like("", r"\p{L}\p{M}")]),
        (("tekken",), [_by_case("")]),
        (("gpt-4o",), [_by_case("{1,3}", f"(?i:{_SUFFIXES})?")]),
        (("falcon",), [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"]),
        (("deepseek-coder",), [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"]),
    )
    for name in names
}
# With these pre-tokenizers, a word that is in the vocabulary is one token whatever the merges say.
# They also add BOS unless the file says otherwise.
_WHOLE_WORDS_FIRST = (*_LLAMA3, "tekken")


def read_vocabulary(metadata: Mapping[str, Any], origin: str) -> Vocabulary:
    prefix = "tokenizer.ggml."
    values = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    kind, pre_tokenizer = values.get("model"), str(values.get("pre"))
    if kind not in ("gpt2", "llama", "gemma4"):
        raise ModelError(
            f"{origin} has the tokenizer {kind!r}. Only byte-level BPE and SentencePiece are read."
        )
    if kind == "gpt2" and pre_tokenizer not in _PATTERNS:
        raise ModelError(
            f"{origin} has the pre-tokenizer {pre_tokenizer!r}, which is not supported. "
            "Use the model's safetensors."
        )
    try:
        tokens = values["tokens"]
        types = values.get("token_type") or [_NORMAL] * len(tokens)
        backend = (
            _byte_level(values, pre_tokenizer) if kind == "gpt2" else _sentencepiece(values, types)
        )
        # Phi-3's special tokens absorb the spaces after them, which its file does not record.
        strips = kind == "llama" and metadata.get("general.architecture") == "phi3"
        backend.add_tokens(
            [
                AddedToken(
                    token,
                    special=token_type != _USER_DEFINED,
                    normalized=False,
                    rstrip=strips and token not in _PHI3_PLAIN,
                )
                for token, token_type in zip(tokens, types, strict=True)
                if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            ]
        )
        ids = {role: values.get(f"{key}_token_id", -1) for role, key in _ROLES.items()}
        if kind == "llama" and ids["bos"] < 0:
            ids["bos"] = 1
        named = {f"{role}_token": tokens[i] for role, i in ids.items() if 0 <= i < len(tokens)}
        adds_bos = values.get(
            "add_bos_token", kind != "gpt2" or pre_tokenizer in _WHOLE_WORDS_FIRST
        )
        if adds_bos and "bos_token" in named:
            bos = {"id": "bos", "ids": [ids["bos"]], "tokens": [named["bos_token"]]}
            backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[bos])
    except Exception as cause:  # the library raises nothing more specific
        raise ModelError(f"{origin} has a damaged tokenizer: {cause!r:.200}.") from None
    template = metadata.get("tokenizer.chat_template")
    return Vocabulary(backend, named, template if isinstance(template, str) else None)


def _ids(tokens: list[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def _listed_merges(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    cuts = ((merge, merge.index(" ", 1)) for merge in values["merges"])
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]


def _byte_level(values: Mapping[str, Any], pre_tokenizer: str) -> Tokenizer:
    merges = _listed_merges(values)
    whole_words = pre_tokenizer in _WHOLE_WORDS_FIRST
    backend = Tokenizer(models.BPE(_ids(values["tokens"]), merges, ignore_merges=whole_words))
    cuts = [splitters.Split(Regex(pattern), "isolated") for pattern in _PATTERNS[pre_tokenizer]]
    spell = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = splitters.Sequence([*cuts, spell])
    backend.decoder = decoders.ByteLevel()
    return backend


def _merges_by_score(values: Mapping[str, Any], types: list[int]) -> list[tuple[str, str]]:
    """Derives BPE merges from SentencePiece's token scores.

    SentencePiece always merges the pair whose result has the best score. BPE does the same if every
    way of splitting a token into two others is a merge, ranked by that token's score.
    """
    tokens, scores = values["tokens"], values["scores"]
    known = set(tokens)
    ranked = sorted(
        (-scores[index], index, -cut, token[:cut], token[cut:])
        for index, token in enumerate(tokens)
        if types[index] == _NORMAL
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    )
    return [entry[3:] for entry in ranked]


def _sentencepiece(values: Mapping[str, Any], types: list[int]) -> Tokenizer:
    """Builds a SentencePiece tokenizer. Gemma 4's files list merges, and others give scores."""
    tokens, listed = values["tokens"], values["model"] == "gemma4"
    ids, merges = (
        _ids(tokens),
        _listed_merges(values) if listed else _merges_by_score(values, types),
    )
    unknown = tokens[types.index(_UNKNOWN)] if _UNKNOWN in types else None
    backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if values.get("add_space_prefix", not listed):
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return backend
