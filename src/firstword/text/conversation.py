"""Finds out how a chat template handles tools and reasoning, and fills in what it lacks."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from firstword.errors import RequestError
from firstword.structured.tools import ToolUse
from firstword.text import dialects
from firstword.text.dialects.dialect import Dialect
from firstword.text.dialects.hermes import Hermes
from firstword.text.parser import AnswerFormat, Thinking
from firstword.text.template import ChatTemplate

Messages = list[dict[str, Any]]

_THINKING = (
    Thinking("<|channel>", "<channel|>", label="thought"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<think>", "</think>"),
)
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON between these tags:
<tool_call>
{{"name": "function name", "arguments": {{"argument name": "value"}}}}
</tool_call>
Its result will come back to you between <tool_response> tags."""
_PROBE = "probe_a1b"
_USER = {"role": "user", "content": "?"}


class Conversation:
    """Adapts chats to one template. A model without a tool dialect is instructed in Hermes's."""

    def __init__(self, template: ChatTemplate, named_tokens: Mapping[str, str]) -> None:
        self._template, self._named = template, named_tokens
        self._thinking = next(
            (t for t in _THINKING if t.closer in template.text or t.opener in template.text), None
        )

    @property
    def dialect(self) -> Dialect:
        return self._native_dialect or Hermes("")

    def compose(
        self, messages: Messages, tools: ToolUse | None, effort: str | None
    ) -> tuple[Messages, dict[str, Any]]:
        """Returns the messages and the variables to render the template with."""
        variables: dict[str, Any] = {}
        if effort:
            thinks = effort not in ("none", "minimal")
            variables = {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}
        declarations = [tool.declaration for tool in tools.shown] if tools else []
        needs_instructions = bool(declarations) and not self._native_dialect
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            shown = self._renders_calls and not needs_instructions
            messages = self.dialect.adapt(messages) if shown else _as_plain_text(messages)
        if needs_instructions:
            messages = self._with_instructions(messages, declarations)
        elif declarations:
            variables["tools"] = declarations
        return messages, variables

    def opened_by(self, prompt: str) -> Thinking | None:
        """Returns the reasoning markers if the prompt ends by opening the reasoning."""
        thinking, end = self._thinking, prompt[-100:].rstrip()
        opened = thinking and end.removesuffix(thinking.label).endswith(thinking.opener)
        return thinking if opened else None

    def answer_format(self, prompt: str, tools: ToolUse | None, constrained: bool) -> AnswerFormat:
        """Returns what the answer to a rendered prompt may consist of."""
        thinking, starts = self._thinking, self.opened_by(prompt) is not None
        has_grammar = constrained or (tools and tools.required)
        if thinking and has_grammar and prompt[-100:].rstrip().endswith(thinking.closer):
            thinking = None  # the prompt has closed it, so the grammar need not allow it
        if tools:
            tools = replace(tools, parallel=tools.parallel and self.dialect.parallel)
        return AnswerFormat(
            thinking=thinking,
            starts_thinking=starts,
            dialect=self.dialect if tools else None,
            tools=tools,
            constrained=constrained,
        )

    def _with_instructions(self, messages: Messages, declarations: list[Any]) -> Messages:
        """Describes the tools in the system message, or in the first if the template has none."""
        lines = (json.dumps(each["function"], ensure_ascii=False) for each in declarations)
        text, first = _INSTRUCTIONS.format(tools="\n".join(lines)), messages[0]
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *messages[1:]]
        if self._renders_probe([{"role": "system", "content": _PROBE}, _USER]):
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *messages[1:]]

    @cached_property
    def _native_dialect(self) -> Dialect | None:
        """The template's own dialect, provided that the template also lists the tools."""
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "?"}}}
        function = {"name": _PROBE, "description": "?", "parameters": parameters}
        shown = self._renders_probe([_USER], tools=[{"type": "function", "function": function}])
        return dialects.detect(self._template.text) if shown else None

    @cached_property
    def _renders_calls(self) -> bool:
        """Whether the template writes out the tool calls of earlier turns."""
        function = {"name": _PROBE, "arguments": {"x": "y"}}
        call = {"id": "a1b2c3d4e", "type": "function", "function": function}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        return self._renders_probe([_USER, turn]) or self._renders_probe([turn])

    def _renders_probe(self, messages: Messages, **variables: object) -> bool:
        """Returns whether the probe string in these inputs reaches the rendered prompt."""
        try:
            return _PROBE in self._template.render(messages, {**self._named, **variables})
        except RequestError:
            return False


def _as_plain_text(messages: Messages) -> Messages:
    """Rewrites tool calls as part of their turn's content, and tool results as user turns."""
    plain: Messages = []
    for before, message in zip([_USER, *messages], messages, strict=False):
        parts = [message["content"]]
        if message["role"] == "tool":
            parts = [f"<tool_response>\n{message['content']}\n</tool_response>"]
        for call in message.get("tool_calls", ()):
            fields = {key: call["function"].get(key) for key in ("name", "arguments")}
            parts.append(f"<tool_call>\n{json.dumps(fields, ensure_ascii=False)}\n</tool_call>")
        role = "user" if message["role"] == "tool" else message["role"]
        if before["role"] == "tool" and role == "user":
            parts.insert(0, plain.pop()["content"])
        kept = {key: value for key, value in message.items() if key != "tool_calls"}
        plain.append(kept | {"role": role, "content": "\n".join(filter(None, parts))})
    return plain
