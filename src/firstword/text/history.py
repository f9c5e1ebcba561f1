"""Rewrites the earlier turns of a chat for templates that cannot take them as they are."""

from collections.abc import Iterator
from typing import Any

from firstword.text.dialects.dialect import Dialect, to_json
from firstword.text.messages import Messages, Spliced


def with_arguments_as_text(messages: Messages) -> Messages:
    """Gives each call its arguments as JSON text, and not as an object."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = to_json(call["function"]["arguments"])
    return messages


def with_calls_in_content(messages: Messages, dialect: Dialect) -> Messages:
    """Spells each turn's calls at the end of its content, as the model itself wrote them."""
    for message in messages:
        functions = [call["function"] for call in message.pop("tool_calls", ())]
        calls = [(str(function.get("name")), function["arguments"]) for function in functions]
        if calls and (written := dialect.write(calls)):
            message["content"] = Spliced([message["content"], written])
    return messages


def as_plain_text(messages: Messages) -> Messages:
    """Rewrites tool calls as part of their turn's content, and tool results as user turns."""
    plain: Messages = []
    follows_result = False
    for message in messages:
        parts = [message["content"]]
        if message["role"] == "tool":
            parts = [f"<tool_response>\n{message['content']}\n</tool_response>"]
        for call in message.get("tool_calls", ()):
            fields = {key: call["function"].get(key) for key in ("name", "arguments")}
            parts.append(f"<tool_call>\n{to_json(fields)}\n</tool_call>")
        role = "user" if message["role"] == "tool" else message["role"]
        if follows_result and role == "user":
            parts.insert(0, plain.pop()["content"])
        kept = {key: value for key, value in message.items() if key != "tool_calls"}
        plain.append(kept | {"role": role, "content": "\n".join(filter(None, parts))})
        follows_result = message["role"] == "tool"
    return plain


def with_reasoning_as_thinking(messages: Messages) -> Messages:
    """Gives earlier reasoning under the key `thinking`."""
    for message in _with_reasoning(messages):
        message.setdefault("thinking", message["reasoning_content"])
    return messages


def with_reasoning_as_part(messages: Messages) -> Messages:
    """Gives earlier reasoning as the first part of its turn's content."""
    for message in _with_reasoning(messages):
        message["content"] = [
            {"type": "thinking", "thinking": message["reasoning_content"]},
            {"type": "text", "text": message["content"]},
        ]
    return messages


def _with_reasoning(messages: Messages) -> Iterator[dict[str, Any]]:
    for message in messages:
        reasoning = message.get("reasoning_content")
        if message["role"] == "assistant" and reasoning and isinstance(reasoning, str):
            yield message


def without_system_role(messages: Messages) -> Messages:
    """Moves the system messages that open a chat to the start of the user's first message."""
    count = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    if count < len(messages) and messages[count]["role"] == "user":
        count += 1
    parts = [part for message in messages[:count] for part in ("\n\n", message["content"])]
    return [
        messages[count - 1] | {"role": "user", "content": Spliced(parts[1:])},
        *messages[count:],
    ]
