"""The program that runs chat templates, with the settings and helpers that transformers gives.

A template is untrusted code. Jinja's sandbox keeps it from Python's internals, but only a process
of its own can bound its time and memory. This file runs as a script, and reads JSON lines.
"""

import contextlib
import functools
import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_MEMORY_BYTES, MAX_CHARS = 1 << 30, 32 << 20


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it on the instance)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **style: Any) -> str:
    """Replaces Jinja's `tojson` filter, which escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **style)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda style: datetime.now().strftime(style)
    return environment.from_string(source)


def _answer(source: str, variables: dict[str, Any] | None) -> dict[str, str]:
    """Renders a template, or only compiles it if `variables` is None."""
    try:
        template, parts, size = _compiled(source), [], 0
        for part in () if variables is None else template.generate(variables):
            parts.append(part)
            if (size := size + len(part)) > MAX_CHARS:
                return {"error": f"it wrote more than {MAX_CHARS:,} characters."}
        return {"text": "".join(parts)}
    except jinja2.TemplateSyntaxError as cause:
        return {"error": f"at line {cause.lineno}: {cause.message}"}
    except MemoryError:
        return {"error": f"it needs more than {MAX_MEMORY_BYTES >> 20} MiB."}
    except Exception as cause:  # a template is a program, and can fail in any way
        return {"error": str(cause)[:1000]}


if __name__ == "__main__":
    with contextlib.suppress(ValueError, OSError):  # a lower limit is set, or macOS has none
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    for line in sys.stdin.buffer:
        job = json.loads(line)
        # The timer's signal kills this process, even while it is inside C code.
        signal.setitimer(signal.ITIMER_PROF, job["seconds"])
        print(json.dumps(_answer(job["source"], job["variables"])), flush=True)
