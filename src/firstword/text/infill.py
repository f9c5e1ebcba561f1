"""Builds prompts that ask a model for the text between a prefix and a suffix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from firstword.errors import RequestError
from firstword.text.tokenizer import Tokenizer

_UNNAMED_SEPARATOR = "\n\n--- snippet ---\n\n"  # llama.cpp's, for a model without a file marker


class _Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None  # without one, the suffix comes first and the answer continues the prefix


_SPELLINGS = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM 4.5
    _Markers("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    _Markers(*(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end"))),  # DeepSeek
    _Markers("[PREFIX]", "[SUFFIX]", None),  # Codestral
)
_REPOSITORY = ("<|repo_name|>", "<repo_name>", "<|reponame|>", "<reponame>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|filename|>", "<filename>")
_ENDS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "\u2581<EOT>", "<|endoftext|>", "<|end_of_text|>")


@dataclass(frozen=True)
class Infill:
    """A prompt for the text that belongs between `prefix` and `suffix`."""

    prefix: str
    suffix: str = ""
    files: Sequence[tuple[str, str]] = ()  # the names and texts of other files, as context


def with_suffix(prompt: object, suffix: str | None) -> object:
    """Returns the Infill that a prompt and `SamplingParams.suffix` ask for, if that is set."""
    if suffix is None:
        return prompt
    if not isinstance(prompt, str | Infill):
        raise RequestError("suffix needs a prompt of text, not messages or token ids.", "suffix")
    return Infill(prompt, suffix) if isinstance(prompt, str) else replace(prompt, suffix=suffix)


class Infiller:
    """Knows one vocabulary's markers. A vocabulary that has none raises RequestError."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

        def ids_of(texts: Sequence[str | None]) -> list[int]:
            found = (tokenizer.id_of_text(text) for text in texts if text)
            return [token for token in found if token is not None]

        complete = [each for each in _SPELLINGS if len(ids_of(each)) == sum(map(bool, each))]
        if not complete:
            raise RequestError(
                "This model cannot fill in the middle: its vocabulary has no markers such as "
                "<|fim_prefix|>. Use a model that was trained for it, or leave out the suffix.",
                "suffix",
                "unsupported_parameter",
            )
        self._prefix, self._suffix, *self._middle = markers = ids_of(complete[0])
        self._repository, self._file = ids_of(_REPOSITORY)[:1], ids_of(_FILE)[:1]
        # A model that has filled the gap may go on to another example or file, without an EOS.
        self.end_ids = frozenset([*markers, *self._repository, *self._file, *ids_of(_ENDS)])

    def encode(self, infill: Infill) -> list[int]:
        """Returns the prompt's ids. The client's text stays text, even where it spells a marker."""
        encode = self._tokenizer.encode_as_text
        prefix = [self._prefix, *encode(infill.prefix)]
        suffix = [self._suffix, *encode(infill.suffix)]
        gap = [*prefix, *suffix, *self._middle] if self._middle else [*suffix, *prefix]
        return [*self._tokenizer.leading_ids, *self._context(infill.files), *gap]

    def _context(self, files: Sequence[tuple[str, str]]) -> list[int]:
        """Lays out other files as models are trained on whole repositories."""
        encode, ids = self._tokenizer.encode_as_text, list[int]()
        if files and self._repository:
            ids += [*self._repository, *encode("project\n")]
        for name, text in [*files, ("current", "")] if files else ():
            ids += [*self._file, *encode(f"{name}\n")] if self._file else encode(_UNNAMED_SEPARATOR)
            ids += encode(text)
        return ids
