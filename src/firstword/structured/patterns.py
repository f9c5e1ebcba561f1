"""Writes regular expressions for llguidance, which reads Rust's syntax."""

import re
from collections.abc import Sequence

_CLASS_OR_OTHER = re.compile(r"\[(?:\\.|[^\\\]])*\]?|\\[pPux]\{\w*\}|\\.|\{\d+,?\d*\}|.", re.DOTALL)
_CLASS_MEMBER = re.compile(r"\\[dwsDWS]-|-\\[dwsDWS]|\\.|.", re.DOTALL)
_IN_ANY_PLACE = {r"\<": "<", r"\>": ">", r"\_": "_"}
_OUTSIDE_CLASS = _IN_ANY_PLACE | {".": r"[^\n\r\u2028\u2029]", "{": r"\{", "[^]": "(?s:.)"}
_INSIDE_CLASS = _IN_ANY_PLACE | {"[": r"\[", "&": r"\&", "~": r"\~"}


def from_javascript(pattern: str) -> str:
    """Respells what means one thing in JSON Schema's syntax and another, or nothing, in Rust's."""

    def member(match: re.Match[str]) -> str:
        text = match[0]
        if len(text) == 3:  # a hyphen beside a class such as \w is only a hyphen
            return text.replace("-", r"\-")
        return _INSIDE_CLASS.get(text, text)

    def piece(match: re.Match[str]) -> str:
        text = match[0]
        if text.startswith("[") and text not in _OUTSIDE_CLASS:
            return "[" + _CLASS_MEMBER.sub(member, text[1:])
        return _OUTSIDE_CLASS.get(text, text)

    return _CLASS_OR_OTHER.sub(piece, pattern)


def pattern_excluding(texts: Sequence[str]) -> str:
    """Returns a pattern for every string except these, since llguidance has no negation."""
    following: dict[str, set[str]] = {"": set()}
    for text in texts:
        following.setdefault(text, set())
        for index, char in enumerate(text):
            following.setdefault(text[:index], set()).add(char)

    def escaped(chars: Sequence[str]) -> str:
        return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in chars)

    options = []
    for start, chars in following.items():
        other = f"[^{escaped(sorted(chars))}]" if chars else "."
        options.append(f"{escaped(start)}({other}.*){'' if start in texts else '?'}")
    return f"^(?s:{'|'.join(options)})$"
