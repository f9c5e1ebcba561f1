"""Translates the system prompt and the content blocks of the Messages API into chat messages."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from firstword.errors import RequestError
from firstword.images.sources import GivenImage
from firstword.server.json_text import Json

# Claude Code opens its system prompt with this line, which changes between requests. Every token
# after it would miss the prefix cache.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
# Only Anthropic's servers can read these blocks, or the results of the tools that they run.
_HOSTED_BLOCKS = ("redacted_thinking", "server_tool_use", "mcp_tool_use")
_HOSTED_RESULT_ENDING = "_tool_result"


class _Block(NamedTuple):
    type: str
    fields: Json
    where: str  # its place in the request, for errors

    def text(self, key: str) -> str:
        if not isinstance(value := self.fields.get(key), str):
            raise RequestError(f"{self.where}.{key} must be a string.", f"{self.where}.{key}")
        return value


def as_messages(system: object, given: list[Json]) -> list[Json]:
    texts = [text for block in _blocks(system or [], "system") for text in _texts(block)]
    texts = [kept for text in texts if (kept := _ATTRIBUTION.sub("", text))]
    messages = [_message("system", texts)] if texts else []
    # Consecutive messages of one role are a single turn.
    for role, run in groupby(enumerate(given), lambda pair: pair[1].get("role")):
        turn = [(f"messages[{index}]", message) for index, message in run]
        if role not in ("user", "assistant", "system"):
            where = f"{turn[0][0]}.role"
            raise RequestError(f"{where} must be user, assistant or system.", where)
        blocks = [b for where, m in turn for b in _blocks(m.get("content"), f"{where}.content")]
        messages += [_assistant_turn(blocks)] if role == "assistant" else _other_turn(role, blocks)
    if messages[-1] == _message("assistant", []):  # an empty prefill asks for an ordinary answer
        messages.pop()
    return messages


def is_prefilled(messages: list[Json]) -> bool:
    """Returns whether the answer is to continue the last message."""
    last = messages[-1] if messages else {}
    return last.get("role") == "assistant" and "tool_calls" not in last


def _message(role: str, parts: Sequence[str | GivenImage]) -> Json:
    return {"role": role, "content": [part for part in parts if part]}


def _assistant_turn(blocks: list[_Block]) -> Json:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        if block.type == "thinking":
            thoughts.append(block.text("thinking"))
        elif block.type == "tool_use":
            arguments = block.fields.get("input")
            if not isinstance(arguments, dict):
                where = f"{block.where}.input"
                raise RequestError(f"{where} must be an object.", where)
            function = {"name": block.text("name"), "arguments": arguments}
            calls.append({"id": block.text("id"), "type": "function", "function": function})
        else:
            texts += _texts(block)
    others = {"reasoning_content": "\n\n".join(filter(None, thoughts)), "tool_calls": calls}
    return _message("assistant", texts) | {key: value for key, value in others.items() if value}


def _other_turn(role: str, blocks: list[_Block]) -> list[Json]:
    """Each tool result becomes a message of its own. They come first, right after their calls."""
    results = [_tool_result(block) for block in blocks if block.type == "tool_result"]
    parts = [part for block in blocks if block.type != "tool_result" for part in _parts(block)]
    return [*results, _message(role, parts)] if parts or not results else results


def _tool_result(block: _Block) -> Json:
    inner = _blocks(block.fields.get("content") or [], f"{block.where}.content")
    parts = [part for each in inner for part in _parts(each)]
    if block.fields.get("is_error"):  # templates have no field for it
        parts.insert(0, "Error: ")
    return _message("tool", parts) | {"tool_call_id": block.text("tool_use_id")}


def _blocks(content: object, where: str) -> Iterator[_Block]:
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string or a list of blocks.", where)
    for index, fields in enumerate(content):
        kind = fields.get("type") if isinstance(fields, dict) else None
        if not isinstance(kind, str):
            raise RequestError(f"{where}[{index}] must be a block with a type.", where)
        if kind not in _HOSTED_BLOCKS and not kind.endswith(_HOSTED_RESULT_ENDING):
            yield _Block(kind, fields, f"{where}[{index}]")


def _parts(block: _Block) -> Sequence[str | GivenImage]:
    if block.type == "image":
        return [GivenImage.of_part(block.fields, block.where)]
    return _texts(block)


def _texts(block: _Block) -> list[str]:
    """Returns what the model is shown of a block, or raises if that is not text."""
    if block.type == "text":
        return [block.text("text")]
    if block.type == "tool_reference":
        return [block.text("tool_name")]
    source = block.fields.get("source")
    if block.type == "document" and isinstance(source, dict) and source.get("type") == "text":
        labels = [block.text(key) for key in ("title", "context") if block.fields.get(key)]
        return [*labels, _Block("text", source, f"{block.where}.source").text("data")]
    if block.type == "search_result":
        inner = _blocks(block.fields.get("content"), f"{block.where}.content")
        return [block.text("title"), block.text("source"), *(each.text("text") for each in inner)]
    raise RequestError(
        f"{block.where} has the type {block.type!r:.40}. That is not supported here.", block.where
    )
