"""The bytes of a model's tokens, which is all that a grammar needs to know of its tokenizer."""

from collections.abc import Callable, Collection, Sequence


class GrammarVocabulary:
    """A vocabulary with the attributes and the call that llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(
        self,
        tokens: Sequence[bytes],
        control: Collection[int],
        eos_ids: Collection[int],
        encode: Callable[[str], list[int]],
    ) -> None:
        self.tokens, self._encode = tokens, encode
        self.hidden = frozenset([*control, *eos_ids])  # tokens that add nothing to the text
        self.special_token_ids = sorted(token for token in self.hidden if token < len(tokens))
        self.eos_ids = sorted(eos_ids)
        self.eos_token_id = self.eos_ids[0]
        self._of_byte = {t: i for i, t in enumerate(tokens) if len(t) == 1 and i not in self.hidden}
        self._overshooting: dict[bytes, dict[bytes, list[int]]] = {}

    def __call__(self, data: bytes) -> list[int]:
        """Tokenizes text that a grammar forces, byte by byte if the tokenizer would alter it."""
        for before in ("", "\x02"):  # the prefix absorbs the space that some tokenizers prepend
            ids = self._encode(before + data.decode())[len(self._encode(before)) :]
            usable = all(token < len(self.tokens) and token not in self.hidden for token in ids)
            if usable and b"".join(self.tokens[token] for token in ids) == data:
                return ids
        return self.bytewise(data)

    def bytewise(self, data: bytes) -> list[int]:
        """Returns a token for each byte that has one."""
        singles = (data[i : i + 1] for i in range(len(data)))
        return [self._of_byte[byte] for byte in singles if byte in self._of_byte]

    def overshooting(self, marker: bytes) -> dict[bytes, list[int]]:
        """Maps each prefix of the marker to the tokens that would finish it and add more bytes."""
        if marker not in self._overshooting:
            found: dict[bytes, list[int]] = {}
            for token, data in enumerate(self.tokens):
                if marker[-1] in data[:-1]:
                    for start in (marker[:length] for length in range(len(marker))):
                        if marker in (start + data)[:-1]:
                            found.setdefault(start, []).append(token)
            self._overshooting[marker] = found
        return self._overshooting[marker]
