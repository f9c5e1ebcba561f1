"""Decides what a grammar enforces of a request's constraint and of its tools' schemas."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from firstword.errors import RequestError
from firstword.request import SamplingParams
from firstword.structured.lark import Lark, regex_rule
from firstword.structured.schema import check_size, prepared, read_schema
from firstword.structured.tools import Tool


def content(lark: Lark, params: SamplingParams) -> str:
    """Returns the Lark expression for the request's schema, choice, regex or grammar."""
    if params.schema is not None:
        return lark.json(prepared(read_schema(params.schema, "schema"), "schema"))
    if params.choice is not None:
        check_size("|".join(params.choice), "choice")
        return lark.one_of(params.choice)
    if params.regex is not None:
        check_size(params.regex, "regex")
        return regex_rule(params.regex) if params.regex else '""'
    check_size(params.grammar or "", "grammar")
    return "@own"


def enforceable(
    tools: Sequence[Tool], compile_calls: Callable[[Sequence[Tool]], object]
) -> Sequence[Tool]:
    """Returns the tools with schemas for which `compile_calls` raises no error.

    Bisection finds each tool that fails. A strict one is refused, and another takes any object.
    """
    try:
        compile_calls(tools)
    except RequestError as error:
        if len(tools) > 1:
            halves = tools[: len(tools) // 2], tools[len(tools) // 2 :]
            return [tool for half in halves for tool in enforceable(half, compile_calls)]
        if tools[0].strict:
            raise RequestError(f"{tools[0].name}: {error}", "tools") from None
        return [replace(tools[0], schema={"type": "object"})]
    return tools
