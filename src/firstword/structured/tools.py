"""Reads and checks a request's tools and its tool_choice."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from firstword.errors import RequestError
from firstword.request import SamplingParams
from firstword.structured.loosening import loosened
from firstword.structured.schema import Schema, prepared, read_schema

MAX_TOOLS = 256
_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    declaration: dict[str, Any]  # what the chat template shows the model
    schema: Schema  # what the grammar enforces for the arguments
    strict: bool  # a schema that cannot be enforced is refused, and not loosened


@dataclass(frozen=True)
class ToolUse:
    """Which tools an answer may call, and whether it must."""

    shown: Sequence[Tool]  # those that the prompt lists
    allowed: Sequence[Tool]  # those that may be called; empty under tool_choice "none"
    required: bool
    parallel: bool  # an answer may hold several calls


def read_tools(params: SamplingParams) -> ToolUse | None:
    """Returns how the request's tools may be used, or None if it has none."""
    given, choice = params.tools, params.tool_choice
    if isinstance(given, str) or not isinstance(given, Sequence) or len(given) > MAX_TOOLS:
        raise RequestError(f"tools must be a list of at most {MAX_TOOLS} tools.", "tools")
    tools = [_tool(each, index) for index, each in enumerate(given)]
    by_name = {tool.name: tool for tool in tools}
    if len(by_name) < len(tools):
        raise RequestError("Two tools have the same name.", "tools")
    mode, names = _choice(choice, list(by_name))
    for name in names:
        if not isinstance(name, str) or name not in by_name:
            raise RequestError(f"tool_choice names {name!r:.80}, which is no tool.", "tool_choice")
    if mode == "required" and not names:
        raise RequestError("tool_choice requires a call, but there are no tools.", "tool_choice")
    if not tools:
        return None
    return ToolUse(
        shown=tools if names else [],
        allowed=[by_name[name] for name in dict.fromkeys(names)],
        required=mode in ("required", "function"),
        parallel=params.parallel_tool_calls and mode != "function",
    )


def _unwrap(entry: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Returns the fields that chat nests under `key` and the Responses API gives directly."""
    inner = entry.get(key)
    return inner if isinstance(inner, Mapping) else entry


def _choice(choice: object, all_names: list[str]) -> tuple[str, list[Any]]:
    """Returns the mode of a tool_choice and the names of the tools that it allows."""
    if choice in ("auto", "required", "none"):
        return str(choice), [] if choice == "none" else all_names
    if isinstance(choice, str):
        return "function", [choice]
    if isinstance(choice, Mapping) and choice.get("type") == "function":
        return "function", [_unwrap(choice, "function").get("name")]
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        mode, tools = map(_unwrap(choice, "allowed_tools").get, ("mode", "tools"))
        listing = isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools)
        if mode in ("auto", "required") and tools and listing:
            return mode, [_unwrap(tool, "function").get("name") for tool in tools]
    raise RequestError("tool_choice must be auto, none, required or a function.", "tool_choice")


def _tool(given: object, index: int) -> Tool:
    where = f"tools[{index}]"
    kind = given.get("type", "function") if isinstance(given, Mapping) else None
    if not isinstance(given, Mapping) or kind != "function":
        raise RequestError(
            f"{where} has the type {kind!r:.40}. Only function tools are supported.", "tools"
        )
    function = _unwrap(given, "function")
    name, about = function.get("name"), function.get("description") or ""
    if not isinstance(name, str) or not _NAME.fullmatch(name) or not isinstance(about, str):
        raise RequestError(
            f"{where} needs a name of letters, digits, _ and -, and text as its description.",
            "tools",
        )
    strict = function.get("strict") is True
    try:
        label = f"{where}.parameters"
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        parameters = read_schema(parameters, label)
        if parameters.get("type", "object") != "object":
            raise RequestError(f"{label} must describe an object.")
        schema = prepared(parameters | {"type": "object"}, label, closed=strict)
        schema = schema if strict else loosened(schema)
    except RequestError as error:
        raise RequestError(str(error), "tools") from None
    if schema.get("properties") == {} and not schema.get("required"):
        schema.setdefault("additionalProperties", False)  # it takes no arguments
    declaration = {"name": name, "description": about, "parameters": parameters}
    return Tool(name, {"type": "function", "function": declaration}, schema, strict)
