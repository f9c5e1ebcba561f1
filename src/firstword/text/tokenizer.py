"""Turns text into token ids, and each id into its bytes."""

import functools
import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, pairwise
from typing import TypeVar

import tokenizers
from tokenizers import normalizers

from firstword.checkpoint.bpe import BYTE_OF
from firstword.errors import ModelError

_LONG_TEXT_CHARS, _HUGE_TEXT_CHARS = 2000, 50_000
_CUT_TOKENS = 32  # cutting a text in two is taken to add no more tokens than this
# A GGUF file spells out the ids that only pad the model's vocabulary.
_PADDING = re.compile(r"\[PAD\d+\]")

T = TypeVar("T")


class Tokenizer:
    """A Hugging Face tokenizer that can keep a client's text from forming control tokens.

    `named` maps roles such as bos_token to their text, as chat templates expect them. `added`
    maps the id of each token that is matched before BPE to its text, and `control` has those of
    them that are special.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, named: Mapping[str, str], lowercase: bool = False
    ) -> None:
        if lowercase:
            own = [backend.normalizer] if backend.normalizer else []
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        backend.no_truncation()
        backend.no_padding()
        self._backend, self.named = backend, named
        added = backend.get_added_tokens_decoder()
        self.added = {token_id: token.content for token_id, token in added.items()}
        self.control = {
            token_id: token.content for token_id, token in added.items() if token.special
        }
        self._decoder: str = backend.decoder.__getstate__().decode() if backend.decoder else "{}"
        self._byte_level = "ByteLevel" in self._decoder
        self._bytes: dict[int, bytes] = {}
        self._sentinel = f"\ufdd0{secrets.randbits(64)}"
        self._huge_texts = ThreadPoolExecutor(1, "firstword-tokenize")

    def require_token_bytes(self, origin: str) -> None:
        """Refuses a tokenizer such as WordPiece, whose tokens do not stand for fixed bytes."""
        if not re.search("ByteLevel|Metaspace|\u2581", self._decoder):
            raise ModelError(
                f"{origin} has the decoder {json.loads(self._decoder).get('type')!r}. "
                "Only byte-level BPE and SentencePiece are supported."
            )

    def surroundings(self, count: int) -> list[tuple[int | None, int]]:
        """Lists the id and the type of each token that goes around one text, or around two.

        The id None stands for a text.
        """
        encoding = self._backend.encode("a", "a" if count == 2 else None)
        slots = zip(encoding.sequence_ids, encoding.ids, encoding.type_ids, strict=True)
        found: list[tuple[int | None, int]] = []
        for text, run in groupby(slots, key=lambda slot: slot[0]):
            tokens = [(token, token_type) for _, token, token_type in run]
            found += tokens if text is None else [(None, tokens[0][1])]
        return found

    def end_thread(self) -> None:
        """Ends the thread for huge texts once it is idle. A later text would start another."""
        self._huge_texts = ThreadPoolExecutor(1, "firstword-tokenize")

    def id_of(self, role: str) -> int | None:
        return self._backend.token_to_id(self.named[role]) if role in self.named else None

    def id_of_text(self, text: str) -> int | None:
        """Returns the id of the token that the vocabulary spells like this, if it has one."""
        token: int | None = self._backend.token_to_id(text)
        return token

    @property
    def leading_ids(self) -> list[int]:
        """The BOS token, if plain prompts start with one."""
        bos = self.id_of("bos_token")
        return [bos] if bos is not None and self._adds_bos else []

    def encode_as_text(self, text: str) -> list[int]:
        """Encodes text that follows another token. It can spell no added token of any kind."""
        cuts = {match.start() + 1 for match in self._added_pattern.finditer(text)}
        bounds = pairwise([0, *sorted(cuts), len(text)])
        parts = (
            self._encode_literally(text[start:end], follows_token=True) for start, end in bounds
        )
        return [token for part in parts for token in part]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Encodes text, control tokens included. A text that starts with BOS gets no second."""
        ids = self._encode(self._backend, text, add_special_tokens)
        bos = self.id_of("bos_token")
        doubled = add_special_tokens and ids[:2] == [bos, bos] and self._adds_bos
        return ids[1:] if doubled else ids

    @functools.cached_property
    def _adds_bos(self) -> bool:
        return self._encode(self._backend, "", True)[:1] == [self.id_of("bos_token")]

    def encode_rendered(self, render: Callable[[Callable[[str], str]], str]) -> list[int]:
        """Encodes `render(escape)`, keeping control tokens as plain text in what was escaped.

        `escape` hides each control token behind a random sentinel, so those that remain are the
        template's own. The text between them is then restored and encoded literally.
        """
        text = render(self._escape)
        if self._sentinel not in text:
            return self.encode(text, add_special_tokens=False)
        encode = functools.partial(self._backend.encode_batch, [text], add_special_tokens=False)
        [encoding] = self._run(len(text), encode)
        ids: list[int] = []
        start = 0
        for token, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self.control and self.control[token] in text[begin:end]:
                ids += [*self._encode_literally(text[start:begin], follows_token=bool(ids)), token]
                start = end
        return ids + self._encode_literally(text[start:], follows_token=bool(ids))

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Counts a text's tokens in slices, and stops soon after it has passed `limit`.

        The text may hold control tokens that `encode_rendered` has escaped.
        """
        backend, parts, count = self._backend, [text], 0
        if self._sentinel in text:
            # A control token may swallow the spaces around it.
            backend, parts = self._literal_backend, self._control_pattern.split(text)
            parts = [self._unescape(part).strip() for part in parts]
        for part in parts:
            for start in range(0, len(part), _HUGE_TEXT_CHARS):
                count += len(self._encode(backend, part[start : start + _HUGE_TEXT_CHARS], False))
                count -= _CUT_TOKENS if start else 0
                if count > limit + _CUT_TOKENS:
                    return True
        return False

    @functools.cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        spellings = sorted(self.control.values(), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    @functools.cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        """Finds markers that are not control tokens, as Qwen's for filling in the middle are."""
        markers = (text for token, text in self.added.items() if token not in self.control)
        return re.compile("|".join(re.escape(m) for m in markers if m[:1] in "<[") or "(?!)")

    def _escape(self, text: str) -> str:
        def hide(match: re.Match[str]) -> str:
            return f"{self._sentinel}:{self._backend.token_to_id(match[0])}:"

        return self._control_pattern.sub(hide, text)

    def _unescape(self, text: str) -> str:
        return re.sub(f"{self._sentinel}:(\\d+):", lambda match: self.control[int(match[1])], text)

    @functools.cached_property
    def _literal_backend(self) -> tokenizers.Tokenizer:
        """A copy that parses no control token. Switching the original is not thread-safe."""
        copy = tokenizers.Tokenizer.from_str(self._backend.to_str())
        copy.add_tokens([tokenizers.AddedToken(self._sentinel, normalized=False)])
        copy.encode_special_tokens = True
        return copy

    def _encode_literally(self, text: str, follows_token: bool) -> list[int]:
        text = self._unescape(text)
        if not follows_token:
            return self._encode(self._literal_backend, text, add_special_tokens=False)
        # The sentinel stands in for the token before, since a text's very start may gain a space.
        ids = self._encode(self._literal_backend, self._sentinel + text, add_special_tokens=False)
        return ids[1:]

    def has_the_tokens_of(self, other: "Tokenizer") -> bool:
        """Compares vocabularies, but for the ids that either has added or uses as padding.

        Base and chat models differ in the former, and the sizes of one family in the latter.
        """
        ours, theirs = self._backend.get_vocab(False), other._backend.get_vocab(False)
        return all(
            token in self.added or token in other.added or _PADDING.fullmatch(text)
            for text, token in ours.items() ^ theirs.items()
        )

    def token_bytes(self, token: int) -> bytes:
        """Returns a token's bytes, which are empty for ids that only pad the vocabulary."""
        if token not in self._bytes:
            self._bytes[token] = self._look_up_bytes(token)
        return self._bytes[token]

    def all_token_bytes(self, vocab_size: int) -> list[bytes]:
        return list(map(self._look_up_bytes, range(vocab_size)))

    def _look_up_bytes(self, token: int) -> bytes:
        piece: str = self._backend.id_to_token(token) or ""
        if self._byte_level:
            if token in self.added or not all(char in BYTE_OF for char in piece):
                return piece.encode()
            return bytes(BYTE_OF[char] for char in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return (piece if token in self.control else piece.replace("\u2581", " ")).encode()

    def decode(self, ids: Iterable[int]) -> str:
        """Decodes a whole text from its start, control tokens included."""
        listed = list(ids)  # only the batch call releases the GIL
        decode = functools.partial(self._backend.decode_batch, [listed], skip_special_tokens=False)
        text: str = self._run(len(listed), decode)[0]
        return text

    def _encode(
        self, backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool
    ) -> list[int]:
        # Only the batch call releases the GIL, but it also wakes a pool of threads.
        if len(text) <= _LONG_TEXT_CHARS:
            return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)
        encode = functools.partial(backend.encode_batch_fast, add_special_tokens=add_special_tokens)
        return self._run(len(text), lambda: list(encode([text])[0].ids))

    def _run(self, size: int, work: Callable[[], T]) -> T:
        """Runs `work` here, or on the one thread for huge texts if `size` is huge.

        Tokenizing takes a few hundred times a text's size, and malloc keeps that for each thread.
        """
        if size <= _HUGE_TEXT_CHARS:
            return work()
        try:
            submitted = self._huge_texts.submit(work)
        except RuntimeError:  # executors take no work once the main thread has ended
            return work()
        return submitted.result()
