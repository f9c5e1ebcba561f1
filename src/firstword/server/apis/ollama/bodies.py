"""The request bodies of Ollama's API, and their translation into prompts and SamplingParams."""

import math
import re
from collections import defaultdict
from typing import Any

from pydantic import SkipValidation, StrictBool, StrictInt

from firstword.errors import RequestError
from firstword.images.sources import GivenImage
from firstword.request import MAX_TOP_LOGPROBS, SamplingParams, check_number
from firstword.server.bodies import MAX_CHAT_BYTES, Body
from firstword.service.fields import read_llama_cpp, refuse, respell
from firstword.text.prompts import Chat

_SAME_OPTIONS = ["temperature", "top_k", "top_p", "min_p", "seed", "stop"]
_SAME_OPTIONS += ["presence_penalty", "frequency_penalty"]
_UNIT_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = rf"(\d{{1,18}}(?:\.\d{{0,18}})?|\.\d{{1,18}})({'|'.join(_UNIT_S)})"


class ModelBody(Body):
    model: str | None = None
    keep_alive: float | str | None = None
    options: dict[str, Any] | None = None

    def keep_alive_s(self) -> float | None:
        """Parses keep_alive: seconds, or a duration such as 1h30m. A negative one never ends."""
        given = self.keep_alive
        if isinstance(given, str):
            if re.fullmatch(r"-?\d{1,18}(\.\d+)?", given):
                given = float(given)
            elif re.fullmatch(rf"[-+]?({_DURATION_PART}){{1,8}}", given):
                seconds = sum(float(n) * _UNIT_S[u] for n, u in re.findall(_DURATION_PART, given))
                given = -seconds if given.startswith("-") else seconds
            else:
                problem = "keep_alive must be a number of seconds, or a duration such as 5m."
                raise RequestError(problem, "keep_alive")
        return given if given is None or given >= 0 else math.inf


class GenerationBody(ModelBody):
    most_bytes = MAX_CHAT_BYTES

    stream: bool | None = None  # unlike in other APIs, the default is to stream
    format: str | dict[str, Any] | None = None
    think: StrictBool | str | None = None
    truncate: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def params(self, is_chat: bool, **more: Any) -> SamplingParams:
        """Options that only say how to load a model, such as num_ctx, are ignored."""
        options = {key: value for key, value in (self.options or {}).items() if value is not None}
        given = {name: options[name] for name in _SAME_OPTIONS if name in options}
        # Ollama's clients often send its default window. Only 0, which means off, is followed.
        if options.pop("repeat_last_n", None) == 0:
            options["repeat_penalty"] = 1.0
        given |= read_llama_cpp(options)
        limit = options.get("num_predict", -1)
        check_number(limit, "num_predict", True, -2, 2**63 - 1)
        given["max_tokens"] = limit if limit > 0 else -1
        if given.get("seed") == -1:
            del given["seed"]
        if self.logprobs:
            check_number(self.top_logprobs or 0, "top_logprobs", True, 0, MAX_TOP_LOGPROBS)
            given["logprobs"] = self.top_logprobs or 0
        given |= {"schema": self._schema(), "reasoning_effort": self._effort(), **more}
        return SamplingParams(**respell(given, is_chat))

    def _schema(self) -> dict[str, Any] | None:
        if self.format == "json":
            return {"type": "object"}
        if self.format and isinstance(self.format, str):
            raise RequestError('format must be "json" or a JSON schema.', "format")
        return self.format if isinstance(self.format, dict) else None

    def _effort(self) -> str | None:
        if isinstance(self.think, bool):
            return "high" if self.think else "none"  # a lower effort would limit the thought
        return self.think


class OllamaChatBody(GenerationBody):
    messages: SkipValidation[list[dict[str, Any]] | None] = None
    tools: list[dict[str, Any]] | None = None

    def chat(self) -> Chat:
        """As in Ollama, a chat that is too long loses its oldest turns unless it asks otherwise."""
        messages = self.messages
        if isinstance(messages, list):
            messages = _translated(messages)
        return Chat(messages, truncate=self.truncate is not False)

    @property
    def continues(self) -> bool:
        """Whether the last message is the assistant's text, which the answer then continues."""
        last = self.messages[-1] if isinstance(self.messages, list) and self.messages else None
        is_assistants = isinstance(last, dict) and last.get("role") == "assistant"
        return bool(last and is_assistants and last.get("content") and not last.get("tool_calls"))


def _translated(messages: list[Any]) -> list[Any]:
    """Gives calls the ids that templates expect, and pairs each result with its call.

    Whatever is malformed stays as it is, to be refused with the other APIs' messages.
    """
    translated: list[Any] = []
    open_calls = _OpenCalls([])
    for index, given in enumerate(messages):
        if not isinstance(given, dict):
            return messages
        message: dict[str, Any] = {"role": given.get("role"), "content": given.get("content") or ""}
        if given.get("images"):
            message["images"] = given["images"]
        if given.get("thinking"):
            message["reasoning_content"] = given["thinking"]
        if calls := given.get("tool_calls"):
            if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
                return messages
            message["tool_calls"] = [_call(x, f"{index:05}{i:04}") for i, x in enumerate(calls)]
            open_calls = _OpenCalls(message["tool_calls"])
        if message["role"] == "tool":
            message |= open_calls.answer(given)
        translated.append(message)
    return translated


def _call(call: dict[str, Any], spare_id: str) -> dict[str, Any]:
    function = call.get("function")
    if isinstance(function, dict):
        function = {key: function.get(key) for key in ("name", "arguments")}
    return {"id": call.get("id") or spare_id, "type": "function", "function": function}


class _OpenCalls:
    """The calls of the latest assistant message that no tool result has answered yet."""

    def __init__(self, calls: list[dict[str, Any]]) -> None:
        self._open: dict[int, tuple[object, object]] = {}  # each call's id and name, by its index
        self._indexes = defaultdict[str, list[int]](list)  # the earliest call is last
        for index, call in reversed(list(enumerate(calls))):
            name = call["function"]["name"] if isinstance(call["function"], dict) else None
            self._open[index] = call["id"], name
            for key in self._keys(call["id"], name):
                self._indexes[key].append(index)

    def answer(self, result: dict[str, Any]) -> dict[str, Any]:
        """Takes the call that a result answers: by its id, by its name, or else the first."""
        call_id, name = result.get("tool_call_id"), result.get("tool_name")
        for key in self._keys(call_id, name):
            while self._indexes[key]:
                if call := self._open.pop(self._indexes[key].pop(), None):
                    return {"tool_call_id": call[0], "name": name or call[1]}
        return {"tool_call_id": call_id, "name": name}

    @staticmethod
    def _keys(call_id: object, name: object) -> list[str]:
        """Returns the keys under which a call is found, from the closest match to the loosest."""
        return [f"both {call_id!r} {name!r}", f"id {call_id!r}", f"name {name!r}", "any"]


class OllamaGenerateBody(GenerationBody):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    raw: bool | None = None
    context: list[StrictInt] | None = None
    images: list[str] | None = None

    def chat(self) -> Chat:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        images = (GivenImage(data, f"images[{i}]") for i, data in enumerate(self.images or ()))
        return Chat([*opening, {"role": "user", "content": [*images, self.prompt or ""]}])

    def check(self) -> None:
        extra = self.model_extra or {}
        if self.images and (self.raw or self.suffix or self.context):
            raise RequestError("images go with neither raw, suffix nor context.", "images")
        if extra.get("template"):
            refuse("template", "Send the finished prompt with raw, or serve with --chat-template.")
        if self.raw and (self.system or self.context):
            raise RequestError("raw takes neither system nor context.", "raw")


class OllamaEmbedBody(ModelBody):
    input: str | list[str] | None = None
    truncate: bool | None = None
    dimensions: StrictInt | None = None


class OllamaEmbeddingsBody(ModelBody):
    prompt: str | None = None


class OllamaShowBody(Body):
    model: str | None = None
    name: str | None = None  # older clients send this instead
