"""Chat templates, rendered in a sandbox with the settings and helpers that transformers gives."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from firstword.errors import ModelError, RequestError


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it on the instance)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **style: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **style)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    def __init__(self, text: str, origin: str) -> None:
        self.text = text
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda style: datetime.now().strftime(style)
        try:
            self._template = environment.from_string(text)
        except jinja2.TemplateSyntaxError as cause:
            raise ModelError(
                f"The chat template of {origin} is invalid at line {cause.lineno}: "
                f"{cause.message} Give another with --chat-template."
            ) from None

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, object]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**defaults, **variables, "messages": messages})
        except Exception as cause:  # a template is a program, and can fail in any way
            raise RequestError(
                f"The chat template refused these messages: {cause}", "messages"
            ) from None
