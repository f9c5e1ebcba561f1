"""gpt-oss: a call is a message to a function, which its header names before or after the channel.

 to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>
<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>

`text/channels.py` describes the other messages of an answer.
"""

from collections.abc import Sequence
from typing import Any

from firstword.structured.lark import Lark, either
from firstword.structured.schema import members
from firstword.structured.tools import Tool
from firstword.text.channels import CHANNEL, CHANNELS, CONSTRAIN, MESSAGE
from firstword.text.dialects.dialect import Calls, Dialect, json_arguments
from firstword.text.history import with_one_call_a_turn
from firstword.text.messages import Markup, Messages, Spliced, to_json
from firstword.text.reader import MalformedError, Reader, Wait
from firstword.text.thinking import ANALYSIS


class Harmony(Dialect):
    opener = CHANNELS.to_function
    markers = CHANNELS.markers
    parallel = False  # <|call|> ends the answer

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        return ANALYSIS.opener in template

    def read(self, reader: Reader, calls: Calls) -> Wait[None]:
        name = yield from reader.name()
        yield from reader.accept("json")
        yield from CHANNELS.read_header(reader)
        yield from reader.skip()
        if (yield from reader.peek()) != "{":
            raise MalformedError
        calls.open(name)
        yield from reader.json_value(calls.write)

    def grammar(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        return _after_opener(lark, _arguments(lark, tools), _channel(lark))

    def grammar_from_start(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        """Matches a call whose header names its channel once, before or after the function."""
        arguments, channel = _arguments(lark, tools), _channel(lark)
        opener = lark.text(f" {self.opener}")
        channel_first = f"{channel} {opener} {_after_opener(lark, arguments, channel='')}"
        return either([channel_first, f"{opener} {_after_opener(lark, arguments, channel)}"])

    def declare(self, tool: Tool) -> dict[str, Any]:
        """Spells the default of a choice as text, since the template fails on any other type."""
        function = tool.declaration["function"]
        properties = dict(members(function["parameters"]))
        for name, schema in properties.items():
            is_choice = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
            if is_choice and not isinstance(schema.get("default", ""), str):
                properties[name] = schema | {"default": to_json(schema["default"])}
        parameters = function["parameters"] | {"properties": properties}
        return tool.declaration | {"function": function | {"parameters": parameters}}

    def adapt(self, messages: Messages) -> Messages:
        """Gives each call a turn of its own, which its result follows.

        The template shows only the first call of a turn, and credits a result to the latest call.
        """
        return list(map(_with_preamble, with_one_call_a_turn(messages)))


def _channel(lark: Lark) -> str:
    return either(lark.markup(CHANNEL + name) for name in ("commentary", "analysis"))


def _arguments(lark: Lark, tools: Sequence[Tool]) -> dict[str, str]:
    """Allows any spacing, since Harmony's own examples have none and the template has some."""
    return {t.name: lark.json(t.schema) if t.strict else json_arguments(lark, t) for t in tools}


def _after_opener(lark: Lark, arguments: dict[str, str], channel: str) -> str:
    """Matches a tool's name, the rest of the header, and the rule that `arguments` has for it."""
    content_type = f'" json" | " "? {lark.markup(CONSTRAIN)} "json"'
    rest = lark.rule(f"{channel} ({content_type})? {lark.markup(MESSAGE)}")
    return either(f"{lark.text(name)} {rest} {rule}" for name, rule in arguments.items())


def _with_preamble(turn: dict[str, Any]) -> dict[str, Any]:
    """Joins the reasoning and the text before a call, of which the template takes only one."""
    reasoning = turn.get("thinking") or turn.get("reasoning_content")
    if not ("tool_calls" in turn and turn["content"] and reasoning and isinstance(reasoning, str)):
        return turn
    header = Markup(CHANNELS.end + CHANNELS.next_message + CHANNELS.preamble)
    return turn | {"content": "", "thinking": Spliced([reasoning, header, turn["content"]])}
