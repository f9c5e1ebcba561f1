"""Builds a tokenizer from GGUF metadata."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from firstword.checkpoint import bpe
from firstword.checkpoint.checkpoint import Vocabulary
from firstword.checkpoint.wordpiece import with_separators, word_piece
from firstword.errors import ModelError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_PHI3_PLAIN = ("<unk>", "<s>", "<|endoftext|>")
_SPACE = "\u2581"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A GGUF file has one EOS id, where the original model may have listed several. Any of these tokens
# that is in the vocabulary ends an answer too.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>"}
_ENDS |= {"<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
_ENDS |= {"<eos>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"}
# In a vocabulary that has one of these pairs, <|end|> only closes one message of an answer.
_ENDS_OF_MESSAGE_LISTS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})

# A GGUF file names its pre-tokenizer, which splits text into words before BPE, but does not hold
# the patterns. They are listed here by that name.
_SUFFIXES = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"{_SUFFIXES}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _gpt4_like(digits: str, letters: str = r"\p{L}") -> str:
    """Gives GPT-4's pattern, in which the quantifier `digits` says how numbers are cut."""
    word, symbols = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+", rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"(?i:{_SUFFIXES})|{word}|\p{{N}}{digits}|{symbols}|\s*[\r\n]+|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    """Gives a pattern like GPT-4o's, which also cuts a word where a capital starts a new part."""
    lead, upper = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower, rest = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
    words = f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    return rf"{words}|\p{{N}}{digits}|{rest}|{_SPACES}"


_LLAMA3 = ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2")
_TEKKEN = ("tekken", "pixtral")
_THREE_DIGITS = r"\p{N}{1,3}"
_DEEPSEEK_V3 = [
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    rf"|\s*[\r\n]+|{_SPACES}",
]
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_PATTERNS = {
    name: patterns
    for names, patterns in (
        (("gpt-2", "phi-2", "mpt", "olmo", "granite-docling"), [_GPT2]),
        (("roberta-bpe", "modern-bert"), [_GPT2]),
        (("smollm", "starcoder", "refact", "command-r"), [r"\p{N}", _GPT2]),
        ((*_LLAMA3, "smaug-bpe", "dbrx", "glm4", "glm5"), [_gpt4_like("{1,3}")]),
        (("minicpm5",), [_THREE_DIGITS, _gpt4_like("+")]),
        (("qwen2", "deepseek-r1-qwen", "stablelm2"), [_gpt4_like("")]),
        (("qwen35",), [_gpt4_like("", r"\p{L}\p{M}")]),
        (_TEKKEN, [_by_case("")]),
        (("tekken-num3",), [_by_case(r"{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}")]),
        (("deepseek-v3",), _DEEPSEEK_V3),
        (("gpt-4o",), [_by_case("{1,3}", f"(?i:{_SUFFIXES})?")]),
        (("falcon",), [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"]),
        (("deepseek-coder",), [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"]),
    )
    for name in names
}
# These pre-tokenizers add BOS unless the file says otherwise.
_ADD_BOS = (*_LLAMA3, *_TEKKEN, "tekken-num3")
# With these, a word that is in the vocabulary is one token whatever the merges say.
_WHOLE_WORDS_FIRST = (*_ADD_BOS, "smaug-bpe", "glm4", "glm5", "minicpm5")


def read_vocabulary(metadata: Mapping[str, Any], origin: str, encodes: bool = False) -> Vocabulary:
    """Builds the tokenizer. With `encodes`, it adds the separators of an embedder or reranker."""
    prefix = "tokenizer.ggml."
    values = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    kind, pre_tokenizer = values.get("model"), str(values.get("pre"))
    if kind not in ("gpt2", "llama", "gemma4", "bert", "t5"):
        raise ModelError(
            f"{origin} has the tokenizer {kind!r}. Only byte-level BPE, SentencePiece and "
            "WordPiece are read."
        )
    if kind == "gpt2" and "pre" not in values:
        raise ModelError(
            f"{origin} does not name its pre-tokenizer, which early converters left out. "
            "Use a newer GGUF file of this model, or its safetensors."
        )
    if kind == "gpt2" and pre_tokenizer not in _PATTERNS:
        raise ModelError(
            f"{origin} has the pre-tokenizer {pre_tokenizer!r}, which is not supported. "
            "Use the model's safetensors."
        )
    architecture = str(metadata.get("general.architecture"))
    # The converter takes Granite 3's tokenizer for Refact's, but it does not split off digits.
    if pre_tokenizer == "refact" and architecture.startswith("granite"):
        pre_tokenizer = "gpt-2"
    try:
        tokens = values["tokens"]
        types = values.get("token_type") or [_NORMAL] * len(tokens)
        if kind == "gpt2":
            backend = _byte_level(values, pre_tokenizer)
        else:
            backend = {"bert": _word_piece, "t5": _unigram}.get(kind, _sentencepiece)(values, types)
        # Phi-3's special tokens absorb the spaces after them, which its file does not record.
        strips = kind == "llama" and architecture == "phi3"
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
        adds_bos = values.get("add_bos_token", kind != "gpt2" or pre_tokenizer in _ADD_BOS)
        if encodes:
            _separate(backend, values, architecture, named.get("bos_token") if adds_bos else None)
        # Gemma 4 needs BOS, although some of its files ask for none.
        elif (adds_bos or kind == "gemma4") and "bos_token" in named:
            bpe.start_with_bos(backend, named["bos_token"])
    except Exception as cause:  # the library raises nothing more specific
        raise ModelError(f"{origin} has a damaged tokenizer: {cause!r:.200}.") from None
    template = metadata.get("tokenizer.chat_template")
    return Vocabulary(backend, named, template if isinstance(template, str) else None)


def read_end_ids(metadata: Mapping[str, Any]) -> list[int]:
    """Lists the ids that end an answer: those that the file names, and the well-known ones."""
    prefix = "tokenizer.ggml."
    named = [metadata.get(f"{prefix}{role}_token_id") for role in ("eos", "eot", "eom")]
    wanted = _ENDS.union(*_ENDS_OF_MESSAGE_LISTS)
    tokens = metadata.get(f"{prefix}tokens", ())
    known = {token: index for index, token in enumerate(tokens) if token in wanted}
    ends = [*named, *known.values()]
    if any(pair <= known.keys() for pair in _ENDS_OF_MESSAGE_LISTS):
        ends = [index for index in ends if index != known.get("<|end|>")]
    return [index for index in ends if index is not None]


def _listed_merges(values: Mapping[str, Any]) -> bpe.Merges:
    cuts = ((merge, merge.index(" ", 1)) for merge in values["merges"])
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]


def _byte_level(values: Mapping[str, Any], pre_tokenizer: str) -> Tokenizer:
    backend = bpe.byte_level(
        values["tokens"],
        _listed_merges(values),
        patterns=_PATTERNS[pre_tokenizer],
        whole_words=pre_tokenizer in _WHOLE_WORDS_FIRST,
    )
    if values.get("normalizer.nfc"):
        backend.normalizer = normalizers.NFC()
    return backend


def _merges_by_score(values: Mapping[str, Any], types: list[int]) -> bpe.Merges:
    tokens, scores = values["tokens"], values["scores"]
    normal = (index for index in range(len(tokens)) if types[index] == _NORMAL)
    ranked = sorted(normal, key=lambda index: -scores[index])
    return bpe.merges_by_rank((tokens[index] for index in ranked), set(tokens))


def _sentencepiece(values: Mapping[str, Any], types: list[int]) -> Tokenizer:
    """Builds a SentencePiece tokenizer. Gemma 4's files list merges, and others give scores."""
    tokens, listed = values["tokens"], values["model"] == "gemma4"
    ids = bpe.token_ids(tokens)
    merges = _listed_merges(values) if listed else _merges_by_score(values, types)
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


def _word_piece(values: Mapping[str, Any], types: list[int]) -> Tokenizer:
    """Builds a WordPiece tokenizer. GGUF marks a word's first piece, and WordPiece the others."""

    def spelled(token: str, token_type: int) -> str:
        if token_type in (_UNKNOWN, _CONTROL):
            return token
        return token[1:] if token.startswith(_SPACE) else f"##{token}"

    tokens = list(map(spelled, values["tokens"], types))
    return word_piece(
        tokens,
        unknown=tokens[values.get("unknown_token_id", 100)],
        lowercase=values.get("normalizer.lowercase", True),
        strip_accents=values.get("normalizer.strip_accents"),
    )


def _unigram(values: Mapping[str, Any], types: list[int]) -> Tokenizer:
    scored = list(zip(values["tokens"], values["scores"], strict=True))
    backend = Tokenizer(models.Unigram(scored, types.index(_UNKNOWN)))
    if charsmap := values.get("precompiled_charsmap"):
        backend.normalizer = normalizers.Precompiled(bytes(charsmap))
    marking = pre_tokenizers.Metaspace()
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marking])
    backend.decoder = decoders.Metaspace()
    return backend


def _separate(
    backend: Tokenizer, values: Mapping[str, Any], architecture: str, bos: str | None
) -> None:
    """Gives the tokenizer the tokens that go around a text, and around a pair."""

    def token(*roles: str) -> str | None:
        ids = (values.get(f"{role}_token_id") for role in roles)
        return next((values["tokens"][index] for index in ids if index is not None), None)

    if values["model"] == "bert":  # the format misspells "separator"
        first, separator = token("cls", "bos") or "[CLS]", token("seperator") or "[SEP]"
        with_separators(backend, first=first, separator=separator)
    elif architecture.endswith("bert"):
        end = token("seperator", "eos")
        with_separators(backend, first=token("bos"), separator=end, doubled=architecture == "bert")
    else:
        eos = token("eos") if values.get("add_eos_token") else None
        with_separators(backend, first=bos, separator=eos)
