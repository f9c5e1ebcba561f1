"""Checks the JSON schemas that clients send, and prepares them for the grammar compiler."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

from firstword.errors import RequestError
from firstword.request import check_text
from firstword.structured.rules import UnenforceableError
from firstword.structured.tightening import tightened

MAX_GRAMMAR_CHARS = 256 << 10
MAX_DEPTH = 100

Schema = dict[str, Any]
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_CHILDREN = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf"}
_LOWER_LIMITS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_LIMITS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_ONE_EACH = ("pattern", "format", "multipleOf")
_MAX_FORMS = 256


def check_size(text: str, param: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARS:
        raise RequestError(f"{param} may have {MAX_GRAMMAR_CHARS:,} characters at most.", param)
    check_text(text, param)


def read_schema(given: object, param: str) -> Schema:
    """Returns a checked copy of a schema given as a mapping, JSON text or a pydantic class."""
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    try:
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        check_size(text, param)
        schema = json.loads(text)
        check_text(json.dumps(schema, ensure_ascii=False, allow_nan=False), param)
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError) as cause:
        raise RequestError(f"{param} is not valid JSON: {cause}.", param) from None
    if not isinstance(schema, dict):
        raise RequestError(f"{param} must be a JSON schema, which is an object.", param)
    if is_too_deep(schema):
        raise RequestError(f"{param} is nested more than {MAX_DEPTH} levels deep.", param)
    return schema


def is_too_deep(value: object) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        parents = (x.values() if isinstance(x, dict) else x for x in level)
        if not (level := [x for parent in parents for x in parent if isinstance(x, dict | list)]):
            return False
    return True


def listed(node: Schema, key: str) -> list[Any]:
    """Returns a keyword's value as a list, even if the schema is malformed."""
    value = node.get(key, [])
    return value if isinstance(value, list) else [value]


def members(node: Schema, key: str = "properties") -> Schema:
    """Returns a keyword's mapping, or an empty one if it is missing or malformed."""
    value = node.get(key)
    return value if isinstance(value, dict) else {}


def nodes(schema: object) -> Iterator[Schema]:
    """Yields the schema and all its subschemas, parents before their children."""
    if isinstance(schema, dict):
        yield schema
        for key in _MAPS:
            for child in members(schema, key).values():
                yield from nodes(child)
        for key in _CHILDREN:
            for child in listed(schema, key):
                yield from nodes(child)


def referent(node: Schema, root: Schema) -> Schema | None:
    """Returns the target of the node's `$ref`, if it has one that leads into `root`."""
    reference, target = node.get("$ref"), root
    if not isinstance(reference, str) or not (reference + "/").startswith("#/"):
        return None
    try:
        for step in unquote(reference).split("/")[1:]:
            key: Any = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return target if isinstance(target, dict) else None


def alternatives(node: object, root: Schema) -> list[Schema]:
    """Flattens references, unions and `allOf` into a list of plain schemas.

    A value fits the node if it fits one of them. Each has a single `type`, which is None if any
    type will do.
    """
    known: dict[int, list[Schema]] = {}

    def expand(part: object) -> list[Schema]:
        if not isinstance(part, dict):
            return [] if part is False else [{"type": None}]
        if id(part) not in known:
            known[id(part)] = []  # so a cycle adds nothing
            own = {key: value for key, value in part.items() if key not in _COMBINING}
            own |= {"enum": [part["const"]]} if "const" in part else {}
            kinds = listed(part, "type") or ["object" if "properties" in part else None]
            forms, target = [own | {"type": kind} for kind in kinds], referent(part, root)
            groups = [[each] for each in (target, *listed(part, "allOf")) if each is not None]
            for group in filter(None, [*groups, listed(part, "anyOf"), listed(part, "oneOf")]):
                others = [form for branch in group for form in expand(branch)][:_MAX_FORMS]
                both = (_intersection(form, other) for form in forms for other in others)
                forms = list(islice(filter(None, both), _MAX_FORMS))
            known[id(part)] = forms
        return known[id(part)]

    return expand(node)


def _intersection(a: Schema, b: Schema) -> Schema | None:
    """Merges two plain schemas that must both hold, or returns None if their types conflict."""
    kinds = sorted({str(form["type"]) for form in (a, b) if form["type"]})
    if len(kinds) > 1 and kinds != ["integer", "number"]:
        return None
    merged = a | b | {"type": kinds[0] if kinds else None}
    for key in (key for key in a if key in b and a[key] != b[key]):
        if key in _LOWER_LIMITS:
            merged[key] = max(a[key], b[key])
        elif key in _UPPER_LIMITS:
            merged[key] = min(a[key], b[key])
        elif key == "enum":
            merged[key] = [value for value in a[key] if value in b[key]]
            if not merged[key]:
                return None
    # Of two patterns, formats or multiples, the one that gave way is kept under `allOf`.
    displaced = [{key: a[key]} for key in _ONE_EACH if key in a and a[key] != merged[key]]
    if more := [*listed(a, "allOf"), *listed(b, "allOf"), *displaced]:
        merged["allOf"] = more
    if "properties" in merged:
        first, second = members(a), members(b)
        shared = (name for name in first if name in second and first[name] != second[name])
        both = {name: {"allOf": [first[name], second[name]]} for name in shared}
        merged["properties"] = first | second | both
    if "required" in merged:
        merged["required"] = listed(a, "required") + listed(b, "required")
    return merged


def standalone(part: Schema, root: Schema) -> Schema:
    """Returns a copy of a subschema that compiles alone, as it holds all that it refers to."""
    copy: Schema = json.loads(json.dumps(part))
    if any("$ref" in node for node in nodes(copy)):
        copy["$defs"] = {"whole": json.loads(json.dumps(root))}
        for node in nodes(copy):
            if str(node.get("$ref")).startswith("#"):
                node["$ref"] = "#/$defs/whole" + node["$ref"][1:]
    return copy


def prepared(schema: Schema, param: str, *, closed: bool = True) -> Schema:
    """Returns a copy for the compiler, and refuses a schema that no finite value can match.

    If `closed`, the copy is tightened to what can be enforced exactly, and an object that lists its
    properties gets no others. Otherwise the copy admits just the same values.
    """
    schema = dict(json.loads(json.dumps(schema)))
    parts = list(nodes(schema))
    if not _has_finite_value(schema, parts):
        raise RequestError(f"{param} refers to itself without end, so nothing can match it.", param)
    if not closed:
        for part in parts:
            part.pop("x-guidance", None)  # the compiler's options are not the client's to set
        return schema
    try:
        return tightened(schema)
    except UnenforceableError as error:
        raise RequestError(f"{param} cannot be enforced: {error}", param) from None


def _has_finite_value(root: Schema, parts: list[Schema]) -> bool:
    """Returns whether any finite value matches `root`, whose subschemas are `parts`.

    A part is finite once each group that it needs has a finite member. That spreads from the parts
    which need nothing.
    """
    waiting: dict[int, list[tuple[Schema, int]]] = {id(part): [] for part in parts}
    unmet: dict[int, set[int]] = {}
    for part in parts:
        groups = [g for g in _needs(part, root) if all(id(member) in waiting for member in g)]
        unmet[id(part)] = set(range(len(groups)))
        for index, group in enumerate(groups):
            for member in group:
                waiting[id(member)].append((part, index))
    finite = [part for part in parts if not unmet[id(part)]]
    for member in finite:  # the list grows
        for part, index in waiting[id(member)]:
            if unmet[id(part)] == {index}:
                finite.append(part)
            unmet[id(part)].discard(index)
    return not unmet[id(root)]


def _needs(part: Schema, root: Schema) -> list[list[object]]:
    """Returns groups of subschemas. A value of `part` needs a value of one from each group."""
    needed = [referent(part, root), *listed(part, "allOf")]
    if listed(part, "type") == ["object"]:
        names = (name for name in listed(part, "required") if isinstance(name, str))
        needed += [members(part).get(name, part.get("additionalProperties")) for name in names]
    if listed(part, "type") == ["array"] and type(least := part.get("minItems")) is int:
        needed += [*listed(part, "prefixItems"), part.get("items")][: max(least, 0)]
    unions = (listed(part, "anyOf"), listed(part, "oneOf"))
    return [*([each] for each in needed), *filter(None, unions)]
