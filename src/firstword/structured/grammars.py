"""Compiles grammars with llguidance, on threads of their own and within limits."""

import contextlib
import functools
import itertools
import json
import os
import re
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import llguidance

from firstword.errors import RequestError, UnavailableError
from firstword.lanes import stepping_aside
from firstword.structured.guide import MAX_FORCED_BYTES
from firstword.structured.scalars import cause_of
from firstword.structured.vocabulary import GrammarVocabulary

_CACHED_GRAMMARS = 64
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # verbose ones quote the whole grammar
# An object takes about four items for each property that may come next, and `tightening.py` bounds
# those. Nothing bounds a client's own grammar, so it keeps the lower limits.
_SCHEMA_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=30_000, step_max_items=750_000, verbose_errors=False
)
_NICENESS = 10
_THREADS = 6  # a compilation cannot be interrupted, so a quick one needs a thread beside slow ones

_Result = llguidance.LLMatcher | str


@dataclass
class _Entry:
    result: _Result | None = None
    compiling: threading.Lock = field(default_factory=threading.Lock)


class Compiler:
    """Compiles grammars for one vocabulary, and caches the latest results."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(vocabulary),
            n_vocab=len(vocabulary.tokens),
            eos_token=vocabulary.eos_ids,
        )
        self._threads = ThreadPoolExecutor(_THREADS, "firstword-grammar", _lower_thread_priority)
        self._waiting: deque[tuple[Callable[[], _Result], Future[_Result]]] = deque()
        # The oldest and the newest take turns: none starves, and a newcomer passes a backlog.
        self._ways_to_take = itertools.cycle([self._waiting.popleft, self._waiting.pop])
        self._entry = functools.lru_cache(_CACHED_GRAMMARS)(lambda lark, client_grammar: _Entry())

    def compile(
        self, lark: str, client_grammar: str | None, param: str, require_wanted: Callable[[], None]
    ) -> llguidance.LLMatcher:
        """Returns a matcher at the start of `lark`. It is shared, so only copies may advance.

        `lark` may refer to `client_grammar`, which is Lark or GBNF, as @own. An error names the
        request's field `param`. `require_wanted` is called when the grammar's turn has come, and
        raises if its request has been abandoned.
        """

        def compile_if_wanted() -> _Result:
            require_wanted()
            return _compile(self._tokenizer, lark, client_grammar)

        entry = self._entry(lark, client_grammar)
        if entry.result is None:
            with stepping_aside(), entry.compiling:
                if entry.result is None:
                    entry.result = self._run_in_turn(compile_if_wanted)
        if not isinstance(entry.result, llguidance.LLMatcher):
            raise RequestError(f"{param} cannot be enforced: {entry.result}", param)
        return entry.result

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _run_in_turn(self, work: Callable[[], _Result]) -> _Result:
        done: Future[_Result] = Future()
        self._waiting.append((work, done))
        try:
            self._threads.submit(self._run_waiting)
        except RuntimeError:
            raise UnavailableError("The engine has been shut down.") from None
        return done.result()

    def _run_waiting(self) -> None:
        with contextlib.suppress(IndexError):  # another thread has taken the last one
            while self._waiting:
                work, done = next(self._ways_to_take)()
                try:
                    done.set_result(work())
                except BaseException as error:  # a panic in llguidance is no Exception
                    done.set_exception(error)


def _lower_thread_priority() -> None:
    """Lets the kernels' threads run first. Only Linux has a priority for each thread."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            thread = threading.get_native_id()
            niceness = os.getpriority(os.PRIO_PROCESS, thread) + _NICENESS
            os.setpriority(os.PRIO_PROCESS, thread, niceness)


def _compile(tokenizer: llguidance.LLTokenizer, lark: str, client_grammar: str | None) -> _Result:
    """Returns a matcher, or the reason why there is none, so that failures are cached too."""
    grammars = [{"lark_grammar": lark}]
    if client_grammar is not None:
        from llguidance.gbnf_to_lark import any_to_lark

        try:
            # any_to_lark would mistake a grammar that has a `?start` rule for GBNF.
            is_lark = re.search(r"(?m)^[ \t]*\?start\s*:", client_grammar)
            converted = client_grammar if is_lark else any_to_lark(client_grammar)
            grammars.append({"name": "own", "lark_grammar": converted})
        except Exception as cause:  # its parser raises nothing more specific
            return f"it is neither Lark with a `start` rule nor GBNF ({cause!s:.200})."
    source = json.dumps({"grammars": grammars})
    limits = _SCHEMA_LIMITS if client_grammar is None else _LIMITS
    matcher = llguidance.LLMatcher(tokenizer, source, log_level=0, limits=limits)
    # Some faults show only at the first mask, which also fills the lexer's tables for every copy.
    if len(matcher.deep_copy().compute_ff_bytes()) > MAX_FORCED_BYTES:
        return f"it forces more than {MAX_FORCED_BYTES} bytes in a row."
    matcher.compute_bitmask()
    return cause_of(matcher.get_error()) if matcher.is_error() else matcher
