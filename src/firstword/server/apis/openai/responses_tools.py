"""Presents the tools of /v1/responses to the model, which knows only plain functions.

A tool in a namespace gets the namespace before its name. A custom tool, which takes free text,
becomes a function of one string. Tools of other types are passed over: they run on OpenAI's
servers, or have schemas that only its models know.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from firstword.errors import RequestError
from firstword.server.json_text import Json

CUSTOM_ARGUMENT = "input"
_CALLABLE = ("function", "custom")
_MAX_NAMESPACE_CHARS = 128  # it is copied into each of its tools, whose names have this limit


class Origin(NamedTuple):
    """The tool behind a function, as the client declared it and expects to see it in a call."""

    name: object
    namespace: object
    is_custom: bool


class Functions:
    """The functions that stand for a request's tools."""

    def __init__(self, tools: Sequence[object]) -> None:
        self.declarations: list[Json] = []
        self._origins: dict[str, Origin] = {}
        self._declared: dict[str, Json] = {}
        for tool in map(_checked, tools):
            if tool["type"] != "namespace":
                self._add(tool, namespace=None)
                continue
            name, members = tool.get("name"), tool.get("tools")
            if not isinstance(name, str) or not isinstance(members, list):
                raise RequestError("A namespace in tools needs a name and its tools.", "tools")
            if len(name) > _MAX_NAMESPACE_CHARS:
                limit = f"{_MAX_NAMESPACE_CHARS} characters at most"
                raise RequestError(f"The name of a namespace in tools may have {limit}.", "tools")
            for member in map(_checked, members):
                self._add(member, name)

    def origin(self, name: str) -> Origin:
        return self._origins.get(name, Origin(name, namespace=None, is_custom=False))

    def _add(self, tool: Json, namespace: str | None) -> None:
        if tool["type"] not in _CALLABLE:
            return
        name, is_custom = function_name(tool | {"namespace": namespace}), tool["type"] == "custom"
        declaration = (_as_function(tool) if is_custom else tool) | {"name": name}
        if isinstance(name, str):  # any other name is refused when the declarations are read
            if self._declared.get(name) == declaration:
                return  # two tool searches may find the same tool
            self._declared[name] = declaration
            self._origins[name] = Origin(tool["name"], namespace, is_custom)
        self.declarations.append(declaration)


def function_name(named: Json) -> Any:
    """Returns the model's name for the tool that a declaration, a call or a choice names."""
    name, namespace = named.get("name"), named.get("namespace")
    if isinstance(name, str) and isinstance(namespace, str) and namespace:
        return f"{namespace.rstrip('_')}__{name}"
    return name


def function_choice(choice: object) -> object:
    """Returns a tool_choice that names functions, as the model knows them."""
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") == "allowed_tools" and isinstance(tools := choice.get("tools"), list):
        kept = [tool for tool in map(_checked, tools) if tool["type"] in _CALLABLE]
        return choice | {"tools": list(map(function_choice, kept))}
    if choice.get("type") in _CALLABLE:
        return choice | {"type": "function", "name": function_name(choice)}
    return choice


def _checked(tool: object) -> Json:
    if not isinstance(tool, dict) or not isinstance(tool.get("type", ""), str):
        raise RequestError("Each of tools must be an object with a type.", "tools")
    return {"type": "function"} | tool


def _as_function(custom: Json) -> Json:
    about, form = "The tool's whole input, as plain text.", custom.get("format")
    if isinstance(form, dict) and form.get("type") == "grammar":
        about += f" It must follow this {form.get('syntax')} grammar:\n{form.get('definition')}"
    parameters = {
        "type": "object",
        "properties": {CUSTOM_ARGUMENT: {"type": "string", "description": about}},
        "required": [CUSTOM_ARGUMENT],
        "additionalProperties": False,
    }
    return {"type": "function", "description": custom.get("description"), "parameters": parameters}
