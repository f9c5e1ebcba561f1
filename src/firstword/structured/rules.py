"""Reads a JSON schema of any draft as a graph of rules, in which each idea has one spelling.

Annotations are left out and references are followed. `if`, `dependencies` and constant objects
become combinations of simpler rules.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal
from urllib.parse import unquote, urldefrag, urljoin

from firstword.structured.patterns import from_javascript

KINDS = ("object", "array", "string", "number", "boolean", "null")
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_SUBSCHEMAS = ("items", "additionalProperties", "propertyNames", "contains")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_UNSUPPORTED = ("$dynamicRef", "$recursiveRef", "unevaluatedItems")
_OLD_DRAFTS = ("draft-03", "draft-04", "draft-06", "draft-07")


class UnenforceableError(Exception):
    """A keyword cannot be enforced. `place` is the JSON pointer of the schema that holds it."""

    def __init__(self, keyword: str, place: str, reason: str) -> None:
        super().__init__(f"`{keyword}` at {place:.300} {reason}.")


@dataclass(eq=False)
class Rule:
    """A condition on a JSON value: either plain keywords, or a combination of other rules."""

    form: Literal["plain", "all", "any", "one", "not"]
    place: str
    keyword: str = ""  # the one that an error names
    parts: list["Rule"] = field(default_factory=list)
    # Its subschemas are rules too. The extra key "closes" says that the client listed properties.
    plain: dict[str, Any] = field(default_factory=dict)
    unevaluated: "Rule | None" = None  # for the properties that none of the parts describes
    # Before 2019, a `$ref` hid the keywords beside it. They are enforced, but a validator may not
    # see them, so a value is only sure to break this rule if it breaks the reference's target.
    hidden_by: "Rule | None" = None

    @cached_property
    def opposite(self) -> "Rule":
        """The rule that a value meets by breaking this one. It is made once, so searches end."""
        return Rule("not", self.place, "oneOf, not or if", [self])

    def demand(self, **plain: Any) -> "Rule":
        """Returns a new plain rule, for which an error names this rule's keyword and place."""
        return Rule("plain", self.place, self.keyword, plain=plain)


NOTHING = Rule("plain", "#", "false", plain={"type": []})
ANYTHING = Rule("all", "#")


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_count(value: Any) -> bool:
    return is_number(value) and value >= 0 and value % 1 == 0


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_type(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return all(name in (*KINDS, "integer") for name in names)


def _is_a(*types: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, types)


# Each keyword has a test of whether its value is well formed.
WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "required": _is_names,
    "multipleOf": lambda value: is_number(value) and value > 0,
    **dict.fromkeys(BOUNDS, is_number),
    **dict.fromkeys((*COUNTS, "minContains", "maxContains"), _is_count),
    **dict.fromkeys(("pattern", "format", "$ref"), _is_a(str)),
    **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf", "prefixItems"), _is_a(list)),
    **dict.fromkeys(("properties", "patternProperties", *_DEPENDENCIES), _is_a(dict)),
    **dict.fromkeys((*_SUBSCHEMAS, "not", "if", "unevaluatedProperties"), _is_a(dict, bool)),
    "uniqueItems": _is_a(bool),
}


def respelled(node: dict[str, Any]) -> dict[str, Any]:
    """Returns a shallow copy of a schema, with the spellings of older drafts brought up to date."""
    node = dict(node)
    for bound, exclusive in (BOUNDS[:2], BOUNDS[2:]):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    if isinstance(node.get("required"), bool):  # in draft 3 it concerns the parent
        del node["required"]
    if node.get("type") == "any":
        del node["type"]
    if not isinstance(node.get("format", ""), str):
        del node["format"]
    return node


def _inside(place: str, *steps: object) -> str:
    return "/".join([place, *(str(step).replace("~", "~0").replace("/", "~1") for step in steps)])


class SchemaReader:
    """Reads the part of a schema that its root leads to, so unused definitions do no harm."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._draft = next((d for d in _OLD_DRAFTS if d in str(schema.get("$schema"))), None)
        self._rules: dict[int, Rule] = {}
        self._places: dict[int, tuple[str, str]] = {}  # each object's pointer and base URI
        self._by_uri: dict[str, Any] = {"": schema}
        self._index(schema, "#", "")
        self._unread: list[tuple[Rule, dict[str, Any]]] = []
        self.root = self._rule(schema, ANYTHING)
        while self._unread:
            self._read(*self._unread.pop())

    def _index(self, node: Any, place: str, base: str) -> None:
        if isinstance(node, dict):
            name = node.get("$id", node.get("id"))
            if isinstance(name, str):
                uri = self._joined(base, name)
                self._by_uri.setdefault(uri.removesuffix("#"), node)
                if "$id" in node or place == "#" or self._draft in _OLD_DRAFTS[:2]:
                    base = uri.partition("#")[0]
            if isinstance(node.get("$anchor"), str):
                self._by_uri.setdefault(f"{base}#{node['$anchor']}", node)
            self._places[id(node)] = place, base
        for step, child in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(child, dict | list):
                self._index(child, _inside(place, step)[:300], base)

    @staticmethod
    def _joined(base: str, reference: str) -> str:
        try:
            uri = base + reference if reference.startswith("#") else urljoin(base, reference)
        except ValueError:
            uri = reference
        return uri[-2000:]  # every descendant keeps a base, so its length needs a limit

    def _target(self, reference: str, place: str, base: str) -> Any:
        uri = self._joined(base, reference)
        try:
            if uri in self._by_uri:
                return self._by_uri[uri]
            document, pointer = urldefrag(uri)
            target = self._by_uri[document]
            anchor, *steps = unquote(pointer).split("/")
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
            if not anchor:
                return target
        except (LookupError, TypeError, ValueError):
            pass
        raise UnenforceableError(
            "$ref", place, f"leads to {reference:.200}, which is not in the schema"
        )

    def _rule(self, node: Any, parent: Rule) -> Rule:
        """Returns a subschema's rule, which is filled in later, since it may refer to itself."""
        if isinstance(node, bool):
            return ANYTHING if node else parent.demand(type=[])
        if not isinstance(node, dict):
            raise UnenforceableError(parent.keyword, parent.place, f"holds {node!r:.40}, no schema")
        if id(node) not in self._rules:
            self._rules[id(node)] = Rule("all", self._places[id(node)][0])
            self._unread.append((self._rules[id(node)], node))
        return self._rules[id(node)]

    def _read(self, rule: Rule, given: dict[str, Any]) -> None:
        node, place = respelled(given), rule.place
        if self._draft == "draft-03":
            _respell_draft_3(node, place)
        for key, value in node.items():
            if key in _UNSUPPORTED and value not in (True, {}):
                raise UnenforceableError(key, place, "is not supported")
            if key in WELL_FORMED and not WELL_FORMED[key](value):
                raise UnenforceableError(key, place, f"cannot be {value!r:.60}")
        plain, has_plain = self._plain(node, place), False
        # The parts keep the order of the keywords, since that is the order of the properties.
        for key, value in node.items():
            here = Rule("all", place, key)
            if key == "properties":
                rule.parts.append(plain)
                has_plain = True
            elif key == "$ref":
                target = self._rule(self._target(value, place, self._places[id(given)][1]), here)
                rule.parts.append(target)
                rule.hidden_by = target if self._draft else None
            elif key in ("enum", "const"):
                rule.parts.append(_constants(value if key == "enum" else [value], here))
            elif key in ("allOf", "anyOf", "oneOf"):
                here.parts = [self._rule(branch, here) for branch in value]
                if key != "allOf":
                    here.form = "any" if key == "anyOf" or _are_distinct(value) else "one"
                rule.parts.append(here)
            elif key == "not":
                rule.parts.append(Rule("not", place, key, [self._rule(value, here)]))
            elif key == "unevaluatedProperties" and value not in (True, {}):
                rule.unevaluated = self._rule(value, here)
        if plain.plain and not has_plain:
            rule.parts.insert(0, plain)
        rule.parts += self._conditions(node, place)

    def _plain(self, node: dict[str, Any], place: str) -> Rule:
        plain: dict[str, Any] = {}
        for key, value in node.items():
            here = Rule("all", place, key)
            if key == "properties":
                plain[key] = {name: self._rule(child, here) for name, child in value.items()}
            elif key == "patternProperties":
                plain[key] = {from_javascript(p): self._rule(x, here) for p, x in value.items()}
            elif key == "pattern":
                plain[key] = from_javascript(value)
            elif key == "prefixItems":
                plain[key] = [self._rule(child, here) for child in value]
            elif key in _SUBSCHEMAS:
                plain[key] = self._rule(value, here)
            elif key in (*COUNTS, "minContains", "maxContains"):
                plain[key] = int(value)
            elif key == "type":
                plain[key] = value if isinstance(value, list) else [value]
            elif key in (*BOUNDS, "multipleOf", "format", "required", "uniqueItems"):
                plain[key] = value
        keywords = ", ".join(plain)
        if node.get("properties"):
            plain["closes"] = True
        return Rule("plain", place, keywords, plain=plain)

    def _conditions(self, node: dict[str, Any], place: str) -> list[Rule]:
        """Returns a union of two rules for `if`, and one for each dependency."""
        unions = []
        if "if" in node and node.keys() & {"then", "else"}:
            here = Rule("any", place, "if")
            test, then, otherwise = (
                self._rule(node.get(k, True), here) for k in ("if", "then", "else")
            )
            for parts in ([test, then], [Rule("not", place, "if", [test]), otherwise]):
                here.parts.append(Rule("all", place, "if", parts))
            unions.append(here)
        for key in _DEPENDENCIES:
            for name, needs in node.get(key, {}).items():
                here = Rule("any", place, key)
                needs = [needs] if isinstance(needs, str) else needs
                then = here.demand(required=needs) if _is_names(needs) else self._rule(needs, here)
                present = Rule(
                    "all", place, key, [here.demand(type=["object"], required=[name]), then]
                )
                here.parts = [here.demand(properties={name: NOTHING}), present]
                unions.append(here)
        return unions


def _respell_draft_3(node: dict[str, Any], place: str) -> None:
    if "disallow" in node:
        raise UnenforceableError("disallow", place, "is not supported")
    if "divisibleBy" in node:
        node["multipleOf"] = node["divisibleBy"]
    if parents := node.get("extends"):
        node["allOf"] = parents if isinstance(parents, list) else [parents]
    if isinstance(properties := node.get("properties"), dict) and "required" not in node:
        children = (each for each in properties.items() if isinstance(each[1], dict))
        node["required"] = [name for name, child in children if child.get("required") is True]


def _are_distinct(branches: list[Any]) -> bool:
    """Returns whether each branch is another string or number, as in a long list with titles."""
    values = [each.get("const") if isinstance(each, dict) else None for each in branches]
    return all(type(each) in (str, int) for each in values) and len(set(values)) == len(values)


def _constants(values: list[Any], here: Rule) -> Rule:
    """Returns the rule for `enum`. Arrays and objects are spelled out, and scalars stay a list."""
    options = [here.demand(enum=[each for each in values if not isinstance(each, dict | list)])]
    for value in values:
        if isinstance(value, list):
            items = [_constants([item], here) for item in value]
            options.append(
                here.demand(type=["array"], prefixItems=items, minItems=len(items), items=NOTHING)
            )
        elif isinstance(value, dict):
            fields = {name: _constants([item], here) for name, item in value.items()}
            closed = {"required": list(value), "additionalProperties": NOTHING}
            options.append(here.demand(type=["object"], properties=fields, **closed))
    return Rule("any", here.place, here.keyword, options) if len(options) > 1 else options[0]
