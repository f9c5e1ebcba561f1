"""Passes over what cannot be enforced in the schema of a tool that is not strict."""

import json
import time
from typing import Any

from firstword.structured.rules import BOUNDS, WELL_FORMED, is_number, respelled
from firstword.structured.scalars import LARGEST_BOUND, LONGEST_STRING, fault, make_inclusive
from firstword.structured.schema import Schema, listed, members, nodes, referent
from firstword.structured.tightening import LONGEST_ARRAY

_MAX_CPU_S = 1  # after that, the keywords that need a test by the compiler are passed over
_PASSED_OVER = [
    "$schema",
    "$id",
    "id",
    "$anchor",
    "$dynamicAnchor",
    "$dynamicRef",
    "$recursiveAnchor",
    "$recursiveRef",
    "$vocabulary",
    "not",
    "if",
    "then",
    "else",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "propertyNames",
    "uniqueItems",
    "contains",
    "minContains",
    "maxContains",
    "additionalItems",
    "unevaluatedItems",
    "unevaluatedProperties",
    "contentSchema",
    "deprecated",
    "x-guidance",
]
# llguidance's patterns for the other formats leave out some valid strings.
_EXACT_FORMATS = ("date", "time", "date-time", "duration", "ipv4", "uuid")
_LIMITS = {
    **dict.fromkeys(BOUNDS, LARGEST_BOUND),
    **dict.fromkeys(("minLength", "maxLength"), LONGEST_STRING),
    **dict.fromkeys(("minItems", "maxItems"), LONGEST_ARRAY),
}
_TESTED = {
    "string": ("minLength", "maxLength", "format", "pattern"),
    "number": (*BOUNDS, "multipleOf"),
}


def loosened(schema: Schema) -> Schema:
    """Returns a copy without the keywords that llguidance cannot enforce. It loses no valid value.

    Properties, items, unions and references stay where they are, unless they are malformed or lead
    outside the schema. Draft 4's list of `items` becomes `prefixItems`.
    """
    root: Schema = json.loads(json.dumps(schema))
    deadline_s = time.thread_time() + _MAX_CPU_S
    parts: dict[int, Schema] = {}
    starts = [root]
    while starts:  # a reference may lead to a place that holds no subschemas otherwise
        if id(start := starts.pop()) not in parts:
            for part in nodes(start):  # it looks for a part's children only after this body
                if id(part) not in parts:
                    parts[id(part)] = part
                    _drop_keywords(part)
                    _settle_range(part)
                    _drop_failing(part, may_test=time.thread_time() < deadline_s)
                    starts += filter(None, [referent(part, root)])
    for part in parts.values():
        if referent(part, root) is None:
            part.pop("$ref", None)
    # llguidance merges a property's schema with a matching pattern's, which fails on recursion.
    mixed = [part for part in parts.values() if members(part) and "patternProperties" in part]
    if mixed and fault(root | {"x-guidance": {"lenient": True}}):
        for part in mixed:
            _drop_patterns(part)
    return root


def _drop_keywords(part: Schema) -> None:
    """Drops what is unsupported, malformed or out of range."""
    given = respelled(part)
    part.clear()
    for key, value in given.items():
        if key in _PASSED_OVER or (key in WELL_FORMED and not WELL_FORMED[key](value)):
            continue
        if key in _LIMITS and abs(value) > _LIMITS[key]:
            continue
        if key in ("enum", "const") and any(
            is_number(v) and abs(v) > 2**53 for v in listed(given, key)
        ):
            continue
        if key != "format" or value in _EXACT_FORMATS:
            part[key] = (
                int(value) if key.endswith(("Length", "Items")) and is_number(value) else value
            )
    for name, child in members(part).items():
        if not isinstance(child, dict | bool):
            part["properties"][name] = {}
    if members(part).keys() - set(listed(part, "required")):
        # llguidance counts properties only where none of the listed ones is optional.
        part.pop("minProperties", None)
        part.pop("maxProperties", None)


def _settle_range(part: Schema) -> None:
    """Avoids the keywords with which llguidance misjudges fractions."""
    if "integer" not in listed(part, "type") or "number" in listed(part, "type"):
        part.pop("multipleOf", None)  # it would forbid 2.0 as a multiple of 1
        make_inclusive(part)


def _drop_failing(part: Schema, *, may_test: bool) -> None:
    """Drops each keyword that the compiler refuses, alone or beside those that are kept."""
    for kind, keys in _TESTED.items():
        kept: dict[str, Any] = {"type": kind}
        for key in filter(part.__contains__, keys):
            if may_test and not fault(kept | {key: part[key]}):
                kept[key] = part[key]
            else:
                del part[key]
    if patterns := members(part, "patternProperties"):
        alone = {"type": "object", "patternProperties": dict.fromkeys(patterns, True)}
        if not may_test or fault(alone):
            _drop_patterns(part)


def _drop_patterns(part: Schema) -> None:
    del part["patternProperties"]
    # The names that the patterns matched would otherwise count as additional ones.
    part.pop("additionalProperties", None)
