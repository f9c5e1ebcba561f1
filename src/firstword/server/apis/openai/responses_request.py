"""Translates a request to /v1/responses into a chat."""

from itertools import groupby
from operator import itemgetter
from typing import Any, Literal

from firstword.errors import RequestError
from firstword.images.sources import GivenImage
from firstword.request import SamplingParams, check_number
from firstword.server.apis.openai.bodies import ConversationBody
from firstword.server.apis.openai.responses_tools import (
    CUSTOM_ARGUMENT,
    Functions,
    function_choice,
    function_name,
)
from firstword.service.fields import LLAMA_CPP_CONSTRAINTS, read_constraint, refuse
from firstword.text.messages import MAX_MESSAGES, join_parts

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal")
_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")
# These record the work of hosted tools, which the model is not shown.
_HOSTED_ITEMS = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_list_tools",
    "mcp_call",
    "tool_search_call",
)


class ResponsesBody(ConversationBody):
    input: str | list[dict[str, Any]]
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: dict[str, Any] | None = None
    reasoning: dict[str, Any] | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    truncation: Literal["auto", "disabled"] | None = None

    def functions(self) -> Functions:
        tools = list(self.tools or ())
        for item in self._items():
            if item.get("type") in _ITEMS_WITH_TOOLS and isinstance(item.get("tools"), list):
                tools += item["tools"]
        return Functions(tools)

    def constraint(self) -> tuple[dict[str, Any], str | None]:
        if not (given := (self.text or {}).get("format")):
            return super().constraint()
        try:
            values = dict(self) | {"response_format": given}
            return read_constraint(values, LLAMA_CPP_CONSTRAINTS)[0], "text.format"
        except RequestError as error:
            message = str(error).replace("response_format", "text.format")
            raise RequestError(message, "text.format") from None

    def params(self) -> SamplingParams:
        for name in filter((self.model_extra or {}).get, _STATEFUL):
            refuse(name, "Nothing is stored: send the whole conversation as input.")
        overrides: dict[str, Any] = {"n": 1, "tools": self.functions().declarations}
        overrides["tool_choice"] = function_choice(self.tool_choice)
        if self.max_output_tokens is not None:
            check_number(self.max_output_tokens, "max_output_tokens", True, -1, 2**63 - 1)
            overrides["max_tokens"] = self.max_output_tokens
        if effort := (self.reasoning or {}).get("effort"):
            overrides["reasoning_effort"] = effort
        with_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        return self._conversation_params(bool(with_logprobs), **overrides)

    def _items(self) -> list[dict[str, Any]]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        if len(self.input) > MAX_MESSAGES:
            raise RequestError(f"input may hold {MAX_MESSAGES:,} items at most.", "input")
        return self.input

    def messages(self) -> list[dict[str, Any]]:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(self._items()):
            if item.get("type") not in (*_HOSTED_ITEMS, *_ITEMS_WITH_TOOLS):
                messages.append(_as_message(item, f"input[{index}]"))
        if not messages:
            raise RequestError("input must hold at least one message.", "input")
        turns = groupby(messages, itemgetter("role"))
        return [message for role, run in turns for message in _joined(role, list(run))]


def _as_message(item: dict[str, Any], where: str) -> dict[str, Any]:
    kind, role = item.get("type", "message"), item.get("role")
    if kind == "message" and role in ("system", "developer", "user", "assistant"):
        read = _with_images if role == "user" else _text
        content = read(item.get("content"), f"{where}.content")
        return {"role": "system" if role == "developer" else role, "content": content}
    if kind == "reasoning":
        parts = item.get("content") or item.get("summary") or ""
        return {"role": "assistant", "reasoning_content": _text(parts, f"{where}.content")}
    if kind in ("function_call", "custom_tool_call"):
        arguments = item.get("arguments")
        if kind == "custom_tool_call":
            arguments = {CUSTOM_ARGUMENT: _text(item.get("input"), f"{where}.input")}
        function = {"name": function_name(item), "arguments": arguments}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [call]}
    if kind in ("function_call_output", "custom_tool_call_output"):
        content = _with_images(item.get("output"), f"{where}.output")
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
    raise RequestError(
        f"{where} has the type {kind!r:.40} and the role {role!r:.40}. Only messages, reasoning, "
        "tool calls and their outputs are supported.",
        where,
    )


def _with_images(content: object, where: str) -> object:
    if not isinstance(content, list):
        return _text(content, where)
    return [
        GivenImage.of_part(part, f"{where}[{index}]")
        if isinstance(part, dict) and part.get("type") == "input_image"
        else _text([part], where)
        for index, part in enumerate(content)
    ]


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else [None]:
        known = isinstance(part, dict) and part.get("type") in _TEXT_PARTS
        text = part.get("text", part.get("refusal")) if part and known else None
        if not isinstance(text, str):
            raise RequestError(f"{where} must be text, or parts that are text.", where)
        texts.append(text)
    return join_parts(texts)


def _joined(role: str, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Merges consecutive messages of the assistant, or of the system, into one.

    An assistant's turn arrives as several items, and many templates take only one system message.
    """
    if role not in ("assistant", "system"):
        return messages
    texts = {
        key: "\n\n".join(filter(None, (message.get(key) for message in messages)))
        for key in ("content", "reasoning_content")
    }
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    return [
        {"role": role, "content": "", "tool_calls": calls} | {k: v for k, v in texts.items() if v}
    ]
