"""JSON schemas as clients send them: checked, and made ready for the grammar compiler."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from firstword.errors import RequestError
from firstword.request import check_text

MAX_GRAMMAR_CHARS = 256 << 10
MAX_DEPTH = 100

Schema = dict[str, Any]
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_CHILDREN = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf"}
_OPEN = {"additionalProperties", "patternProperties", "minProperties"}


def check_size(text: str, param: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARS:
        raise RequestError(f"{param} may have {MAX_GRAMMAR_CHARS:,} characters at most.", param)
    check_text(text, param)


def read_schema(given: object, param: str) -> Schema:
    """A private copy of a mapping, of JSON text or of a pydantic class's schema."""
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
    """A keyword's values, however wrong the schema is."""
    value = node.get(key, [])
    return value if isinstance(value, list) else [value]


def members(node: Schema, key: str = "properties") -> Schema:
    value = node.get(key)
    return value if isinstance(value, dict) else {}


def nodes(schema: object) -> Iterator[Schema]:
    """Parents before their children."""
    if isinstance(schema, dict):
        yield schema
        for key in _MAPS:
            for child in members(schema, key).values():
                yield from nodes(child)
        for key in _CHILDREN:
            for child in listed(schema, key):
                yield from nodes(child)


def referent(node: Schema, root: Schema) -> Schema | None:
    """Where a `$ref` within the document leads."""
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
    """The plain schemas behind references, unions and lists of types."""
    found, seen, stack = [], set(), [node]
    while stack:
        top = stack.pop()
        if top is False or id(top) in seen:
            continue
        seen.add(id(top))
        if not isinstance(top, dict):
            top = {}
        branches = listed(top, "anyOf") + listed(top, "oneOf") + listed(top, "allOf")[:1]
        if "properties" in top:
            branches = []
        elif (target := referent(top, root)) is not None:
            branches = [target]
        stack += reversed(branches)
        if not branches:
            values = {"enum": [top["const"]]} if "const" in top else {}
            kinds = listed(top, "type") or ["object" if "properties" in top else None]
            found += [top | values | {"type": kind} for kind in kinds]
    return found


def prepared(schema: Schema, param: str) -> Schema:
    """Objects that list their properties get no others, which a small model would invent."""
    schema = dict(json.loads(json.dumps(schema)))
    parts = list(nodes(schema))
    if not _has_finite_value(schema, parts):
        raise RequestError(f"{param} refers to itself without end, so nothing can match it.", param)
    # Where several schemas describe one object, closing any of them could exclude the others.
    merges = any(
        len(listed(part, "allOf")) > 1 or len(part.keys() & {"properties", *_COMBINING}) > 1
        for part in parts
    )
    for part in parts:
        part.pop("x-guidance", None)  # the compiler's options are not the client's to set
        known = all(isinstance(n, str) and n in members(part) for n in listed(part, "required"))
        if members(part) and known and not merges and not part.keys() & _OPEN:
            part["additionalProperties"] = False
    return schema


def _has_finite_value(root: Schema, parts: list[Schema]) -> bool:
    """A part is finite once each group that it needs has a finite member."""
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
    needed = [referent(part, root), *listed(part, "allOf")]
    if listed(part, "type") == ["object"]:
        names = (name for name in listed(part, "required") if isinstance(name, str))
        needed += [members(part).get(name, part.get("additionalProperties")) for name in names]
    if listed(part, "type") == ["array"] and type(least := part.get("minItems")) is int:
        needed += [*listed(part, "prefixItems"), part.get("items")][: max(least, 0)]
    unions = (listed(part, "anyOf"), listed(part, "oneOf"))
    return [*([each] for each in needed), *filter(None, unions)]
