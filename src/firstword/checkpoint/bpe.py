"""Builds the parts of a BPE tokenizer, for files that hold only its tokens and patterns."""

from collections.abc import Container, Iterable, Sequence

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

Merges = list[tuple[str, str]]


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves and the others from U+0100 on."""
    printable = [byte for byte in range(33, 256) if not 127 <= byte <= 160 and byte != 173]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


BYTE_OF = _byte_level_alphabet()


def token_ids(tokens: Sequence[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def byte_level(
    tokens: Sequence[str], merges: Merges, *, patterns: Sequence[str], whole_words: bool
) -> Tokenizer:
    """Builds a tokenizer that splits text into words by each pattern in turn, and then merges.

    With `whole_words`, a word that is in the vocabulary is one token whatever the merges say.
    """
    backend = Tokenizer(models.BPE(token_ids(tokens), merges, ignore_merges=whole_words))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spell])
    backend.decoder = decoders.ByteLevel()
    return backend


def merges_by_rank(ranked: Iterable[str], known: Container[str]) -> Merges:
    """Derives merges for a tokenizer that ranks tokens and not pairs, given its best token first.

    SentencePiece and tiktoken always merge the pair whose result ranks best. BPE does the same if
    every way of splitting a token into two known ones is a merge, at that token's rank.
    """
    return [
        (token[:cut], token[cut:])
        for token in ranked
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in known and token[cut:] in known
    ]


def start_with_bos(backend: Tokenizer, bos: str) -> None:
    """Makes the tokenizer put the token `bos` before every plain text."""
    token = {"id": "bos", "ids": [backend.token_to_id(bos)], "tokens": [bos]}
    backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[token])
