"""From a request's schema and tools to the stages that guide its answer."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from firstword.errors import RequestError
from firstword.request import SamplingParams
from firstword.sampling.grammars import Compiler, Vocabulary, regex_rule
from firstword.sampling.guide import Exit, Guide, Stage
from firstword.text.lark import Lark, either
from firstword.text.parser import Layout
from firstword.text.schema import check_size, loosened, prepared, read_schema
from firstword.text.tokenizer import Tokenizer
from firstword.text.tools import Tool

_AFTER_THINKING = r"/\n{1,2}/?"


class Guidance:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        if not eos_ids:
            raise RequestError("This model has no EOS token, so it cannot follow a grammar.")
        tokens = tokenizer.all_token_bytes(vocab_size)
        encode = partial(tokenizer.encode, add_special_tokens=False)
        self._vocabulary = Vocabulary(tokens, tokenizer.control, eos_ids, encode)
        self._compiler = Compiler(self._vocabulary)
        self._tokenizer = tokenizer
        self._control = {text: token for token, text in tokenizer.control.items()}

    def guide(self, params: SamplingParams, layout: Layout) -> Guide:
        """At the answer's start. A schema binds only what follows the reasoning."""
        thinking = layout.thinking
        if not thinking:
            return Guide(self._vocabulary, self._answer(params, layout))
        answer = self._answer(params, layout, _AFTER_THINKING)
        no_end = self._vocabulary.eos_ids if answer.grammar else []
        stage = Stage(exits=[self._exit(thinking.closer, answer)], banned=no_end)
        if not layout.starts_thinking:
            way = replace(self._exit(thinking.opener, stage), at_start=True)
            start = self._answer(params, layout, instead=thinking.opener)
            stage = replace(start, exits=[way, *start.exits])
        return Guide(self._vocabulary, stage)

    def _exit(self, marker: str, to: Stage) -> Exit:
        self._vocabulary.overshooting(marker.encode())  # now, and not on the engine's thread
        return Exit(marker.encode(), to)

    def _answer(
        self, params: SamplingParams, layout: Layout, before: str = "", instead: str = ""
    ) -> Stage:
        tools, dialect = layout.tools, layout.dialect
        if layout.constrained or (tools and tools.required):
            return self._bound(params, layout, before, instead)
        assert tools and dialect
        if not tools.allowed:
            *_, last = self._tokenizer.encode(dialect.opener, add_special_tokens=False)
            is_whole = self._tokenizer.token_bytes(last) == dialect.opener.encode()
            return Stage(banned=[last] if is_whole else [])
        # The text is free until the model opens a call.
        calls = self._calls(layout, self._enforceable(layout, tools.allowed))
        return Stage(exits=[self._exit(dialect.opener, calls)])

    def _bound(self, params: SamplingParams, layout: Layout, before: str, instead: str) -> Stage:
        tools, dialect, lark = layout.tools, layout.dialect, self._lark(layout)
        options, param, own = [], "tools", None
        if layout.constrained and not (tools and tools.required):
            param, own = str(params._constraint), params.grammar
            options.append(_content(lark, params))
        if tools and dialect and tools.allowed:
            opener = f"({lark.markup(dialect.opener)}){'?' * dialect.bare}"
            calls = dialect.grammar(lark, self._enforceable(layout, tools.allowed), tools.parallel)
            options.append(f"{opener} {calls}")
        start = f"{before} {either(options)}" + (f" | {lark.markup(instead)}" if instead else "")
        return Stage(self._compiler.compile(lark.document(start), own, param))

    def _lark(self, layout: Layout) -> Lark:
        return Lark({m: self._control[m] for m in layout.markers if m in self._control})

    def _calls(self, layout: Layout, tools: Sequence[Tool]) -> Stage:
        assert layout.dialect and layout.tools
        lark = self._lark(layout)
        try:
            calls = layout.dialect.grammar(lark, tools, layout.tools.parallel)
        except RecursionError:
            raise RequestError("The references in tools are nested too deeply.", "tools") from None
        return Stage(self._compiler.compile(lark.document(calls), None, "tools"))

    def _enforceable(self, layout: Layout, tools: Sequence[Tool]) -> Sequence[Tool]:
        """Unless it is strict, a schema that we cannot compile is loosened until we can."""
        try:
            self._calls(layout, tools)
        except RequestError as error:
            if len(tools) > 1:
                halves = tools[: len(tools) // 2], tools[len(tools) // 2 :]
                return [tool for half in halves for tool in self._enforceable(layout, half)]
            if tools[0].strict:
                raise RequestError(f"{tools[0].name}: {error}", "tools") from None
            looser = replace(tools[0], schema=loosened(tools[0].schema))
            if looser == tools[0]:
                return [replace(looser, schema={"type": "object"})]
            return self._enforceable(layout, [looser])
        return tools


def _content(lark: Lark, params: SamplingParams) -> str:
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
