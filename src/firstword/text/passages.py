"""Turns texts, and pairs of a query and a document, into the tokens that an encoder takes."""

import secrets
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from numbers import Integral
from typing import TypeVar

from firstword.checkpoint.pipeline import Pipeline
from firstword.errors import ModelError, RequestError
from firstword.request import check_text
from firstword.step import Passage
from firstword.text.prompts import PromptBuilder

# Only this much of a text is tokenized at first. More follows if it has too few tokens.
_FIRST_CHARS = 50_000
_CUT_WORD_TOKENS = 128  # cutting a text changes no more than this many of its last tokens
_TOKENIZING_BYTES_PER_CHAR = 200
# Other providers have these names for the two usual prompts.
_PROMPT_ALIASES = {"search_query": "query", "search_document": "document", "passage": "document"}
_LANGCHAIN = (
    "LangChain's OpenAIEmbeddings sends the ids of OpenAI's tokenizer unless it is given "
    "check_embedding_ctx_length=False."
)


Cuttable = TypeVar("Cuttable", str, list[int])


class TextTooLongError(RequestError):
    def __init__(self, index: int, size: str, limit: int, param: str) -> None:
        self.index, self.sizes = index, f"has {size} tokens, but the model's limit is {limit}"
        message = f"The text at index {index} {self.sizes}. Split it, or ask for truncation."
        super().__init__(message, param, code="context_length_exceeded")


def as_texts(given: object) -> list[object]:
    """Returns a list of texts, given one or several. A list of numbers is one text's token ids."""
    if not isinstance(given, list | tuple) or (given and isinstance(given[0], Integral)):
        return [given]
    return list(given)


@dataclass(frozen=True)
class PassageBuilder:
    """Builds the passages of one encoder.

    A method's `require_room` is told how much memory tokenizing will take, and may raise.
    """

    prompts: PromptBuilder
    pipeline: Pipeline
    token_types: int = 0  # how many the model tells apart
    takes_last_token: bool = False

    def prompt_named(self, name: object) -> str:
        """Returns a prompt's text. Every model has a "query" and a "document" one, if empty."""
        known = {"query": "", "document": "", **self.pipeline.prompts}
        name = self.pipeline.default_prompt_name if name is None else name
        if isinstance(name, str) and name not in known:
            name = _PROMPT_ALIASES.get(name, name)
        if name is not None and (not isinstance(name, str) or name not in known):
            raise RequestError(
                f"The model has no prompt named {name!r:.40}. It has: {', '.join(known)}.",
                "prompt_name",
            )
        return known[name] if name else ""

    def text(
        self,
        text: object,
        *,
        index: int,
        prompt: str,
        limit: int,
        truncate: bool,
        require_room: Callable[[int], None],
    ) -> Passage:
        """Returns the passage for a text, or for token ids that include the special tokens."""
        if isinstance(text, str):
            check_text(text, f"The text at index {index}")
            start, body, end, is_whole = self._parts((text,), prompt, limit, require_room)
        elif isinstance(text, list | tuple):
            (start, body, end), is_whole, prompt = self._given_ids(text, index), True, ""
        else:
            raise RequestError(f"The input at index {index} must be text or token ids.", "input")
        size = len(start) + len(body) + len(end)
        if size > limit and (not truncate or len(start) + len(end) >= limit):
            counted = str(size) if is_whole else f"more than {size - _CUT_WORD_TOKENS}"
            raise TextTooLongError(index, counted, limit, "input")
        tokens = array("i", start + self._cut(body, limit - len(start) - len(end)) + end)
        if not tokens:
            raise RequestError(f"The text at index {index} gives this model no tokens.", "input")
        self._require_known(tokens)
        first = 0 if self.pipeline.pools_prompt or not prompt else self._prompt_tokens(prompt)
        last = len(tokens) - 1
        return Passage(tokens, first_pooled=last if self.takes_last_token else min(first, last))

    def pair(
        self,
        query: str,
        document: str,
        *,
        limit: int,
        document_limit: int,
        require_room: Callable[[int], None],
    ) -> Passage:
        """Returns the passage for a query and a document. Only the document is cut to fit."""
        start, body, end, _ = self._parts(
            (query, document), self.prompt_named(None), limit, require_room
        )
        if len(start) + len(end) >= limit:
            raise RequestError(
                f"The query leaves no room for a document: with the model's own tokens it has at "
                f"least {len(start) + len(end)}, and the limit is {limit}. Shorten it.",
                "query",
                code="context_length_exceeded",
            )
        room = min(document_limit, limit - len(start) - len(end))
        tokens = array("i", start + self._cut(body, room) + end)
        self._require_known(tokens)
        types = b""
        if self.token_types > 1 and self._pair_slots[-1][1]:
            opening = self._pair_slots.index((None, self._pair_slots[-1][1]))
            own = sum(token_type > 0 for _, token_type in self._pair_slots[:opening])
            types = bytes(len(start) - own).ljust(len(tokens), b"\1")
        return Passage(tokens, types, len(tokens) - 1 if self.takes_last_token else 0)

    def _cut(self, whole: Cuttable, size: int) -> Cuttable:
        return whole[-size:] if self.pipeline.truncates_start else whole[:size]

    def _parts(
        self, texts: Sequence[str], prompt: str, limit: int, require_room: Callable[[int], None]
    ) -> tuple[list[int], list[int], list[int], bool]:
        """Returns the tokens before the last text, its own tokens, and those after it.

        The flag is false if only a part of that text was tokenized, since it is far too long.
        """
        tokenizer = self.prompts.tokenizer
        if frame := self._frame(prompt, len(texts)):
            *leading, last = texts

            def framed(text: str) -> list[int]:
                return tokenizer.encode_rendered(
                    lambda escape: "".join(
                        fixed + escape(own)
                        for fixed, own in zip(frame, (*leading, text, ""), strict=True)
                    )
                )

            leading = [text[: _FIRST_CHARS + 32 * limit] for text in leading]
            ids, is_whole = self._enough_tokens(last, framed, limit, require_room)
            ending = len(tokenizer.encode(frame[-1], add_special_tokens=False))
            opening, closing = max(0, len(framed("")) - ending), len(ids) - ending
            opening = min(opening, closing)
            return ids[:opening], ids[opening:closing], ids[closing:], is_whole

        def plain(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False)

        waiting = [prompt + texts[0], *texts[1:]]
        before: list[int] = []
        body: list[int] = []
        after: list[int] = []
        is_whole = True
        for token, _ in self._pair_slots if len(texts) == 2 else self._single_slots:
            if token is None:
                before, after = before + body + after, []
                body, is_whole = self._enough_tokens(waiting.pop(0), plain, limit, require_room)
            else:
                after.append(token)
        return before, body, after, is_whole

    def _given_ids(self, ids: Sequence[object], index: int) -> tuple[list[int], ...]:
        try:
            tokens = self.prompts.checked_ids(ids, "input")
        except RequestError as error:
            raise RequestError(f"{error} {_LANGCHAIN}", "input") from None
        start, _, end, _ = self._parts(("",), "", 0, lambda _: None)
        closing = max(len(start), len(tokens) - len(end))
        if tokens[: len(start)] != start or tokens[closing:] != end:
            raise RequestError(
                f"The token ids at index {index} are not from this model's tokenizer, whose texts "
                f"start with {start} and end with {end}. {_LANGCHAIN}",
                "input",
            )
        return start, tokens[len(start) : closing], end

    def _require_known(self, tokens: Sequence[int]) -> None:
        if max(tokens) >= self.prompts.vocab_size:
            spelled = self.prompts.tokenizer.decode([max(tokens)])
            raise RequestError(f"The model has no embedding for the token {spelled!r}.", "input")

    def _prompt_tokens(self, prompt: str) -> int:
        ids = self.prompts.tokenizer.encode(prompt)
        return len(ids) - 1 if ids and ids[-1] in self.prompts.tokenizer.control else len(ids)

    @cached_property
    def _single_slots(self) -> list[tuple[int | None, int]]:
        return self.prompts.tokenizer.surroundings(1)

    @cached_property
    def _pair_slots(self) -> list[tuple[int | None, int]]:
        return self.prompts.tokenizer.surroundings(2)

    @cached_property
    def _frame(self) -> Callable[[str, int], Sequence[str]]:
        """Maps a prompt and a number of texts to the fixed strings around those, if any."""
        return cache(lambda prompt, count: self.pipeline.frame or self._render(prompt, count))

    def _render(self, prompt: str, count: int) -> list[str]:
        chat, template = self.pipeline.chat_format, self.prompts.template
        if not chat:
            return []
        mark = secrets.token_hex(16)
        turns = [("system", prompt)] if prompt else []
        turns += [("query", mark), ("document", mark)] if count == 2 else [("user", mark)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if chat.has_parts else text}
            for role, text in turns
        ]
        variables = {**self.prompts.tokenizer.named, **chat.variables}
        frame = template.render(messages, variables).split(mark) if template else []
        if len(frame) != count + 1:
            raise ModelError("The model needs a chat template that shows each of its texts once.")
        return frame

    def _enough_tokens(
        self,
        text: str,
        encode: Callable[[str], list[int]],
        limit: int,
        require_room: Callable[[int], None],
    ) -> tuple[list[int], bool]:
        """Tokenizes a text, or enough to be sure of `limit` tokens, and says if it was all."""
        chars = _FIRST_CHARS
        while True:
            if len(text) > _FIRST_CHARS:
                require_room(min(chars, len(text)) * _TOKENIZING_BYTES_PER_CHAR)
            ids = encode(self._cut(text, chars))
            if chars >= len(text) or len(ids) > limit + _CUT_WORD_TOKENS:
                return ids, chars >= len(text)
            chars *= 4
