"""Reads values that nest as JSON's do, but whose keys and strings each dialect spells otherwise."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from firstword.text.dialects.dialect import PYTHON_CONSTANTS, Calls
from firstword.text.messages import to_json
from firstword.text.reader import MalformedError, Reader, Wait

_SCALAR = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)


class ValueReader(ABC):
    """Reads values, and writes them as JSON."""

    quotes: tuple[str, ...]  # each of these opens a string, and closes it again

    def __init__(self, reader: Reader, calls: Calls) -> None:
        self._reader, self._calls = reader, calls

    @abstractmethod
    def string(self, quote: str) -> Wait[None]:
        """Reads a string whose opening quote has been read."""

    @abstractmethod
    def key(self) -> Wait[None]:
        """Reads an object's key with the separator after it, and writes the key."""

    def bare_key(self, separator: str, known: Iterable[str]) -> Wait[None]:
        """Reads a key without quotes. Only one of the `known` keys can contain the separator."""
        # In this order, a key comes before any key that is a prefix of it.
        unusual = sorted((key + separator for key in known if separator in key), reverse=True)
        found = yield from self._reader.accept(*unusual)
        key = found[:-1] if found else (yield from self._reader.word(separator))[0].strip()
        for quote in self.quotes:
            if key.startswith(quote) and key.endswith(quote):
                key = key[len(quote) : -len(quote)]
        self._calls.write(to_json(key))

    def items(self, closer: str, key: Callable[[], Wait[None]] | None, depth: int) -> Wait[None]:
        """Reads an object up to `closer`, with `key` for its keys, or an array if that is None."""
        reader, calls = self._reader, self._calls
        calls.write("{" if key else "[")
        more = not (yield from reader.accept(closer))
        while more:
            if key:
                yield from key()
                calls.write(": ")
            yield from self._value(depth)
            if more := (yield from reader.expect(",", closer)) == ",":
                calls.write(", ")
        calls.write("}" if key else "]")

    def _value(self, depth: int) -> Wait[None]:
        start = yield from self._reader.accept(*self.quotes, "{", "[")
        if start in self.quotes:
            yield from self.string(start)
        elif start == "{" and depth:
            yield from self.items("}", self.key, depth - 1)
        elif start == "[" and depth:
            yield from self.items("]", None, depth - 1)
        else:
            yield from self._reader.skip()
            word = yield from self._reader.scalar()
            word = PYTHON_CONSTANTS.get(word, word)
            if start or not _SCALAR.fullmatch(word):
                raise MalformedError
            self._calls.write(word)
