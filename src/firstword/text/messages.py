"""Brings the chat messages that clients send into the one form that templates expect."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from firstword.errors import RequestError
from firstword.images.sources import PART_TYPES, GivenImage
from firstword.structured.schema import is_too_deep
from firstword.text.json_size import structure_bytes

MAX_MESSAGES = 20_000
Message = Mapping[str, Any]
Messages = list[dict[str, Any]]
_Mark = Callable[[GivenImage], str]
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = ("text", "refusal", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_REASONING_KEYS = ("thinking", "reasoning", "text", "content", "summary")
_REPEATED_PARTS = ("tool_call", "tool_use", "function_call")  # copies of a turn's `tool_calls`


@dataclass(frozen=True)
class Markup:
    """Text of our own in a message. Unlike a client's text, it can spell control tokens."""

    text: str


@dataclass(frozen=True)
class Spliced:
    """A string in a message whose parts are kept apart, because only some of them are Markup."""

    parts: Sequence["str | Markup | Spliced"]


def normalize(messages: object, require_room: Callable[[int], None], mark: _Mark) -> Messages:
    """Checks the messages, and returns copies whose content is text and whose calls are parsed.

    `require_room` is told how much memory the parsed arguments take, and may raise. `mark` is given
    each image, and returns the text that takes its place.
    """
    parsed_bytes = 0

    def parse(arguments: str) -> object:
        nonlocal parsed_bytes
        parsed_bytes += structure_bytes(arguments.encode(errors="replace"))
        require_room(parsed_bytes)
        try:
            return json.loads(arguments)
        except (ValueError, RecursionError):  # agents send back calls that max_tokens cut short
            return {"invalid_json": arguments}

    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    if len(messages) > MAX_MESSAGES:
        raise RequestError(f"messages may hold {MAX_MESSAGES:,} messages at most.", "messages")
    return [_message(m, f"messages[{i}]", parse, mark) for i, m in enumerate(messages)]


def _message(
    given: object, where: str, parse: Callable[[str], object], mark: _Mark
) -> dict[str, Any]:
    if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}.", f"{where}.role")
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    images = message.pop("images", [])  # as in Ollama's API
    if not isinstance(images, list | tuple):
        raise RequestError(f"{where}.images must be a list.", f"{where}.images")
    if "content" not in message and message["role"] != "assistant" and not images:
        raise RequestError(f"{where} has no content.", f"{where}.content")
    if message["role"] not in ("user", "tool"):
        mark = _refuse_image
    leading = "".join(mark(GivenImage(x, f"{where}.images[{i}]")) for i, x in enumerate(images))
    text, reasoning = _content(message.get("content", ""), f"{where}.content", mark)
    message["content"] = leading + text
    if reasoning:
        message.setdefault("reasoning_content", reasoning)
    if isinstance(message.get("reasoning"), str):  # vLLM's name for reasoning_content
        message.setdefault("reasoning_content", message["reasoning"])
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise RequestError(f"{where}.tool_calls must be a list.", f"{where}.tool_calls")
    if calls:
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls", parse) for call in calls]
    return message


def _refuse_image(given: GivenImage) -> str:
    problem = "is an image, but only the user's messages and tools' results may hold one."
    raise RequestError(f"{given.where} {problem}", given.param)


def _content(content: object, where: str, mark: _Mark) -> tuple[str, str]:
    """Returns the text of a message's content, and any reasoning among its parts."""
    if isinstance(content, str):
        return content, ""
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string or a list of parts.", where)
    earlier, texts, thoughts = "", [], []  # `earlier` ends with the latest image
    for index, given in enumerate(content):
        part = {"type": "text", "text": given} if isinstance(given, str) else given
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in _REASONING_PARTS:
            thoughts += _reasoning_texts(part)
        elif kind in _TEXT_PARTS and isinstance(text := part.get("text", part.get(kind)), str):
            texts.append(text)
        elif _is_image(part):
            earlier += join_parts(texts) + mark(_image(part, f"{where}[{index}]"))
            texts = []
        elif kind not in _REPEATED_PARTS:
            raise RequestError(
                f"{where} has a part of type {kind!r:.40} without text. Give text or images.",
                where,
            )
    return earlier + join_parts(texts), join_parts(thoughts)


def holds_an_image(message: object) -> bool:
    if not isinstance(message, Mapping):
        return False
    parts = content if isinstance(content := message.get("content"), list) else []
    return message.get("images") is not None or any(map(_is_image, parts))


def _is_image(part: object) -> bool:
    is_typed = isinstance(part, Mapping) and part.get("type") in PART_TYPES
    return is_typed or isinstance(part, GivenImage)


def _image(part: Any, where: str) -> GivenImage:
    """Reads an image part, unless an API has done so to keep its original place for errors."""
    return part if isinstance(part, GivenImage) else GivenImage.of_part(part, where)


def _reasoning_texts(part: Mapping[str, Any]) -> list[str]:
    """Clients give reasoning under several keys, as a string or as a list of text parts."""
    found = next(filter(None, map(part.get, _REASONING_KEYS)), "")
    inner = found if isinstance(found, list) else [{"text": found}]
    texts = (each.get("text") for each in inner if isinstance(each, Mapping))
    return [text for text in texts if isinstance(text, str)]


def join_parts(texts: Iterable[str]) -> str:
    """Joins text parts, with a line break wherever neither side has whitespace."""
    joined: list[str] = []
    for text in filter(None, texts):
        if joined and not (joined[-1][-1].isspace() or text[0].isspace()):
            joined.append("\n")
        joined.append(text)
    return "".join(joined)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def well_formed(text: str) -> str:
    """Replaces each lone surrogate, which JavaScript leaves when it cuts text, with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _tool_call(call: object, where: str, parse: Callable[[str], object]) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        raise RequestError(f"Each of {where} needs a function.", where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse(arguments)
    if is_too_deep(arguments):
        raise RequestError(f"The arguments in {where} are nested too deeply.", "messages")
    return {**call, "function": {**function, "arguments": arguments}}


def map_strings(value: Any, function: Callable[[str], str]) -> Any:
    """Returns a copy of a JSON value with `function` applied to every string, keys included.

    Markup is spared, the parts of a Spliced string are joined, and lone surrogates are replaced.
    """
    if isinstance(value, Markup):
        return value.text
    if isinstance(value, Spliced):
        return "".join(map_strings(part, function) for part in value.parts)
    if isinstance(value, str):
        return function(value if value.isascii() else well_formed(value))
    if isinstance(value, Mapping):
        return {map_strings(k, function): map_strings(v, function) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, function) for item in value]
    return value
