"""Rewrites the earlier turns of a chat for templates that cannot take them as they are."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from firstword.text.messages import Messages, Spliced, to_json


def with_arguments_as_text(messages: Messages) -> Messages:
    """Gives each call its arguments as JSON text, and not as an object."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = to_json(call["function"]["arguments"])
    return messages


def with_calls_in_content(
    messages: Messages, write: Callable[[list[tuple[str, object]]], Spliced | None]
) -> Messages:
    """Spells each turn's calls at the end of its content, as the model itself wrote them."""
    for message in messages:
        functions = [call["function"] for call in message.pop("tool_calls", ())]
        calls = [(str(function.get("name")), function["arguments"]) for function in functions]
        if calls and (written := write(calls)):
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


def with_one_call_a_turn(messages: Messages) -> Messages:
    """Gives each call a turn of its own, which its result follows."""
    adapted: Messages = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results and adapted and "tool_calls" in adapted[-1]:
            adapted += _interleaved(adapted.pop(), list(run))
        else:
            adapted += run
    return [each for turn in adapted for each in _split(turn)]


def _split(turn: dict[str, Any]) -> Messages:
    """Returns a turn for each call. The first has the text and the reasoning."""
    if "tool_calls" not in turn:
        return [turn]
    first, *others = turn["tool_calls"]
    later = ({"role": "assistant", "content": "", "tool_calls": [call]} for call in others)
    return [turn | {"tool_calls": [first]}, *later]


def _interleaved(turn: dict[str, Any], results: Messages) -> Iterator[dict[str, Any]]:
    """Yields each call and then its result, which is found by its id, or else by its place."""
    turns = _split(turn)
    ids = [str(each["tool_calls"][0].get("id")) for each in turns]
    given = [str(result.get("tool_call_id")) for result in results]
    if not set(given) <= set(ids):
        ids, given = list(map(str, range(len(turns)))), list(map(str, range(len(results))))
    waiting: dict[str, deque[dict[str, Any]]] = defaultdict(deque)
    for call_id, result in zip(given, results, strict=True):
        waiting[call_id].append(result)
    for call_id, each in zip(ids, turns, strict=True):
        yield each
        if waiting[call_id]:
            yield waiting[call_id].popleft()
    for left in waiting.values():
        yield from left
