"""Builds the tokenizers of BERT and its relatives, for files that hold only their tokens."""

from collections.abc import Sequence

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from firstword.checkpoint.bpe import token_ids


def word_piece(
    tokens: Sequence[str],
    *,
    unknown: str,
    lowercase: bool,
    strip_accents: object,
    splits_chinese: bool = True,
) -> Tokenizer:
    """Builds BERT's tokenizer. If `strip_accents` is None, it follows `lowercase`."""
    backend = Tokenizer(models.WordPiece(token_ids(tokens), unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=splits_chinese,
        strip_accents=lowercase if strip_accents is None else bool(strip_accents),
        lowercase=lowercase,
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def with_separators(
    backend: Tokenizer, *, first: str | None, separator: str | None, doubled: bool = False
) -> None:
    """Puts `first` before a text and `separator` after it. RoBERTa doubles that within a pair."""
    spelled = {"first": first, "end": separator}
    tokens = [
        {"id": role, "ids": [backend.token_to_id(token)], "tokens": [token]}
        for role, token in spelled.items()
        if token
    ]
    single = ["first", "$A", "end"]
    second = ["end", "$B:0", "end"] if doubled else ["$B:1", "end:1"]

    def present(pieces: list[str]) -> list[str]:
        return [piece for piece in pieces if spelled.get(piece.partition(":")[0], True)]

    backend.post_processor = processors.TemplateProcessing(
        single=present(single), pair=present(single + second), special_tokens=tokens
    )
