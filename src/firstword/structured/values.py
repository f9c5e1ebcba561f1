"""Writes the grammar of a tool's arguments, in JSON or in a syntax that nests as JSON does.

llguidance compiles a JSON schema itself, but only with its properties in the listed order. A model
that wants another order then skips the optional ones. So objects and arrays get their rules here.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from firstword.errors import RequestError
from firstword.structured.lark import COLON, COMMA, Lark, bracketed, either, regex_rule
from firstword.structured.rules import BOUNDS
from firstword.structured.scalars import fault, shortened_bounds
from firstword.structured.schema import Schema, alternatives, listed, members, standalone
from firstword.structured.tools import Tool

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_OF_NUMBERS = ("type", *BOUNDS, "multipleOf", "allOf")
_OF_STRINGS = ("pattern", "format", "minLength", "maxLength", "allOf")
_OF_KEYS = ("patternProperties", "minProperties", "maxProperties")
_HEX = "[0-9a-fA-F]"
# An escape spells a whole character, so a high surrogate needs a low one.
_UNICODE = rf"([0-9a-ceA-CEfF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}"
_CHARACTER = rf'([^"\\\x00-\x1F]|\\(["\\\/bfnrt]|u{_UNICODE}))'
_JSON_STRING = f'/"{_CHARACTER}*"/'
_OCTET = "(25[0-5]|2[0-4][0-9]|1?[1-9]?[0-9]|10[0-9])"
# llguidance knows these formats only within JSON. Each pattern matches their usual strings.
_RAW_FORMATS = {
    "duration": "P([0-9]+D|([0-9]+D)?T([0-9]+H([0-9]+M)?|[0-9]+M([0-9]+S)?|[0-9]+S))",
    "email": r"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": r"[a-z]+://[a-zA-Z0-9.-]+(:[0-9]+)?(/([a-zA-Z0-9._~/?=&+,:@-]|%[0-9A-F]{2})*)?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}


def constants(form: Schema) -> list[object]:
    """Returns the values of a plain schema's `enum`, less those that its other keywords forbid."""
    values, limits = listed(form, "enum"), form.keys() & {*_OF_NUMBERS, *_OF_STRINGS}
    if limits <= {"type"} or not form["type"]:
        return values
    scalar = {key: form[key] for key in limits}
    return [value for value in values if not fault(scalar | {"enum": [value]})] or values


def _lengths(form: Schema) -> str:
    """Returns the repetition that holds a string to its lengths."""
    return f"{{{form.get('minLength', 0)},{form.get('maxLength', '')}}}"


class ValueRules(ABC):
    """Writes the rules that enforce a schema's types, fields, constants and bounds.

    The results of the methods are Lark expressions. A strict tool's fields keep their order.
    """

    any_key: str  # a regular expression, in slashes, for every spelling of any key
    after_key = ""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark, self._tool = lark, tool
        self._named: dict[int, tuple[object, str]] = {}

    @abstractmethod
    def key_spellings(self, name: str) -> Sequence[str]:
        """Returns the texts that spell an object's key."""

    @abstractmethod
    def scalar(self, value: object) -> str:
        """Matches one given string, number, boolean or null."""

    @abstractmethod
    def string(self, form: Schema) -> str:
        """Matches a string."""

    def ordered(self, names: Iterable[str]) -> Iterable[str]:
        """Returns an object's keys in the order in which the model was taught to write them."""
        return names

    def of(self, schema: object) -> str:
        """Returns the name of the rule for a subschema, which is written only once."""
        if id(schema) not in self._named:
            self._named[id(schema)] = schema, (name := self._lark.declare())
            forms = alternatives(schema, self._tool.schema) or [{"type": "null"}]
            self._lark.rule(either(map(self.plain, forms)), name)
        return self._named[id(schema)][1]

    def plain(self, form: Schema) -> str:
        """Matches a value of a schema that has no references or unions."""
        kind = form["type"]
        if values := constants(form):
            return either(map(self._constant, values))
        if kind == "string":
            return self.string(form)
        if kind in ("number", "integer"):
            return self._number({key: form[key] for key in _OF_NUMBERS if key in form})
        if kind in ("boolean", "null"):
            return either(map(self.scalar, [None] if kind == "null" else [True, False]))
        if kind == "array":
            return bracketed("[]", self._items(form))
        if kind == "object":
            inner = self.fields(form, self.key_spellings, self.any_key, self.after_key)
            return bracketed("{}", inner) if inner.strip('"') else '"{" "}"'
        return either(self.plain(form | {"type": each}) for each in _TYPES)

    def fields(
        self, form: Schema, spell: Callable[[str], Sequence[str]], any_key: str, after_key: str
    ) -> str:
        """Matches what lies between an object's brackets, with keys that are spelled like this."""

        def pair(name: str, schema: object) -> str:
            return f"{either(map(self._lark.text, spell(name)))} {after_key} {self.of(schema)}"

        def other_pair(names: Iterable[str], schema: object) -> str:
            key = self._lark.other_than(any_key, (text for name in names for text in spell(name)))
            return f"{key} {after_key} {self.of(schema)}"

        return self.pairs(form, pair, other_pair, COMMA)

    def pairs(
        self,
        form: Schema,
        pair: Callable[[str, object], str],
        other_pair: Callable[[Iterable[str], object], str],
        separator: str,
    ) -> str:
        """Matches an object's keys with their values.

        `pair` matches a given key, and `other_pair` any key but those that it is given.
        """
        required = [name for name in listed(form, "required") if isinstance(name, str)]
        others = form.get("additionalProperties", not members(form) or "patternProperties" in form)
        known = members(form) | {n: others or True for n in required if n not in members(form)}
        fields = [
            (pair(name, known[name]), name in required)
            for name in self.ordered(known)
            if known[name] is not False
        ]
        if self._tool.strict:
            for keyword in _OF_KEYS:
                if keyword in form:
                    self.refuse(keyword)
            if known:
                return self._lark.fields(fields, separator)
        other = "" if others is False else other_pair(known, others)
        return self._lark.any_order(fields, separator, other)

    def refuse(self, keyword: str) -> NoReturn:
        raise RequestError(
            f"{keyword} cannot be enforced in this model's syntax for calls. "
            "Remove it, or turn strict off.",
            "tools",
        )

    def raw_text(self, form: Schema, end: str) -> str:
        """Matches a string without escapes and its end. Only a strict tool's is held to `form`."""
        if not (self._tool.strict and form.keys() & set(_OF_STRINGS)):
            return self._lark.until(end)
        patterns = [f"/(?s:.){_lengths(form)}/"]
        for part in (form, *listed(form, "allOf")):
            if "format" in part:
                patterns.append(
                    regex_rule(_RAW_FORMATS.get(part["format"]) or self.refuse("format"))
                )
            if pattern := str(part.get("pattern", "")):
                before = "" if pattern.startswith("^") else "(?s:.*)"
                after = "" if pattern.endswith("$") else "(?s:.*)"
                patterns.append(regex_rule(f"{before}(?:{pattern}){after}"))
        return self._lark.until(end, patterns)

    def _number(self, form: Schema) -> str:
        """Adds the spellings that llguidance leaves out of a range, such as 1e-4."""
        options = [self._lark.json(form, compact=True)]
        if form["type"] == "number" and len(form) > 1 and not self._tool.strict:
            options += map(self.scalar, shortened_bounds(form))
            if form.get("minimum", 0) <= 1e-9 and form.get("maximum", 1) >= 1:
                options.append(r"/[1-9](\.[0-9]+)?[eE]-0?[1-9]/")
            if form.get("minimum", 0) <= 1 and "maximum" not in form:
                options.append(r"/[1-9](\.[0-9]+)?[eE]\+?[0-9]{1,2}/")
        return either(options)

    def _items(self, form: Schema) -> str:
        least, most = form.get("minItems"), form.get("maxItems")
        least, first = least if type(least) is int else 0, listed(form, "prefixItems")
        rest = form.get("items", True)
        if rest is False:
            most = min(most, len(first)) if type(most) is int else len(first)
        if most == 0:
            return ""
        first = (first or [rest])[: most if type(most) is int else None]
        more = most - len(first) if type(most) is int else ""
        later = f"({COMMA} {self.of(rest)}){{{max(least - len(first), 0)},{more}}}"
        items = "" if more == 0 else later
        for index in reversed(range(len(first))):
            items = self._lark.rule(f"{COMMA if index else ''} {self.of(first[index])} {items}")
            items += "" if index < least else "?"
        return items

    def _constant(self, value: object) -> str:
        if isinstance(value, list):
            return bracketed("[]", f" {COMMA} ".join(map(self._constant, value)))
        if isinstance(value, dict):
            properties = {key: {"const": item} for key, item in value.items()}
            form = {"type": "object", "properties": properties, "additionalProperties": False}
            return self.plain(form | {"required": list(value)})
        return self.scalar(value)


class JsonRules(ValueRules):
    """JSON with any spacing and escapes."""

    any_key, after_key = _JSON_STRING, COLON

    def key_spellings(self, name: object) -> Sequence[str]:
        return list(dict.fromkeys([json.dumps(name, ensure_ascii=False), json.dumps(name)]))

    def scalar(self, value: object) -> str:
        return either(map(self._lark.text, self.key_spellings(value)))

    def string(self, form: Schema) -> str:
        limits = {key: form[key] for key in _OF_STRINGS if key in form}
        if limits.keys() - {"minLength", "maxLength"}:
            return self._lark.json({"type": "string"} | limits, compact=True, lenient=True)
        return f'/"{_CHARACTER}{_lengths(form)}"/' if limits else _JSON_STRING

    def plain(self, form: Schema) -> str:
        if form["type"] == "object" and form.keys() & set(_OF_KEYS):
            # These rules neither count keys nor match them against patterns, as llguidance does.
            return self._lark.json(standalone(form, self._tool.schema), compact=True, lenient=True)
        return super().plain(form)
