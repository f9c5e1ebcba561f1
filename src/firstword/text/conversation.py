"""What a chat template knows of tools and reasoning, and what we supply where it knows nothing."""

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
    def __init__(self, template: ChatTemplate, named_tokens: Mapping[str, str]) -> None:
        self._template, self._named = template, named_tokens
        self._thinking = next(
            (t for t in _THINKING if t.closer in template.text or t.opener in template.text), None
        )

    @property
    def dialect(self) -> Dialect:
        return self._own_dialect or Hermes("")

    def compose(
        self, messages: Messages, tools: ToolUse | None, effort: str | None
    ) -> tuple[Messages, dict[str, Any]]:
        """The messages and variables to render."""
        variables: dict[str, Any] = {}
        if effort:
            thinks = effort not in ("none", "minimal")
            variables = {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}
        declarations = [tool.declaration for tool in tools.shown] if tools else []
        teaches = bool(declarations) and not self._own_dialect
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            shown = self._shows_calls and not teaches
            messages = self.dialect.adapt(messages) if shown else _as_plain_text(messages)
        if teaches:
            messages = self._with_instructions(messages, declarations)
        elif declarations:
            variables["tools"] = declarations
        return messages, variables

    def opened_by(self, prompt: str) -> Thinking | None:
        """If the prompt ends where the reasoning starts."""
        thinking, end = self._thinking, prompt[-100:].rstrip()
        opened = thinking and end.removesuffix(thinking.label).endswith(thinking.opener)
        return thinking if opened else None

    def answer_format(self, prompt: str, tools: ToolUse | None, constrained: bool) -> AnswerFormat:
        thinking, starts = self._thinking, self.opened_by(prompt) is not None
        bound = constrained or (tools and tools.required)
        if thinking and bound and prompt[-100:].rstrip().endswith(thinking.closer):
            thinking = None  # it is turned off, so the grammar need not allow it
        if tools:
            tools = replace(tools, parallel=tools.parallel and self.dialect.parallel)
        return AnswerFormat(thinking, starts, self.dialect if tools else None, tools, constrained)

    def _with_instructions(self, messages: Messages, declarations: list[Any]) -> Messages:
        lines = (json.dumps(each["function"], ensure_ascii=False) for each in declarations)
        text, first = _INSTRUCTIONS.format(tools="\n".join(lines)), messages[0]
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *messages[1:]]
        if self._shows([{"role": "system", "content": _PROBE}, _USER]):
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *messages[1:]]

    @cached_property
    def _own_dialect(self) -> Dialect | None:
        """It counts only if the template also shows the tools."""
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "?"}}}
        function = {"name": _PROBE, "description": "?", "parameters": parameters}
        shown = self._shows([_USER], tools=[{"type": "function", "function": function}])
        return dialects.detect(self._template.text) if shown else None

    @cached_property
    def _shows_calls(self) -> bool:
        function = {"name": _PROBE, "arguments": {"x": "y"}}
        call = {"id": "a1b2c3d4e", "type": "function", "function": function}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        return self._shows([_USER, turn]) or self._shows([turn])

    def _shows(self, messages: Messages, **variables: object) -> bool:
        try:
            return _PROBE in self._template.render(messages, {**self._named, **variables})
        except RequestError:
            return False


def _as_plain_text(messages: Messages) -> Messages:
    """Calls join their turn's content, and results become a turn of the user's."""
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
