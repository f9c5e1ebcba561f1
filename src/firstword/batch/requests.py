"""Turns a row of a batch into a prompt with its settings, and its answer into a record."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from firstword.batch.rows import Row, RowFile, digest
from firstword.errors import RequestError
from firstword.request import CONSTRAINTS, Piece, SamplingParams, result_fields
from firstword.service.fields import read_constraint, refuse_unsupported, respell
from firstword.text.prompts import Chat, as_chat

Record = dict[str, Any]

_PLACEHOLDER = re.compile(r"\{([^{}\n]+)\}")
_COLUMN_LIKE = re.compile(r"\w[\w -]*")  # other text in braces, such as JSON, stays as it is
_SETTINGS = {each.name for each in fields(SamplingParams)} - {"priority"}
_READ_KEYS = {"id", "prompt", "messages", "response_format", "max_completion_tokens", *_SETTINGS}
_NUMBERS = ("max_tokens", "min_tokens", "n", "temperature", "top_k", "top_p", "min_p", "seed")


class RowRequest(NamedTuple):
    prompt: object
    params: SamplingParams
    record: Callable[[list[Piece]], Record]  # it is given one piece for each answer


@dataclass(frozen=True)
class RowReader:
    """Makes a request of each row, with what the command line says about all of them."""

    params: SamplingParams = SamplingParams()
    system: str | None = None
    template: str | None = None  # with one, a row's columns are only data, and never settings
    raw: bool = False  # the template makes a plain prompt, and not a message
    images: Sequence[str] = ()  # templates for the paths of the images in that message
    has_adapters: bool = False  # without any, a column called `adapter` is the user's data

    def check(self, rows: RowFile) -> None:
        """Refuses a file of which no row could be read, before a model is loaded for it."""
        columns, name = rows.columns, rows.name
        listed = f"Its columns are: {', '.join(columns):.300}."
        if self.template is None:
            known = rows.has_openai_rows or {"prompt", "messages"} & set(columns)
            if columns and not known:
                example = next((each for each in columns if each != "id"), "column")
                raise RequestError(
                    f"{name} has no prompt or messages. {listed} Say what to ask with them, as in "
                    f"--template 'Summarize: {{{example}}}'."
                )
            return
        texts = [("--template", self.template), *(("--image", path) for path in self.images)]
        used = {wanted: flag for flag, text in texts for wanted in _PLACEHOLDER.findall(text)}
        for wanted, flag in used.items():
            if rows.count and wanted not in columns and _COLUMN_LIKE.fullmatch(wanted):
                raise RequestError(f"{flag} has {{{wanted}}}, but {name} does not. {listed}")
        if rows.count and set(columns).isdisjoint(used):
            raise RequestError(f"--template uses no {{column}} of {name}. {listed}")

    def read(self, row: Row) -> RowRequest:
        if self.template is None:
            return RowRequest(self._prompt(row), self._params(row), _answers)
        fill = partial(_PLACEHOLDER.sub, partial(_cell, row))
        text, paths = fill(self.template), filter(None, (fill(x).strip() for x in self.images))
        message = {"role": "user", "content": text, "images": list(map(Path, paths))}
        prompt = text if self.raw else self.with_system([message])
        return RowRequest(prompt, self.seeded(self.params, row), _answers)

    def carried(self, row: Row) -> Record:
        """The user's own columns, which go into the row's result."""
        read = {"id"} if self.template is not None else _READ_KEYS
        if not self.has_adapters:
            read = read - {"adapter"}
        own = {key: value for key, value in row.values.items() if key not in read}
        return {"input": own} if own else {}

    def with_system(self, messages: Any) -> Chat:
        if self.system is not None and as_chat(messages) and messages[0].get("role") == "user":
            messages = [{"role": "system", "content": self.system}, *messages]
        return Chat(messages)

    def seeded(self, params: SamplingParams, row: Row) -> SamplingParams:
        """Gives a row its own seed, which follows from --seed and its id, and not its place."""
        if self.params.seed is None:
            return params
        return replace(params, seed=int(digest([self.params.seed, row.id]), 16))

    def _prompt(self, row: Row) -> object:
        prompt, messages = row.values.get("prompt"), row.values.get("messages")
        if (prompt is None) == (messages is None):
            raise RequestError("A row needs either a prompt or messages.")
        return prompt if messages is None else self.with_system(messages)

    def _params(self, row: Row) -> SamplingParams:
        """Returns the command line's settings, overridden by the row's fields."""
        values = {key: _typed(key, value) for key, value in row.values.items()}
        values = {key: value for key, value in values.items() if value is not None}
        if not self.has_adapters:
            values.pop("adapter", None)
        refuse_unsupported(values)
        values |= read_constraint(values)[0]
        if values.keys() & CONSTRAINTS:  # A row's own constraint replaces --schema.
            values = dict.fromkeys(CONSTRAINTS) | values
        if "max_completion_tokens" in values:
            values["max_tokens"] = values["max_completion_tokens"]
        values = respell(values, is_chat="messages" in values)
        if isinstance(values.get("logprobs"), bool):
            values["logprobs"] = values.get("top_logprobs", 0) if values["logprobs"] else None
        own = {key: values[key] for key in values.keys() & _SETTINGS}
        return replace(self.seeded(self.params, row), **own)


def _typed(key: str, value: object) -> Any:
    """Parses a setting from a table's cell, which is text, and is empty for no setting."""
    if value == "" and key in (*_NUMBERS, "adapter"):
        return None
    if isinstance(value, str) and key in _NUMBERS and re.fullmatch(r"-?\d{1,20}([.,]\d+)?", value):
        return int(value) if value.lstrip("-").isdigit() else float(value.replace(",", "."))
    return value


def _cell(row: Row, placeholder: re.Match[str]) -> str:
    if (name := placeholder[1]) not in row.values:
        if _COLUMN_LIKE.fullmatch(name):
            raise RequestError(f"The row has no {name!r} for --template.")
        return placeholder[0]
    if (value := row.values[name]) is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _answers(pieces: list[Piece]) -> Record:
    answers = [result_fields(piece.result) for piece in pieces if piece.result]
    return answers[0] | ({"choices": answers} if len(answers) > 1 else {})
