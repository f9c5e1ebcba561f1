"""Reads text that is still arriving.

Each method is a generator that waits until it can decide. A parser made of them therefore gives
the same result wherever its input was split.
"""

import json
import re
import string
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from firstword.text.detokenizer import start_of_partial

T = TypeVar("T")
Wait = Generator[None, None, T]  # it yields whenever it needs more text, and then returns a T
Emit = Callable[[str], object]
SPACE = " \t\r\n"
_JSON_PUNCTUATION = re.compile(r'\\.?|["{}\[\]]', re.DOTALL)
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.:/-"


class MalformedError(Exception):
    """The text is not what was expected, or ended too soon."""


class Reader:
    """A position `at` in a text that its owner appends to, until the owner sets `ended`."""

    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False

    def peek(self) -> Wait[str]:
        """Returns the next character without reading it, or an empty string at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def skip(self, characters: str = SPACE) -> Wait[None]:
        while (found := (yield from self.peek())) and found in characters:
            self.at += 1

    def accept(self, *options: str, after: str = SPACE) -> Wait[str | None]:
        """Reads and returns one of the options, skipping any characters of `after` before it.

        If no option is there, it returns None and leaves the position unchanged.
        """
        start = self.at
        yield from self.skip(after)
        for option in options:
            while not self.ended and self.ends_within(option):
                yield
            if self.text.startswith(option, self.at):
                self.at += len(option)
                return option
        self.at = start
        return None

    def ends_within(self, option: str) -> bool:
        """Returns whether the text that is left is the start of `option`, but not all of it."""
        return len(self.text) - self.at < len(option) and option.startswith(self.text[self.at :])

    def accept_closer(self, marker: str) -> Wait[None]:
        """Reads a closing marker, which may be missing or cut short by the end of the text."""
        if not (yield from self.accept(marker)) and self.ended:
            self.at = len(self.text)

    def expect(self, *options: str) -> Wait[str]:
        """Reads and returns one of the options, or raises MalformedError."""
        if (found := (yield from self.accept(*options))) is None:
            raise MalformedError
        return found

    def until(self, markers: Sequence[str], emit: Emit, trim: str = "") -> Wait[str | None]:
        """Emits the text before the first marker, and returns that marker, or None at the end.

        Characters of `trim` that directly precede the marker are dropped.
        """
        pattern = re.compile("|".join(map(re.escape, sorted(markers))) or "(?!)")
        while True:
            found = pattern.search(self.text, self.at)
            end, marker = (found.start(), found[0]) if found else (len(self.text), "")
            if not self.ended:
                starts = (start_of_partial(self.text, each, self.at) for each in markers)
                partial = min(starts, default=end)
                end, marker = (partial, "") if partial <= end else (end, marker)
            text = self.text[self.at : end]
            if marker or not self.ended:
                text = text.rstrip(trim)
            if text:
                emit(text)
            if marker or self.ended:
                self.at = end + len(marker)
                return marker or None
            self.at += len(text)
            yield

    def word(self, *ends: str) -> Wait[tuple[str, str]]:
        """Returns the text before the first of `ends`, and that end."""
        parts: list[str] = []
        if (end := (yield from self.until(ends, parts.append))) is None:
            raise MalformedError
        return "".join(parts), end

    def take(self, characters: str, limit: int) -> Wait[str]:
        """Reads and returns a run of these characters, of `limit` at most."""
        start = self.at
        while self.at - start < limit and (found := (yield from self.peek())):
            if found not in characters:
                break
            self.at += 1
        return self.text[start : self.at]

    def name(self) -> Wait[str]:
        """Reads the characters that a tool's name may have, after any whitespace."""
        yield from self.skip()
        return (yield from self.take(_NAME_CHARACTERS, limit=256))

    def scalar(self) -> Wait[str]:
        """Reads an unquoted JSON value, such as a number, without checking it."""
        start = self.at
        while (found := (yield from self.peek())) and found not in SPACE + ",]})":
            self.at += 1
        return self.text[start : self.at]

    def json_value(self, emit: Emit) -> Wait[None]:
        """Emits one JSON value as it arrives. Only its brackets and quotes are checked."""
        yield from self.skip()
        if (yield from self.peek()) not in '"{[':
            emit((yield from self.scalar()))
            return
        depth, quoted = 0, False
        while True:
            end, closed = len(self.text), False
            for mark in _JSON_PUNCTUATION.finditer(self.text, self.at):
                if mark[0] == "\\" and not self.ended:  # what it escapes has not come yet
                    end = mark.start()
                if mark[0] == '"':
                    quoted = not quoted
                elif not quoted and mark[0] in "{[":
                    depth += 1
                elif not quoted and mark[0] in "}]":
                    depth -= 1
                if closed := not (depth or quoted):
                    end = mark.end()
                    break
            emit(self.text[self.at : end])
            self.at = end
            if closed:
                return
            if self.ended:
                raise MalformedError
            yield

    def json_string(self) -> Wait[str]:
        parts: list[str] = []
        yield from self.json_value(parts.append)
        try:
            value = json.loads("".join(parts))
        except (ValueError, RecursionError):
            raise MalformedError from None
        if not isinstance(value, str):
            raise MalformedError
        return value.encode(errors="replace").decode()  # an escape can spell a lone surrogate
