"""What a dialect provides, and the JSON calls that several share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from firstword.structured.lark import Lark, either
from firstword.structured.schema import Schema
from firstword.structured.tools import Tool
from firstword.text.reader import MalformedError, Reader, Wait


class Calls(Protocol):
    def open(self, name: str) -> Schema:
        """Starts a call and gives its tool's schema. An unknown name is a MalformedError."""

    def write(self, arguments: str) -> None:
        """More of the JSON text of its arguments."""


class Dialect(ABC):
    opener: str
    markers: tuple[str, ...]  # never part of the content
    bare = False  # an answer may be a call without the opener
    parallel = True

    def __init__(self, template: str) -> None:
        self._template = template

    @staticmethod
    @abstractmethod
    def is_spoken_by(template: str) -> bool: ...

    @abstractmethod
    def read(self, reader: Reader, calls: Calls) -> Wait[None]:
        """What follows an opener."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        """For everything after the first opener."""

    def adapt(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Earlier calls and results, as the template needs them."""
        return messages


def repeated(call: str, between: str, many: bool) -> str:
    return f"{call} ({between} {call})*" if many else call


def json_arguments(lark: Lark, tool: Tool) -> str:
    return lark.json(tool.schema, compact=True, lenient=not tool.strict)


def json_call(lark: Lark, tools: Sequence[Tool], key: str = "arguments") -> str:
    """Up to its closing brace."""
    heads = (lark.text(f'{{"name": "{tool.name}", "{key}": ') for tool in tools)
    pairs = zip(heads, tools, strict=True)
    return lark.rule(either(f"{head} {json_arguments(lark, tool)}" for head, tool in pairs))


def read_json_call(reader: Reader, calls: Calls) -> Wait[None]:
    """An object with a name and arguments, in any order."""
    name, opened, early = None, False, list[str]()
    yield from reader.expect("{")
    while True:
        key = yield from reader.json_string()
        yield from reader.expect(":")
        if key == "name" and name is None:
            name = yield from reader.json_string()
        elif key in ("arguments", "parameters") and not (opened or early):
            if name is not None:
                calls.open(name)
                opened = True
            write = calls.write if opened else early.append
            yield from reader.skip()
            if (first := (yield from reader.peek())) == '"':  # JSON within a string
                write((yield from reader.json_string()))
            else:
                yield from reader.json_value(write if first == "{" else lambda _: None)
        elif opened or key in ("type", "id"):
            yield from reader.json_value(lambda _: None)
        else:
            raise MalformedError
        if (yield from reader.expect(",", "}")) == "}":
            break
    if not opened:
        calls.open(name or "")
        calls.write("".join(early))


def read_raw_string(reader: Reader, calls: Calls, end: str) -> Wait[None]:
    """Text without escapes, up to a marker, as a JSON string."""

    def write(text: str) -> None:
        calls.write(json.dumps(text, ensure_ascii=False)[1:-1])

    calls.write('"')
    if not (yield from reader.until([end], write)):
        raise MalformedError
    calls.write('"')
