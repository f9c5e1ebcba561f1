"""Compiles grammars with llguidance, on threads of their own and within limits."""

import contextlib
import functools
import json
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import llguidance

from firstword.errors import RequestError
from firstword.structured.guide import MAX_FORCED_BYTES
from firstword.structured.vocabulary import GrammarVocabulary

_CACHED_GRAMMARS = 64
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # verbose ones quote the whole grammar
_NICENESS = 10


class Compiler:
    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(vocabulary),
            n_vocab=len(vocabulary.tokens),
            eos_token=vocabulary.eos_ids,
        )
        threads = ThreadPoolExecutor(2, "firstword-grammar", _give_way)
        self._cached = functools.lru_cache(_CACHED_GRAMMARS)(
            lambda lark, own: threads.submit(_compile, tokenizer, lark, own)
        )

    def compile(self, lark: str, own: str | None, param: str) -> llguidance.LLMatcher:
        """`lark` may refer to `own`, a client's grammar in Lark or GBNF, as @own."""
        result = self._cached(lark, own).result()
        if not isinstance(result, llguidance.LLMatcher):
            raise RequestError(f"{param} cannot be enforced: {result}", param)
        return result


def regex_rule(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, '')}/"


def _give_way() -> None:
    """To the kernels' threads. Only Linux has a priority for each thread."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            own = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, own, os.getpriority(os.PRIO_PROCESS, own) + _NICENESS)


def _compile(
    tokenizer: llguidance.LLTokenizer, lark: str, own: str | None
) -> llguidance.LLMatcher | str:
    """Or what is wrong with it, which is as worth keeping."""
    grammars = [{"lark_grammar": lark}]
    if own is not None:
        from llguidance.gbnf_to_lark import any_to_lark

        try:
            is_lark = re.search(r"(?m)^[ \t]*\?start\s*:", own)  # which it would take for GBNF
            grammars.append({"name": "own", "lark_grammar": own if is_lark else any_to_lark(own)})
        except Exception as cause:  # its parser raises nothing more specific
            return f"it is neither Lark with a `start` rule nor GBNF ({cause!s:.200})."
    source = json.dumps({"grammars": grammars})
    matcher = llguidance.LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
    # Some faults show only at the first mask, which also fills the lexer's tables for every copy.
    if len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
        return f"it forces more than {MAX_FORCED_BYTES} bytes in a row."
    matcher.compute_bitmask()
    return matcher.get_error().partition("\n")[0][:300] if matcher.is_error() else matcher
