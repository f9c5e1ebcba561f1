"""Compiles grammars with llguidance, on threads of their own and within limits."""

import contextlib
import functools
import json
import os
import re
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import llguidance

from firstword.errors import RequestError, UnavailableError
from firstword.structured.guide import MAX_FORCED_BYTES
from firstword.structured.vocabulary import GrammarVocabulary

_CACHED_GRAMMARS = 64
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # verbose ones quote the whole grammar
_NICENESS = 10


@dataclass
class _Entry:
    result: llguidance.LLMatcher | str | None = None
    compiling: threading.Lock = field(default_factory=threading.Lock)


class Compiler:
    """Compiles grammars for one vocabulary, and caches the latest results."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(vocabulary),
            n_vocab=len(vocabulary.tokens),
            eos_token=vocabulary.eos_ids,
        )
        self._threads = ThreadPoolExecutor(2, "firstword-grammar", _lower_thread_priority)
        self._entry = functools.lru_cache(_CACHED_GRAMMARS)(lambda lark, client_grammar: _Entry())

    def compile(
        self, lark: str, client_grammar: str | None, param: str, checkpoint: Callable[[], None]
    ) -> llguidance.LLMatcher:
        """Returns a matcher at the start of `lark`. It is shared, so only copies may advance.

        `lark` may refer to `client_grammar`, which is Lark or GBNF, as @own. An error names the
        request's field `param`. `checkpoint` is called when the grammar's turn has come, and raises
        if it is no longer wanted.
        """

        def compile_if_wanted() -> llguidance.LLMatcher | str:
            checkpoint()
            return _compile(self._tokenizer, lark, client_grammar)

        entry = self._entry(lark, client_grammar)
        with entry.compiling:
            if entry.result is None:
                try:
                    compiled = self._threads.submit(compile_if_wanted)
                except RuntimeError:
                    raise UnavailableError("The engine has been shut down.") from None
                entry.result = compiled.result()
        if not isinstance(entry.result, llguidance.LLMatcher):
            raise RequestError(f"{param} cannot be enforced: {entry.result}", param)
        return entry.result

    def close(self) -> None:
        self._threads.shutdown(wait=False)


def regex_rule(pattern: str) -> str:
    """Returns a Lark expression that matches a regular expression."""
    return f"/{llguidance.regex_to_lark(pattern, '')}/"


def _lower_thread_priority() -> None:
    """Lets the kernels' threads run first. Only Linux has a priority for each thread."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            thread = threading.get_native_id()
            niceness = os.getpriority(os.PRIO_PROCESS, thread) + _NICENESS
            os.setpriority(os.PRIO_PROCESS, thread, niceness)


def _compile(
    tokenizer: llguidance.LLTokenizer, lark: str, client_grammar: str | None
) -> llguidance.LLMatcher | str:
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
    matcher = llguidance.LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
    # Some faults show only at the first mask, which also fills the lexer's tables for every copy.
    if len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
        return f"it forces more than {MAX_FORCED_BYTES} bytes in a row."
    matcher.compute_bitmask()
    return matcher.get_error().partition("\n")[0][:300] if matcher.is_error() else matcher
