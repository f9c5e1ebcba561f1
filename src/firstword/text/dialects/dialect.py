"""The interface of a dialect, and the pieces that several dialects share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

from firstword.structured.lark import COLON, COMMA, GAP, Lark, bracketed, either
from firstword.structured.schema import Schema, members
from firstword.structured.tools import Tool
from firstword.structured.values import JsonRules
from firstword.text.messages import Markup, Messages, Spliced, to_json
from firstword.text.reader import MalformedError, Reader, Wait

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
# With one of these keywords, a call without arguments may break the schema.
_DEMANDS = {"required", "minProperties", "$ref", "allOf", "anyOf", "oneOf", "enum", "const"}
# A call may put its name last only if the tools and their arguments number no more than this.
_MOST_UNNAMED = 250


class Calls(Protocol):
    """Receives the tool calls that a dialect reads."""

    def open(self, name: str) -> Schema:
        """Starts a call and returns its tool's schema. An unknown name raises MalformedError."""

    def write(self, arguments: str) -> None:
        """Appends JSON text to the arguments of the current call."""


class Dialect(ABC):
    """One syntax for tool calls. `read` must accept everything that `grammar` allows."""

    opener: str  # the marker that starts a call
    markers: tuple[str, ...]  # all of the dialect's markers, which are kept out of the content
    bare = False  # an answer may be a call without the opener
    parallel = True  # an answer may hold several calls
    ends_thought_by_call = False  # its models are known to open a call within their reasoning
    needs_own_tokens = False  # only a model with a token for the opener was trained to write it

    def __init__(self, template: str) -> None:
        self._template = template

    @property
    def openers(self) -> tuple[str, ...]:
        """Every marker with which a model may start a call."""
        return (self.opener,)

    @staticmethod
    @abstractmethod
    def is_spoken_by(template: str) -> bool:
        """Returns whether a chat template's source writes calls in this dialect."""

    @abstractmethod
    def read(self, reader: Reader, calls: Calls) -> Wait[None]:
        """Reads what follows an opener into `calls`, or raises MalformedError."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        """Returns the Lark expression for what follows one opener: a call to any of the tools.

        Where calls share an opener, as in a list, there may be several if `many` is true.
        """

    def signs(self, name: str) -> tuple[str, ...]:
        """Returns the texts after the opener that leave no doubt that this tool is being called.

        These signs tell a real call within reasoning from a mere mention of the opener.
        """
        return ()

    def bare_signs(self, name: str) -> tuple[str, ...]:
        """Returns the texts with which models are known to start a call without its opener."""
        return ()

    def grammar_from_start(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        """Returns the Lark expression for the calls, with the first opener."""
        opener = either(map(lark.markup, self.openers)) + ("?" if self.bare else "")
        return f"{opener} {self.grammar(lark, tools, many)}"

    def adapt(self, messages: Messages) -> Messages:
        """Returns the messages with earlier calls and results in the form the template needs."""
        return messages

    def lacks_turn(self, prompt: str) -> bool:
        """Returns whether the template has failed to open the model's turn in this prompt."""
        return False

    def declare(self, tool: Tool) -> dict[str, Any]:
        """Returns a tool's entry in the template's `tools`."""
        return tool.declaration

    def instructions(self, tools: Sequence[Tool]) -> dict[str, Any] | None:
        """Returns the fields of a system message that offers the tools, if the dialect has one.

        It is for templates that do not list tools.
        """
        return None

    def write(self, calls: Sequence[tuple[str, object]]) -> Spliced | None:
        """Spells calls, given as names and arguments, as the model would, if the dialect can.

        It is for templates that leave earlier calls out.
        """
        return None


def enclosed(opener: str, text: str, closer: str) -> Spliced:
    """Puts a client's text between two markers."""
    return Spliced([Markup(opener), text, Markup(closer)])


def repeated(call: str, between: str, many: bool) -> str:
    """Returns the Lark expression for one call, or for one or more if `many` is true."""
    return f"{call} ({between} {call})*" if many else call


def json_arguments(lark: Lark, tool: Tool) -> str:
    """Returns the Lark expression for a tool's arguments. Only a strict tool's keep their order."""
    if tool.strict:
        return lark.json(tool.schema, compact=True)
    return JsonRules(lark, tool).of(tool.schema)


def json_signs(name: str) -> tuple[str, ...]:
    """Returns the usual ways in which a JSON object begins with a tool's name."""
    starts = '{"name": ', '{"name":', '{\n  "name": ', '{\n    "name": '
    return tuple(f'{start}"{name}"' for start in starts)


def json_call(
    lark: Lark, tools: Sequence[Tool], key: str = "arguments", *, first: str = "", last: str = ""
) -> str:
    """Returns the Lark expression for a call as a JSON object, between `first` and `last`."""
    name_key, arguments_key = (f"{lark.text(to_json(each))} {COLON}" for each in ("name", key))
    named_first, named_last = [], []
    for tool in tools:
        name, arguments = lark.text(to_json(tool.name)), json_arguments(lark, tool)
        may_omit = not (tool.strict or any(map(tool.schema.get, _DEMANDS)))
        named_first.append(f"{name} ({COMMA} {arguments_key} {arguments}){'?' if may_omit else ''}")
        if not tool.strict:
            named_last.append(f"{arguments} {COMMA} {name_key} {name}")
    orders = [f"{name_key} {either(named_first)}"]
    # Until the name comes, the parser follows every tool at once, and its work is limited.
    if named_last and sum(len(members(tool.schema)) + 1 for tool in tools) <= _MOST_UNNAMED:
        orders.append(f"{arguments_key} {either(named_last)}")
    return lark.rule(bracketed("{}", f"{first} {either(orders)} {last}"))


def json_list(call: str, many: bool) -> str:
    return f"{GAP} {bracketed('[]', repeated(call, COMMA, many))}"


def read_json_call(reader: Reader, calls: Calls) -> Wait[None]:
    """Reads a JSON object that has a name and arguments, in either order."""
    name, opened = None, False
    early: list[str] = []  # the arguments wait here if they come before the name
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
            if (first := (yield from reader.peek())) == '"':  # the arguments are JSON in a string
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


def read_json_list(reader: Reader, calls: Calls) -> Wait[None]:
    """Reads a JSON list of calls whose opening bracket has been read."""
    yield from read_json_call(reader, calls)
    while (yield from reader.expect(",", "]")) == ",":
        yield from read_json_call(reader, calls)


def write_characters(calls: Calls, text: str) -> None:
    """Writes text that lies within a JSON string."""
    calls.write(to_json(text)[1:-1])


def read_raw_string(reader: Reader, calls: Calls, end: str) -> Wait[None]:
    """Reads unescaped text up to the marker `end`, and writes it as a JSON string."""
    calls.write('"')
    if not (yield from reader.until([end], partial(write_characters, calls))):
        raise MalformedError
    calls.write('"')
