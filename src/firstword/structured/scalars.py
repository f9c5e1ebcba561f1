"""Merges the rules for a string or a number, and asks llguidance what it makes of the result."""

import functools
import json
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from firstword.structured.rules import BOUNDS, Rule, is_number

LARGEST_BOUND = 10**15  # llguidance holds numbers as doubles
LONGEST_STRING = 10**6
_CACHED_CHARS = 2000

_MONTH_AND_DAY = (
    "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
)
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"({_YEAR}-({_MONTH_AND_DAY})|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_MINUTE})"
# The lengths of these labels add up to less than the 253 characters that a host name may have.
_HOST = r"[^\W_]([a-zA-Z0-9-]{0,61}[^\W_])?(\.[^\W_]([a-zA-Z0-9-]{0,28}[^\W_])?){0,6}"
_URI_CHAR = r"([\w.~!$&()*+,;=-]|%[0-9a-fA-F]{2})"
_URI_PART = rf"({_URI_CHAR}|[/?:@])*"
_ORIGIN = r"[a-z][a-z0-9+.-]*://[a-zA-Z0-9.-]+(:[0-9]{1,4})?"
_PATH = rf"(/{_URI_CHAR}+)*/?"
_REFERENCE = rf"({_ORIGIN}|{_URI_CHAR}*){_PATH}(\?{_URI_PART})?(#{_URI_PART})?"
_POINTER = "(/([^/~]|~[01])*)*"
_REGEX_ATOM = r"([\w ,:;/@=.-]|\\[dwsDWS.*+?()/$^|\\]|\[\^?(a-z|A-Z|0-9|[\w .])+-?\])[*+?]?"
_REGEX_PART = rf"({_REGEX_ATOM}|\(({_REGEX_ATOM}|\|)*\)[*+?]?|\|)"
_HEX = "[0-9a-fA-F]"
# A pattern here matches only valid strings of its format, though not always all of them.
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    **dict.fromkeys(("hostname", "idn-hostname", "host-name"), _HOST),
    **dict.fromkeys(("uri-reference", "iri-reference"), _REFERENCE),
    "uri-template": rf"({_URI_CHAR}|[/?:@#]|\{{[+#./;?&]?\w+(,\w+)*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "regex": rf"\^?{_REGEX_PART}*\$?",
    **{
        f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}"
        for n in range(1, 9)
    },
}
_COMPILER_FORMATS = (
    "date",
    "time",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uri",
    "uuid",
)
_FORMAT_ALIASES = {"iri": "uri", "idn-email": "email", "ip-address": "ipv4"}


def kind_of(value: object) -> str:
    if is_number(value):
        return "number"
    return {str: "string", bool: "boolean"}.get(type(value), "null")


def values_of(rules: Sequence[Rule], keyword: str) -> list[Any]:
    """Returns the value of a keyword in each of the plain rules that has it."""
    return [rule.plain[keyword] for rule in rules if keyword in rule.plain]


def merged(kind: str, rules: Sequence[Rule], *, wide: bool) -> dict[str, Any]:
    """Returns one schema for the scalars of a kind that meet all the rules.

    Where it cannot be exact, it admits too much if `wide`, and otherwise too little.
    """
    schema: dict[str, Any] = {"type": kind}
    more: list[dict[str, Any]] = []
    if kind == "number":
        if any("number" not in types for types in values_of(rules, "type")):
            schema["type"] = "integer"
        more = [{"multipleOf": step} for step in values_of(rules, "multipleOf")]
    elif kind == "string":
        more = [{"pattern": pattern} for pattern in values_of(rules, "pattern") if pattern]
        for name in values_of(rules, "format"):
            if name in _FORMAT_PATTERNS and not wide:
                more.append({"pattern": f"^({_FORMAT_PATTERNS[name]})$"})
            elif name in _COMPILER_FORMATS or (name in _FORMAT_ALIASES and not wide):
                more.append({"format": _FORMAT_ALIASES.get(name, name)})
    for key in {"number": BOUNDS, "string": ("minLength", "maxLength")}.get(kind, ()):
        is_lower = "min" in key.lower()
        limits = values_of(rules, key)
        if limits and not wide:
            largest = LARGEST_BOUND if kind == "number" else LONGEST_STRING
            limits.append(-largest if is_lower else largest)
        if limits:
            schema[key] = max(limits) if is_lower else min(limits)
    if enums := values_of(rules, "enum"):
        first, *others = (dict.fromkeys(v for v in each if kind_of(v) == kind) for each in enums)
        schema["enum"] = [value for value in first if all(value in each for each in others)]
        if schema["type"] == "integer":
            schema["enum"] = [int(value) for value in schema["enum"] if value % 1 == 0]
    elif schema["type"] == "number" and not wide:
        make_inclusive(schema)
    for each in more:
        if not each.keys() & schema.keys():
            schema |= each
        elif not each.items() <= schema.items():
            schema.setdefault("allOf", []).append(each)
    return schema


def make_inclusive(schema: dict[str, Any]) -> None:
    """Replaces exclusive bounds by inclusive ones just inside them.

    llguidance admits an exclusive bound itself in some short ranges, and a parser would round
    0.99999999999999999 up to an exclusive maximum of 1.
    """
    for key, exclusive, sign in (
        ("minimum", "exclusiveMinimum", 1),
        ("maximum", "exclusiveMaximum", -1),
    ):
        if abs(bound := schema.get(exclusive, math.inf)) <= LARGEST_BOUND:
            del schema[exclusive]
            inside = float(f"{bound + sign * abs(bound or 1) * 1e-13:.15g}")
            schema[key] = (max if sign > 0 else min)(inside, schema.get(key, inside))


def shortened_bounds(schema: dict[str, Any]) -> list[float]:
    """Returns the numbers in a range that are a bound cut short, which llguidance leaves out.

    For example, it does not allow 1.2 under a maximum of 1.25.
    """
    least, most = schema.get("minimum", -math.inf), schema.get("maximum", math.inf)
    texts = [f"{Decimal(repr(bound)):f}" for bound in (least, most) if abs(bound) % 1 > 0]
    cuts = (float(text[:end]) for text in texts for end in range(text.index(".") + 2, len(text)))
    return [cut for cut in dict.fromkeys(cuts) if least < cut < most]


def fault(schema: dict[str, Any]) -> str:
    """Returns why llguidance cannot compile a schema, or an empty string if it can."""
    text = json.dumps(schema)
    return (_cached_fault if len(text) < _CACHED_CHARS else _fault)(text)


def is_empty(schema: dict[str, Any]) -> bool:
    """Returns whether it is certain that no value fits the schema of a scalar."""
    if schema.keys() <= {"type", "enum"}:
        return schema.get("enum") == []
    return schema.get("enum") == [] or "Unsatisfiable schema" in fault(schema)[:100]


def cause_of(error: str) -> str:
    """Returns the line of llguidance's error that gives the cause, which is late for a pattern."""
    lines = error.split("\n")
    cause = next((line for line in lines if line.startswith("error: ")), lines[0])
    return cause.removeprefix("error: ")[:300]


def _fault(schema_text: str) -> str:
    from llguidance import LLMatcher  # a request without a schema never needs it

    failed, messages = LLMatcher.validate_grammar_with_warnings(
        f'{{"grammars": [{{"json_schema": {schema_text}}}]}}'
    )
    return cause_of(messages[0]) if failed else ""


_cached_fault = functools.lru_cache(4096)(_fault)
