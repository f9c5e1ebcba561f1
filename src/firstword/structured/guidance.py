"""Turns a request's constraint and tools into the phases that guide its answer."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from firstword.errors import RequestError
from firstword.request import SamplingParams
from firstword.structured.constraints import content, enforceable
from firstword.structured.grammars import Compiler
from firstword.structured.guide import Guide, Phase, Transition
from firstword.structured.lark import ANYTHING, Lark, either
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
        self, params: SamplingParams, syntax: AnswerSyntax, require_wanted: Callable[[], None]
    ) -> Guide:
        """Returns a guide at the answer's start. `require_wanted` raises to give up the work."""
        builder = _PhaseBuilder(self, require_wanted)
        phase = builder.first_phase(params, syntax)
        return Guide(self.vocabulary, phase, _MATCHER_BYTES_PER_CHAR * builder.longest_chars)


class _PhaseBuilder:
    """Writes and compiles the grammars of one request."""

    def __init__(self, guidance: Guidance, require_wanted: Callable[[], None]) -> None:
        self._vocabulary, self._compiler = guidance.vocabulary, guidance.compiler
        self._tokenizer, self._control = guidance.tokenizer, guidance.control
        self._require_wanted = require_wanted
        self.longest_chars = 0  # of the grammars so far
        self._enforced: Sequence[Tool] | None = None
        self._calls: Phase | None = None

    def first_phase(self, params: SamplingParams, syntax: AnswerSyntax) -> Phase:
        """Returns the phase in which an answer starts. A constraint does not bind reasoning."""
        thinking, channels = syntax.thinking, syntax.channels
        if channels and not syntax.is_bound:
            return self._messages_phase(params, syntax, channels)
        if not thinking:
            return self._answer_phase(params, syntax)
        prefix = self._lark(syntax).markup(channels.next_message) if channels else _AFTER_THINKING
        answer = self._answer_phase(params, syntax, prefix=prefix)
        ends = [self._transition(thinking.closer, answer)]
        ends += [
            Transition(marker.encode(), self._calls_phase(syntax), shared=sign.encode())
            for marker, sign in syntax.calls_in_thought.items()
        ]
        # A model whose thought was closed for it may not simply open another.
        last = answer if answer.grammar else self._without(answer, thinking.opener)
        reasoning = Phase(
            transitions=ends,
            # If a grammar binds the answer, the model may not stop before it has reached it.
            banned=self._vocabulary.eos_ids if answer.grammar else [],
            out_of_budget=self._forcing(syntax, thinking.forced_closer, last),
        )
        if syntax.starts_thinking:
            return reasoning
        # The model chooses whether to reason first or to answer at once.
        to_reasoning = self._transition(thinking.opener, reasoning, at_start=True)
        openers = list(dict.fromkeys([thinking.opener, thinking.lead + thinking.opener]))
        start = self._answer_phase(params, syntax, alternatives=openers)
        return replace(start, transitions=[to_reasoning, *start.transitions])

    def _messages_phase(
        self, params: SamplingParams, syntax: AnswerSyntax, channels: ChannelSyntax
    ) -> Phase:
        """Returns the first phase of an answer of any number of messages.

        The grammar binds each header and a call's arguments. Other messages are free text.
        """

        def messages(others: dict[str, Phase], from_text: list[Transition]) -> Phase:
            """Returns the phase of a header. It fills `from_text` last, to close the circle."""
            text = Phase(transitions=from_text)
            bodies = dict.fromkeys([channels.preamble, *channels.finals], text) | others
            header = replace(
                self._constrained_phase(params, syntax, prefix="", alternatives=list(bodies)),
                transitions=[Transition(k.encode(), to, at_start=True) for k, to in bodies.items()],
            )
            between = self._forcing(syntax, channels.next_message, header, is_optional=True)
            from_text.append(self._transition(channels.end, between))
            return header

        if not syntax.thinking:
            return messages({}, [])
        ends: list[Transition] = []
        closing = self._forcing(syntax, channels.end + channels.next_message, messages({}, []))
        reasoning = Phase(transitions=ends, out_of_budget=closing)
        header = messages({syntax.thinking.opener: reasoning}, ends)
        return reasoning if syntax.starts_thinking else header

    def _forcing(
        self, syntax: AnswerSyntax, text: str, to: Phase, is_optional: bool = False
    ) -> Phase:
        """Returns a phase that writes the text and leads to another. If optional, it may end."""
        lark = self._lark(syntax)
        grammar = lark.document(f"({lark.markup(text)}){'?' if is_optional else ''}")
        forcing = self._compiled(grammar, None, "reasoning_budget")
        return replace(forcing, transitions=[self._transition(text, to)])

    def _without(self, phase: Phase, marker: str) -> Phase:
        """Returns free text in which the marker cannot be written as a token of its own."""
        *_, last = self._tokenizer.encode(marker, add_special_tokens=False)
        is_one_token = self._tokenizer.token_bytes(last) == marker.encode()
        return replace(phase, banned=[*phase.banned, last]) if is_one_token else phase

    def _compiled(self, lark: str, client_grammar: str | None, param: str) -> Phase:
        self.longest_chars = max(self.longest_chars, len(lark) + len(client_grammar or ""))
        return Phase(self._compiler.compile(lark, client_grammar, param, self._require_wanted))

    def _transition(self, marker: str, to: Phase, at_start: bool = False) -> Transition:
        # This scans the vocabulary, so fill its cache here and not on the engine's thread.
        self._vocabulary.overshooting(marker.encode())
        return Transition(marker.encode(), to, at_start)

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
        if syntax.is_bound:
            return self._constrained_phase(params, syntax, prefix=prefix, alternatives=alternatives)
        if not (tools and dialect):
            return Phase()
        if not tools.allowed:
            return self._without(Phase(), dialect.opener)
        # The text is free until the model opens a call.
        return Phase(transitions=self._to_calls(syntax, self._calls_phase(syntax)))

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
        transitions = []
        if tools and dialect and tools.allowed:
            if dialect.bare or syntax.channels:  # no marker shows where such a call begins
                options.append(dialect.grammar_from_start(lark, self._tools(syntax), many=False))
            else:
                options += [f"{lark.markup(opener)} {ANYTHING}" for opener in dialect.openers]
                calls = self._calls_phase(syntax)
                transitions = [self._transition(each, calls, True) for each in dialect.openers]
        answers = [f"{prefix} {either(options)}"] if options else []
        start = " | ".join([*answers, *map(lark.markup, alternatives)])
        phase = self._compiled(lark.document(start), client_grammar, param)
        return replace(phase, transitions=transitions)

    def _lark(self, syntax: AnswerSyntax) -> Lark:
        return Lark({m: self._control[m] for m in syntax.markers if m in self._control})

    def _to_calls(self, syntax: AnswerSyntax, calls: Phase) -> list[Transition]:
        """Returns the ways from free text into a call."""
        assert syntax.dialect
        signs = (sign.encode() for sign in syntax.bare_calls)
        return [
            *(self._transition(opener, calls) for opener in syntax.dialect.openers),
            *(Transition(sign, calls, syntax.dialect.bare, shared=sign) for sign in signs),
        ]

    def _calls_phase(self, syntax: AnswerSyntax) -> Phase:
        """Returns the phase that follows the marker which opens a tool call.

        If several calls are allowed, free text follows it. A grammar that allowed only another call
        or the end would turn every wish to say something into one more call.
        """
        assert syntax.tools
        if self._calls is None:
            self._calls = self._compiled_calls(syntax, self._tools(syntax))
            if syntax.tools.parallel:
                transitions: list[Transition] = []  # it is filled last, to close the circle
                self._calls = replace(self._calls, after=Phase(transitions=transitions))
                transitions += self._to_calls(syntax, self._calls)
        return self._calls

    def _tools(self, syntax: AnswerSyntax) -> Sequence[Tool]:
        assert syntax.tools
        if self._enforced is None:
            self._enforced = enforceable(
                syntax.tools.allowed, partial(self._compiled_calls, syntax)
            )
        return self._enforced

    def _compiled_calls(self, syntax: AnswerSyntax, tools: Sequence[Tool]) -> Phase:
        assert syntax.dialect and syntax.tools
        lark, parallel = self._lark(syntax), syntax.tools.parallel
        try:
            calls = syntax.dialect.grammar(lark, tools, parallel)
        except RecursionError:
            raise RequestError("The references in tools are nested too deeply.", "tools") from None
        # The token that ends a call may run on into the text after it.
        start = f"{calls} {ANYTHING}" if parallel else calls
        any_tokens = not all(tool.strict for tool in tools)
        phase = self._compiled(lark.document(start, any_tokens), None, "tools")
        return replace(phase, any_tokens=any_tokens)
