"""Shapes the replies of /v1/completions."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from firstword.request import Logprob, Piece
from firstword.server.apis.openai.bodies import CompletionBody
from firstword.server.apis.openai.replies import ChoicesReply
from firstword.server.json_text import Json
from firstword.service.choosing import Served
from firstword.text.detokenizer import Detokenizer
from firstword.text.prompts import as_list


@dataclass
class _Cursor:
    """The text offset of a choice's next token. As at OpenAI, it counts from the prompt's start."""

    detokenizer: Detokenizer
    offset: int = 0


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    no_text: ClassVar[Json] = {"text": ""}

    def __init__(self, served: Served, body: CompletionBody) -> None:
        super().__init__(served, body)
        self._prompts, self._echo = as_list(body.prompt), body.echo
        self._cursors: dict[int, _Cursor] = {}

    def _deltas(self, piece: Piece) -> list[Json]:
        choice = self._choice(piece)
        worth_sending = choice["text"] or piece.logprobs or piece.result or self._wants_ids
        return [choice] if worth_sending else []

    def _choice(self, piece: Piece) -> Json:
        choice: Json = {
            "index": piece.choice,
            "text": piece.text,
            "logprobs": None,
            "finish_reason": piece.result and piece.result.finish_reason,
        }
        if self._wants_ids:
            choice |= {"token_ids": piece.token_ids, "prompt_token_ids": piece.prompt_token_ids}
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if piece.prompt_token_ids and (self._echo or piece.logprobs is not None):
            given = self._prompts[piece.choice // self._choices_per_prompt]
            parts = self._prompt_parts(piece.prompt_token_ids, given)
            prompt = given if isinstance(given, str) else "".join(parts)
            cursor = self._cursors[piece.choice] = _Cursor(
                Detokenizer(self._tokenizer, show_control=True)
            )
            for part, entry in zip(parts, piece.prompt_logprobs or (), strict=False):
                self._append(table, cursor, part, entry)
            cursor.offset = len(prompt)
            if self._echo:
                choice["text"] = prompt + piece.text
        if piece.logprobs is not None:
            cursor, choice["logprobs"] = self._cursors[piece.choice], table
            for entry in piece.logprobs:
                self._append(table, cursor, cursor.detokenizer.feed(entry.token_id), entry)
                if entry.token_id in self._tokenizer.control:
                    # A control token is listed, but takes up no room in the text.
                    cursor.offset = table["text_offset"][-1]
        return choice

    def _prompt_parts(self, tokens: list[int], given: object) -> list[str]:
        """Splits the prompt's text by token. A character belongs to the token that completes it."""
        parts = list(map(Detokenizer(self._tokenizer, show_control=True).feed, tokens))
        decoded = "".join(parts)
        if isinstance(given, str) and decoded.endswith(given):
            added = len(decoded) - len(given)  # a BOS or a space that the tokenizer put in front
            for index, part in enumerate(parts[:3]):
                parts[index], added = part[added:], max(0, added - len(part))
        return parts

    def _append(self, table: Json, cursor: _Cursor, text: str, entry: Logprob | None) -> None:
        """Adds one token to the `logprobs` table. A prompt's first token has no `entry`."""
        table["tokens"].append(text)
        table["token_logprobs"].append(entry and entry.logprob)
        table["top_logprobs"].append(entry and partial(self._alternatives, text, entry))
        table["text_offset"].append(cursor.offset)
        cursor.offset += len(text)

    def _alternatives(self, text: str, entry: Logprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token_id, entry.logprob)):
            top.setdefault(text if token == entry.token_id else self._token_text(token), logprob)
        return top
