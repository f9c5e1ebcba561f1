"""Turns a request's constraint and tools into the phases that guide its answer."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from firstword.errors import RequestError
from firstword.request import SamplingParams
from firstword.structured.constraints import content, enforceable
from firstword.structured.grammars import Compiler
from firstword.structured.guide import Guide, Phase, Transition
from firstword.structured.lark import Lark, either
from firstword.structured.protocols import AnswerSyntax, ByteTokenizer, ChannelSyntax
from firstword.structured.tools import Tool
from firstword.structured.vocabulary import GrammarVocabulary

_AFTER_THINKING = r"/\n{1,2}/?"
_MATCHER_BYTES_PER_CHAR = 3  # of a grammar's source; 1.2 to 2.5 were measured


class Guidance:
    """Makes the guides of one model. It is slow to create, as it reads the whole vocabulary."""

    def __init__(
        self,
        tokenizer: ByteTokenizer,
        vocab_size: int,
        eos_ids: Collection[int],
        suppressed_ids: Collection[int] = (),
    ) -> None:
        if not eos_ids:
            raise RequestError("This model has no EOS token, so it cannot follow a grammar.")
        tokens = tokenizer.all_token_bytes(vocab_size)
        encode = partial(tokenizer.encode, add_special_tokens=False)
        # A grammar must spell its text without the tokens that can never be sampled.
        self.vocabulary = GrammarVocabulary(
            tokens, [*tokenizer.control, *suppressed_ids], eos_ids, encode
        )
        self.compiler, self.tokenizer = Compiler(self.vocabulary), tokenizer
        self.control = {text: token for token, text in tokenizer.control.items()}

    def guide(
        self, params: SamplingParams, syntax: AnswerSyntax, checkpoint: Callable[[], None]
    ) -> Guide:
        """Returns a guide at the answer's start. `checkpoint` raises to give up the work."""
        builder = _PhaseBuilder(self, checkpoint)
        phase = builder.first_phase(params, syntax)
        return Guide(self.vocabulary, phase, _MATCHER_BYTES_PER_CHAR * builder.longest_chars)


class _PhaseBuilder:
    """Writes and compiles the grammars of one request."""

    def __init__(self, guidance: Guidance, checkpoint: Callable[[], None]) -> None:
        self._vocabulary, self._compiler = guidance.vocabulary, guidance.compiler
        self._tokenizer, self._control = guidance.tokenizer, guidance.control
        self._checkpoint = checkpoint
        self.longest_chars = 0  # of the grammars so far

    def first_phase(self, params: SamplingParams, syntax: AnswerSyntax) -> Phase:
        """Returns the phase in which an answer starts. A constraint does not bind reasoning."""
        thinking, channels = syntax.thinking, syntax.channels
        if channels and not _is_bound(syntax):
            return self._header_phase(params, syntax, channels)
        if not thinking:
            return self._answer_phase(params, syntax)
        prefix = self._lark(syntax).markup(channels.next_message) if channels else _AFTER_THINKING
        answer = self._answer_phase(params, syntax, prefix=prefix)
        # If a grammar binds the answer, the model may not stop before it has reached it.
        banned = self._vocabulary.eos_ids if answer.grammar else []
        reasoning = Phase(transitions=[self._transition(thinking.closer, answer)], banned=banned)
        if syntax.starts_thinking:
            return reasoning
        # The model chooses whether to reason first or to answer at once.
        to_reasoning = replace(self._transition(thinking.opener, reasoning), at_start=True)
        openers = list(dict.fromkeys([thinking.opener, thinking.lead + thinking.opener]))
        start = self._answer_phase(params, syntax, alternatives=openers)
        return replace(start, transitions=[to_reasoning, *start.transitions])

    def _header_phase(
        self, params: SamplingParams, syntax: AnswerSyntax, channels: ChannelSyntax
    ) -> Phase:
        """Returns the phase in which a message begins, in an answer of any number of messages.

        The grammar binds each header and a call's arguments. Other messages are free text.
        """
        headers = [channels.preamble, *channels.finals]
        if syntax.thinking:
            headers.append(syntax.thinking.opener)
        from_text: list[Transition] = []  # it is filled last, since it closes the circle
        text = Phase(transitions=from_text)
        header = replace(
            self._constrained_phase(params, syntax, prefix="", alternatives=headers),
            transitions=[Transition(each.encode(), text, at_start=True) for each in headers],
        )
        lark = self._lark(syntax)
        between = replace(
            self._compiled(
                lark.document(f"({lark.markup(channels.next_message)})?"), None, "tools"
            ),
            transitions=[Transition(channels.next_message.encode(), header)],
        )
        from_text.append(self._transition(channels.end, between))
        return header

    def _compiled(self, lark: str, client_grammar: str | None, param: str) -> Phase:
        self.longest_chars = max(self.longest_chars, len(lark) + len(client_grammar or ""))
        return Phase(self._compiler.compile(lark, client_grammar, param, self._checkpoint))

    def _transition(self, marker: str, to: Phase) -> Transition:
        # This scans the vocabulary, so fill its cache here and not on the engine's thread.
        self._vocabulary.overshooting(marker.encode())
        return Transition(marker.encode(), to)

    def _answer_phase(
        self,
        params: SamplingParams,
        syntax: AnswerSyntax,
        prefix: str = "",
        alternatives: Sequence[str] = (),
    ) -> Phase:
        """Returns the phase in which content or tool calls begin.

        If a grammar binds that phase, it starts with the Lark expression `prefix`, and it also
        accepts any of the markers `alternatives` in place of the whole answer.
        """
        tools, dialect = syntax.tools, syntax.dialect
        if _is_bound(syntax):
            return self._constrained_phase(params, syntax, prefix=prefix, alternatives=alternatives)
        assert tools and dialect
        if not tools.allowed:
            *_, last = self._tokenizer.encode(dialect.opener, add_special_tokens=False)
            is_one_token = self._tokenizer.token_bytes(last) == dialect.opener.encode()
            return Phase(banned=[last] if is_one_token else [])
        # The text is free until the model opens a call.
        calls = self._calls_phase(syntax, self._enforceable(syntax, tools.allowed))
        return Phase(transitions=[self._transition(opener, calls) for opener in dialect.openers])

    def _constrained_phase(
        self,
        params: SamplingParams,
        syntax: AnswerSyntax,
        *,
        prefix: str,
        alternatives: Sequence[str],
    ) -> Phase:
        """Returns a phase that allows only content which meets the constraint, or tool calls."""
        tools, dialect, lark = syntax.tools, syntax.dialect, self._lark(syntax)
        options, param, client_grammar = [], "tools", None
        if syntax.constrained and not (tools and tools.required):
            param, client_grammar = str(params._constraint), params.grammar
            header = either(map(lark.markup, syntax.channels.finals)) if syntax.channels else ""
            options.append(f"{header} {content(lark, params)}")
        if tools and dialect and tools.allowed:
            enforceable = self._enforceable(syntax, tools.allowed)
            options.append(dialect.grammar_from_start(lark, enforceable, tools.parallel))
        answers = [f"{prefix} {either(options)}"] if options else []
        start = " | ".join([*answers, *map(lark.markup, alternatives)])
        return self._compiled(lark.document(start), client_grammar, param)

    def _lark(self, syntax: AnswerSyntax) -> Lark:
        return Lark({m: self._control[m] for m in syntax.markers if m in self._control})

    def _calls_phase(self, syntax: AnswerSyntax, tools: Sequence[Tool]) -> Phase:
        """Returns the phase that follows the marker which opens the first tool call."""
        assert syntax.dialect and syntax.tools
        lark = self._lark(syntax)
        try:
            calls = syntax.dialect.grammar(lark, tools, syntax.tools.parallel)
        except RecursionError:
            raise RequestError("The references in tools are nested too deeply.", "tools") from None
        return self._compiled(lark.document(calls), None, "tools")

    def _enforceable(self, syntax: AnswerSyntax, tools: Sequence[Tool]) -> Sequence[Tool]:
        return enforceable(tools, partial(self._calls_phase, syntax))


def _is_bound(syntax: AnswerSyntax) -> bool:
    """Returns whether the answer must meet a constraint or make a call."""
    return syntax.constrained or bool(syntax.tools and syntax.tools.required)
