"""Values that nest as JSON's do, but whose keys and strings each dialect spells in its own way."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from firstword.structured.lark import Lark, either
from firstword.structured.schema import Schema, alternatives, listed, members
from firstword.text.dialects.dialect import PYTHON_CONSTANTS, Calls, to_json
from firstword.text.reader import MalformedError, Reader, Wait

_SCALAR = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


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
        """Reads an object's key with the sign after it, and writes the key."""

    def bare_key(self, sign: str, known: Iterable[str]) -> Wait[None]:
        """Reads a key without quotes. Only one of the `known` keys can have the sign within it."""
        # In this order, a key comes before any key that is a prefix of it.
        unusual = sorted((key + sign for key in known if sign in key), reverse=True)
        found = yield from self._reader.accept(*unusual)
        key = found[:-1] if found else (yield from self._reader.word(sign))[0].strip()
        for quote in self.quotes:
            if key.startswith(quote) and key.endswith(quote):
                key = key[len(quote) : -len(quote)]
        self._calls.write(to_json(key))

    def items(self, closer: str, key: Callable[[], Wait[None]] | None, depth: int) -> Wait[None]:
        """Reads up to `closer` an object whose keys `key` reads, or without that an array."""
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


class ValueRules(ABC):
    """Writes the rules that enforce a schema's types, fields, constants and numeric bounds.

    The attributes and the results of the methods are Lark expressions.
    """

    comma: str
    any_key: str  # a key that the schema does not list, with the sign after it
    any_string: str

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark, self._root = lark, root
        self._named: dict[int, tuple[object, str]] = {}

    @abstractmethod
    def key(self, name: str) -> str:
        """Matches an object's key with the sign after it."""

    @abstractmethod
    def scalar(self, value: object) -> str:
        """Matches one given string, number, boolean or null."""

    def ordered(self, names: Iterable[str]) -> Iterable[str]:
        """Returns an object's keys in the order in which the model writes them."""
        return names

    def of(self, schema: object) -> str:
        """Returns the name of the rule for a subschema, which is written only once."""
        if id(schema) not in self._named:
            self._named[id(schema)] = schema, (name := self._lark.declare())
            forms = alternatives(schema, self._root) or [{"type": "null"}]
            self._lark.rule(either(map(self._form, forms)), name)
        return self._named[id(schema)][1]

    def fields(self, form: Schema, key: Callable[[str], str], any_key: str) -> str:
        """Matches what lies between an object's brackets, with keys that are spelled like this."""
        others, known = form.get("additionalProperties"), members(form)
        if not known and others is not False:
            pair = f"{any_key} {self.of(others)}"
            return f"({pair} ({self.comma} {pair})*)?"
        fields = [
            (f"{key(name)} {self.of(known[name])}", name in listed(form, "required"))
            for name in self.ordered(known)
        ]
        return self._lark.fields(fields, self.comma)

    def _form(self, form: Schema) -> str:
        kind = form["type"]
        if values := listed(form, "enum"):
            return either(map(self._constant, values))
        if kind == "string":
            return self.any_string
        if kind in ("number", "integer"):
            bounded = {key: form[key] for key in ("type", *_BOUNDS) if key in form}
            return self._lark.json(bounded, compact=True)
        if kind in ("boolean", "null"):
            return either(map(self.scalar, [None] if kind == "null" else [True, False]))
        if kind == "array":
            return self._array(form)
        if kind == "object":
            return self._within("{}", [self.fields(form, self.key, self.any_key)])
        return either(self._form({"type": each}) for each in _TYPES)

    def _array(self, form: Schema) -> str:
        least, most = form.get("minItems"), form.get("maxItems")
        if (fixed := listed(form, "prefixItems")) or most == 0:
            return self._within("[]", [self.of(each) for each in fixed])
        least, item = least if type(least) is int else 0, self.of(form.get("items"))
        count = f"{{{max(least - 1, 0)},{most - 1 if type(most) is int else ''}}}"
        items = item if most == 1 else f"{item} ({self.comma} {item}){count}"
        return self._within("[]", [items if least else f"({items})?"])

    def _constant(self, value: object) -> str:
        if isinstance(value, list):
            return self._within("[]", [self._constant(item) for item in value])
        if isinstance(value, dict):
            pairs = [f"{self.key(key)} {self._constant(item)}" for key, item in value.items()]
            return self._within("{}", pairs)
        return self.scalar(value)

    def _within(self, brackets: str, items: Sequence[str]) -> str:
        return f'"{brackets[0]}" {f" {self.comma} ".join(items)} "{brackets[1]}"'
