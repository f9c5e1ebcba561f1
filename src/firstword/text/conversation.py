"""Finds out how a chat template handles tools and reasoning, and fills in what it lacks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from firstword.errors import RequestError
from firstword.request import REASONING_EFFORTS
from firstword.structured.tools import Tool, ToolUse
from firstword.text import dialects, history, thinking
from firstword.text.channels import CHANNELS
from firstword.text.dialects.dialect import Dialect
from firstword.text.dialects.hermes import Hermes, teaching
from firstword.text.messages import Message, Messages, Spliced, map_strings, well_formed
from firstword.text.parser import AnswerFormat
from firstword.text.roles import RoleFitter
from firstword.text.template import ChatTemplate
from firstword.text.tokenizer import Tokenizer

_PROBE = "probe_a1b"
_USER = {"role": "user", "content": "?"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "?"}}}
_FUNCTION = {"name": _PROBE, "description": "?", "parameters": _PARAMETERS}
_PROBE_TOOL = Tool(_PROBE, {"type": "function", "function": _FUNCTION}, _PARAMETERS, strict=False)
_END_CHARS = 100  # of a prompt, in which the markers that open an answer are looked for


class Conversation:
    """Adapts chats to one template. A model without a tool dialect is instructed in Hermes's."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        self._thinking = thinking.detect(template.text)
        self._channels = CHANNELS if self._thinking is thinking.ANALYSIS else None
        self._roles = RoleFitter(self._render_outline)
        self._levels: dict[str, str] = {}  # the template's level for each reasoning effort

    @property
    def dialect(self) -> Dialect:
        return self._native_dialect or Hermes("")

    def compose(
        self, messages: Messages, tools: ToolUse | None, effort: str | None
    ) -> tuple[Messages, dict[str, Any]]:
        """Returns the messages and the variables to render the template with.

        The messages may be changed in place, and may come to hold Spliced strings.
        """
        shown = tools.shown if tools else []
        messages, variables = self._adapt(self._roles.fit(messages, bool(shown)), shown)
        if effort:
            variables |= _effort_variables(effort, self._nearest_level(effort))
        return messages, variables

    def _adapt(self, messages: Messages, shown: Sequence[Tool]) -> tuple[Messages, dict[str, Any]]:
        variables: dict[str, Any] = {}
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = self._with_earlier_calls(messages, offers_tools=bool(shown))
        if shown and self._native_dialect and self._lists_tools:
            variables["tools"] = [self.dialect.declare(tool) for tool in shown]
        elif shown:
            messages = self._with_instructions(messages, shown)
        if any("reasoning_content" in message for message in messages) and self._give_reasoning:
            messages = self._give_reasoning(messages)
        return messages, variables

    def _render_outline(self, messages: Messages, offers_tools: bool) -> str:
        messages, variables = self._adapt(messages, [_PROBE_TOOL] if offers_tools else [])
        return self._template.render(
            map_strings(messages, str), {**self._tokenizer.named, **variables}
        )

    def _nearest_level(self, effort: str) -> str:
        """Returns the nearest level that the template takes, and of two the higher."""
        if effort not in self._levels:
            level = self._channels.effort(effort) if self._channels else effort
            place = REASONING_EFFORTS.index
            nearest = sorted(REASONING_EFFORTS, key=lambda x: abs(place(x) - place(level) - 0.25))
            taken = (x for x in nearest if self._try([_USER], **_effort_variables(effort, x)))
            self._levels[effort] = next(taken, level)
        return self._levels[effort]

    def with_open_turn(self, prompt: str, variables: Mapping[str, Any]) -> str:
        """Opens the model's turn, if the template has been asked to and has not."""
        if not (variables.get("add_generation_prompt", True) and self.dialect.lacks_turn(prompt)):
            return prompt
        closed = self._try([_USER], **{**variables, "add_generation_prompt": False})
        return prompt + self._try([_USER], **variables).removeprefix(closed)

    def unfinished_reasoning(self, message: Message) -> str | None:
        """Returns the reasoning of an assistant's message that has got no further than that."""
        markers, content = self._thinking, message["content"].lstrip()
        if not markers or message["role"] != "assistant":
            return None
        if content.startswith(markers.opener) and markers.closer not in content:
            return str(content.removeprefix(markers.opener).removeprefix(markers.label).lstrip())
        reasoning = message.get("reasoning_content")
        return reasoning if reasoning and isinstance(reasoning, str) and not content else None

    def with_open_reasoning(self, prompt: str) -> str:
        """Opens the reasoning at the end of a prompt, which may have opened or closed it."""
        assert self._thinking
        opener, closer = self._thinking.opener, self._thinking.closer
        if self._opens_reasoning(prompt):
            return prompt
        if prompt.rstrip().endswith(closer) and opener in prompt[-_END_CHARS:]:
            prompt = prompt.rpartition(opener)[0].removesuffix(self._thinking.lead)
        return prompt + self._thinking.forced_opener

    def without_reasoning(self, prompt: str) -> str:
        """Ends the reasoning in the prompt, for templates that have no switch to turn it off."""
        if self._channels and prompt.endswith(self._channels.next_message):
            return prompt + self._channels.no_reasoning
        if self._thinking and self._opens_reasoning(prompt):
            return f"{prompt}\n{self._thinking.closer}\n\n"
        return prompt

    def answer_format(self, prompt: str, tools: ToolUse | None, constrained: bool) -> AnswerFormat:
        """Returns what the answer to a rendered prompt may consist of."""
        markers = self._thinking
        if markers and markers.is_prose and markers.opener not in prompt:
            markers = None
        has_grammar = constrained or (tools and tools.required)
        if markers and has_grammar:
            closed = self._channels.no_reasoning if self._channels else markers.closer
            if prompt[-_END_CHARS:].rstrip().endswith(closed):
                markers = None  # the prompt has closed it, so the grammar need not allow it
        if tools:
            tools = replace(tools, parallel=tools.parallel and self.dialect.parallel)
        return AnswerFormat(
            thinking=markers,
            starts_thinking=self._opens_reasoning(prompt),
            dialect=self.dialect if tools else None,
            tools=tools,
            constrained=constrained,
            channels=self._channels,
            # SmolLM3 opens calls within its reasoning, but shares a dialect with models that don't.
            ends_thought_by_call=self.dialect.ends_thought_by_call
            or "SmolLM" in self._template.text,
        )

    def continued_format(
        self, content: str, tools: ToolUse | None, constrained: bool
    ) -> AnswerFormat:
        """Returns what the rest of an answer may consist of, once its content has begun."""
        whole = self.answer_format("", tools, constrained)
        if self._channels:  # the last message has begun, and no call can follow it
            return AnswerFormat(constrained=constrained, prefill=well_formed(content))
        markers = self._thinking
        if markers and content.lstrip().startswith(markers.opener):
            content = content.partition(markers.closer)[2].lstrip("\n")
        # Only Gemma 4 opens a thought after its content has begun.
        late = markers if markers and markers.label and not whole.is_bound else None
        return replace(whole, thinking=late, prefill=well_formed(content))

    def _opens_reasoning(self, prompt: str) -> bool:
        markers, end = self._thinking, prompt[-_END_CHARS:].rstrip()
        return bool(markers and end.removesuffix(markers.label).endswith(markers.opener))

    def _with_earlier_calls(self, messages: Messages, offers_tools: bool) -> Messages:
        """Puts earlier calls and their results into a form that reaches the prompt."""
        native = self._native_dialect
        if (native or not offers_tools) and self._renders_calls:
            return self.dialect.adapt(messages)
        if native and self._renders_calls_given_as_text:
            return history.with_arguments_as_text(native.adapt(messages))
        if native and native.write([]):
            return history.with_calls_in_content(native.adapt(messages), native.write)
        return history.as_plain_text(messages)

    def _with_instructions(self, messages: Messages, tools: Sequence[Tool]) -> Messages:
        """Describes the tools in the system message, or in the first if the template has none."""
        fields = self.dialect.instructions(tools) or {"content": teaching(tools)}
        first = messages[0]
        if first["role"] == "system":
            content = Spliced([first["content"], "\n\n", fields["content"]])
            return [first | fields | {"content": content}, *messages[1:]]
        if _PROBE in self._with_system_role:
            return [{"role": "system", **fields}, *messages]
        content = Spliced([fields["content"], "\n\n", first["content"]])
        return [first | {"content": content}, *messages[1:]]

    @cached_property
    def _native_dialect(self) -> Dialect | None:
        """The template's own dialect, provided that the tools can be offered in it."""
        dialect = dialects.detect(self._template.text)
        if dialect is None or self._lists_tools:
            return dialect
        # Models that were distilled from DeepSeek's have its template, but not its tokens.
        if dialect.needs_own_tokens and not self._is_one_token(dialect.opener):
            return None
        return dialect if dialect.instructions([]) else None

    def _is_one_token(self, text: str) -> bool:
        *_, last = self._tokenizer.encode(text, add_special_tokens=False)
        return self._tokenizer.token_bytes(last) == text.encode()

    @cached_property
    def _lists_tools(self) -> bool:
        return _PROBE in self._try([_USER], tools=[_PROBE_TOOL.declaration])

    @cached_property
    def _renders_calls(self) -> bool:
        """Whether the template writes out the tool calls of earlier turns."""
        user, turn, result = self.dialect.adapt(_round_of_calls(_PROBE))
        chats = [user, turn], [turn], [user, turn, result]
        return any(_PROBE in self._try(chat) for chat in chats)

    @cached_property
    def _renders_calls_given_as_text(self) -> bool:
        """Whether the template writes out calls whose arguments are text, as DeepSeek's does."""
        return _PROBE in self._try(history.with_arguments_as_text(_round_of_calls(_PROBE)))

    @cached_property
    def _give_reasoning(self) -> Callable[[Messages], Messages] | None:
        """The rewrite for a template that reads reasoning, but not from `reasoning_content`."""

        def chat() -> Messages:
            return _round_of_calls("f", reasoning_content=_PROBE)

        if not self._thinking or _PROBE in self._try(chat()):
            return None
        rewrites = history.with_reasoning_as_thinking, history.with_reasoning_as_part
        expected = self._thinking.opener + _PROBE
        return next((each for each in rewrites if expected in self._try(each(chat()))), None)

    @cached_property
    def _with_system_role(self) -> str:
        """The prompt for a chat that has a system message."""
        return self._try([{"role": "system", "content": _PROBE}, _USER])

    def _try(self, messages: Messages, /, **variables: object) -> str:
        """Returns the prompt for these inputs, which is empty if the template refuses them."""
        try:
            return self._template.render(messages, {**self._tokenizer.named, **variables})
        except RequestError:
            return ""


def _effort_variables(effort: str, level: str) -> dict[str, Any]:
    thinks = effort not in ("none", "minimal")
    return {"reasoning_effort": level, "enable_thinking": thinks, "thinking": thinks}


def _round_of_calls(name: str, **fields: str) -> Messages:
    """Returns a chat in which the assistant has called one function and has its result."""
    function = {"name": name, "arguments": {"x": "y"}}
    call = {"id": "a1b2c3d4e", "type": "function", "function": function}
    turn = {"role": "assistant", "content": "", "tool_calls": [call], **fields}
    return [_USER, turn, {"role": "tool", "tool_call_id": call["id"], "content": "?"}]
