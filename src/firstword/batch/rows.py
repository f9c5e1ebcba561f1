"""Parses the input of an offline batch, which has one JSON object on each line."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from firstword.errors import RequestError
from firstword.request import CONSTRAINTS, SamplingParams
from firstword.service.fields import read_constraint, refuse_unsupported, respell
from firstword.text.prompts import Chat, as_chat


def digest(value: object) -> str:
    """Hashes a JSON value. Result files record it, so changing it stops them from resuming."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Row:
    """One line of the input. `problem` says what is wrong with it, if it is malformed."""

    line: int
    values: dict[str, Any]
    problem: str | None = None

    @property
    def id(self) -> object:
        found = self.values.get("id")
        return found if type(found) in (str, int) else None

    def prompt(self, system: str | None) -> object:
        prompt, messages = self.values.get("prompt"), self.values.get("messages")
        if (prompt is None) == (messages is None):
            raise RequestError("A row needs either a prompt or messages.")
        if messages is None:
            return prompt
        if system is not None and as_chat(messages) and messages[0].get("role") == "user":
            messages = [{"role": "system", "content": system}, *messages]
        return Chat(messages)

    def params(self, shared: SamplingParams) -> SamplingParams:
        """Returns the command line's settings, `shared`, overridden by this row's fields."""
        values = {key: value for key, value in self.values.items() if value is not None}
        values.pop("priority", None)  # a batch orders its own rows, so this is the user's data
        refuse_unsupported(values)
        values |= read_constraint(values)[0]
        if values.keys() & CONSTRAINTS:  # A row's own constraint replaces --schema.
            values = dict.fromkeys(CONSTRAINTS) | values
        if "max_completion_tokens" in values:
            values["max_tokens"] = values["max_completion_tokens"]
        values = respell(values, is_chat="messages" in values)
        if isinstance(values.get("logprobs"), bool):
            values["logprobs"] = values.get("top_logprobs", 0) if values["logprobs"] else None
        if shared.seed is not None:
            # Each row gets its own seed, which does not depend on its place in the file.
            values.setdefault("seed", int(digest([shared.seed, self.id]), 16))
        return replace(
            shared, **{f.name: values[f.name] for f in fields(shared) if f.name in values}
        )


def read_rows(text: str) -> Iterator[Row]:
    first_lines: dict[object, int] = {}
    # splitlines() would also split at characters such as U+2028, which JSON strings may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            values = json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError) as cause:
            yield Row(number, {}, f"The line is not valid JSON: {getattr(cause, 'msg', cause)}.")
            continue
        row = Row(number, values if isinstance(values, dict) else {})
        if row.id is None:
            yield replace(row, problem="A row is a JSON object whose id is text or a whole number.")
        elif first_lines.setdefault(row.id, number) != number:
            yield replace(row, problem=f"Line {first_lines[row.id]} has the same id.")
        else:
            yield row
