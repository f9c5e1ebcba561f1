"""Rewrites a schema with only the keywords that llguidance enforces exactly.

Every value that fits the result fits the original. Some valid values may be lost on the way.
"""

from itertools import combinations, groupby, islice, permutations
from typing import Any, Literal

from firstword.structured.cases import Case, Rules, Splitter, item_rules
from firstword.structured.rules import (
    KINDS,
    NOTHING,
    Rule,
    SchemaReader,
    UnenforceableError,
    is_number,
)
from firstword.structured.scalars import fault, is_empty, merged, shortened_bounds, values_of

LONGEST_ARRAY = 10_000  # llguidance writes a rule for each item up to `maxItems`
# The parser holds a few items for each property that may come next, and has a limit on those.
MAX_NEXT_PROPERTIES = 2000
_MAX_VARIANTS = 400  # of one object or array
_MAX_CONSTANT_BYTES = 8000  # a guide stops at a little more than that of forced text
_MAX_INLINE_DEPTH = 20  # llguidance reads JSON of limited depth, so deeper parts are definitions

_Schema = dict[str, Any]
_Result = _Schema | Literal[False]  # False fits no value
_CLOSED: _Schema = {"additionalProperties": False}


def tightened(schema: _Schema) -> _Schema:
    """Returns the schema for the compiler, or raises UnenforceableError."""
    try:
        rules, splitter = (SchemaReader(schema).root,), Splitter()
        writer = _Writer(splitter, may_overlap=True)
        result = writer.document(rules)
        # llguidance merges a property's schema with that of a pattern which matches its name, and
        # that fails if they are recursive.
        if writer.has_overlap and fault(result):
            return _Writer(splitter, may_overlap=False).document(rules)
    except RecursionError:
        raise UnenforceableError("$ref", "#", "leads through too many levels") from None
    return result


def _refusal(case: Case, keyword: str, reason: str) -> UnenforceableError:
    holder = next((rule for rule in case.rules if keyword in rule.plain), case.rules[0])
    return UnenforceableError(keyword, holder.place, reason)


def _union(options: list[_Schema]) -> _Result:
    if len(options) > 1:
        return {"anyOf": options}
    return options[0] if options else False


class _Writer:
    """Writes the cases of one schema. An object or array that recurs becomes a definition."""

    def __init__(self, splitter: Splitter, *, may_overlap: bool) -> None:
        self.splitter = splitter
        self._may_overlap = may_overlap  # a pattern may match the name of a listed property
        self.has_overlap = False
        self.definitions: dict[str, _Result] = {}
        self._written: dict[Case, _Result] = {}
        self._depth = 0

    def document(self, rules: Rules) -> _Schema:
        """Returns the whole schema, with its definitions."""
        root = self.value(rules)
        if root is False:
            blamed = self.splitter.blamed
            raise UnenforceableError(blamed.keyword, blamed.place, "leaves no value to generate")
        if "$ref" in root:
            root = self.definitions[root["$ref"].rpartition("/")[2]] or {}
        return root | {"$defs": self.definitions} if self.definitions else root

    def value(self, rules: Rules) -> _Result:
        """Returns the schema of the values that meet all the rules."""
        cases = self.splitter.cases(rules)
        if all(Case(kind) in cases for kind in KINDS):
            return {}
        if not cases and self.splitter.blamed.keyword == "not":
            self._check_negation(self.splitter.blamed)
        objects = [case for case in cases if case.kind == "object"]
        if objects:  # a schema that lists properties and names no type surely means an object
            cases = [case for case in cases if case.kind == "object" or not _is_untyped(case)]
        if sum(map(_next_properties, objects)) > MAX_NEXT_PROPERTIES:
            reason = f"lets more than {MAX_NEXT_PROPERTIES} properties come next. Require some"
            raise _refusal(max(objects, key=_next_properties), "properties", reason)
        options: list[_Schema] = []
        for case in cases:
            if case.rules:
                self.splitter.check_time(case.rules[-1])
            is_scalar = case.kind not in ("object", "array")
            option = self._scalar(case) if is_scalar else self._container(case)
            if option is not False and not (is_scalar and option in options[-8:]):
                options.append(option)
        return _union(options)

    def _check_negation(self, negation: Rule) -> None:
        """Refuses a `not` that leaves nothing only because its opposite cannot be written."""
        for case in self.splitter.cases((negation.parts[0],), wide=True):
            if any(values_of(case.rules, key) for key in ("pattern", "format", "multipleOf")):
                reason = "negates a pattern, a format or a multiple, which is not supported"
                raise UnenforceableError("not", negation.place, reason)

    def _scalar(self, case: Case) -> _Result:
        schema = merged(case.kind, case.rules, wide=False)
        for value in schema.get("enum", ()):
            is_inexact = is_number(value) and abs(value) > 2**53
            if is_inexact or len(str(value).encode()) > _MAX_CONSTANT_BYTES:
                holder = next(rule for rule in case.rules if "enum" in rule.plain)
                raise UnenforceableError(holder.keyword, holder.place, "has too large a value")
        if is_empty(schema):
            self.splitter.blamed = case.rules[-1]
            return False
        if schema.keys() - {"type", "enum"} and (error := fault(schema)):
            for rule in case.rules:
                for key in rule.plain.keys() - {"type", "enum"}:
                    alone = merged(case.kind, [rule.demand(**{key: rule.plain[key]})], wide=False)
                    if fault(alone):
                        raise UnenforceableError(key, rule.place, f"fails: {fault(alone)}")
            raise UnenforceableError(
                case.rules[-1].keyword, case.rules[-1].place, f"fails: {error}"
            )
        is_range = schema["type"] == "number" and "enum" not in schema
        if is_range and (cut := shortened_bounds(schema)):
            return {"anyOf": [schema, schema | {"enum": cut}]}
        return schema

    def _container(self, case: Case) -> _Result:
        if case in self._written:
            if (earlier := self._written[case]) is False:
                return False
            return self._shared(earlier)
        result: _Schema = {}
        self._written[case] = result
        self._depth += 1
        body = _union(self._objects(case) if case.kind == "object" else self._arrays(case))
        self._depth -= 1
        if result:  # it has become a reference, since the case contains itself
            self.definitions[result["$ref"].rpartition("/")[2]] = body
        elif body is not False:
            result |= body
        if body is False:
            self._written[case] = False
            return False
        return self._shared(result) if self._depth >= _MAX_INLINE_DEPTH else result

    def _shared(self, schema: _Schema) -> _Schema:
        """Moves a schema's content to the definitions, and leaves a reference in its place."""
        if "$ref" not in schema:
            name = f"d{len(self.definitions)}"
            self.definitions[name] = dict(schema)
            schema.clear()
            schema["$ref"] = f"#/$defs/{name}"
        return schema

    def _arrays(self, case: Case) -> list[_Schema]:
        rules, (least, most) = case.rules, case.counts()
        for rule in case.rules:
            if "contains" in rule.plain:  # the items that it asks for come first
                if "maxContains" in rule.plain:
                    raise _refusal(case, "maxContains", "is not supported")
                count = min(rule.plain.get("minContains", 1), LONGEST_ARRAY + 1)
                rules += (rule.demand(prefixItems=[rule.plain["contains"]] * count),)
                least = max(least, count)
        if least > LONGEST_ARRAY:
            raise _refusal(case, "minItems", f"may be {LONGEST_ARRAY} at most")
        length = max(map(len, values_of(rules, "prefixItems")), default=0)
        items: list[_Schema] = []
        for index in range(length + 1):
            item = False if index == most else self.value(item_rules(rules, index))
            if item is False:
                most = index if most is None else min(most, index)
                break
            items.append(item)
        if most is not None and least > most:
            return []
        schema: _Schema = {
            "type": "array",
            "items": items[length] if len(items) > length else False,
        }
        if any(values_of(rules, "uniqueItems")) and (most is None or most > 1):
            return self._sets(case, None if length else item_rules(rules, None))
        if items[:length]:
            schema["prefixItems"] = items[:length]
        if least:
            schema["minItems"] = least
        if most is not None:
            schema["maxItems"] = min(most, LONGEST_ARRAY)
        return [schema]

    def _sets(self, case: Case, rules: Rules | None) -> list[_Schema]:
        """Lists the arrays without repeats: in any order if they are few, or else in the enum's."""
        refusal = _refusal(case, "uniqueItems", "needs items from a short `enum`")
        values: list[Any] = []
        for each in self.splitter.cases(rules or ()):
            schema = merged(each.kind, each.rules, wide=False)
            if "enum" not in schema:
                raise refusal
            for value in schema["enum"][:_MAX_VARIANTS]:
                self.splitter.check_time(each.rules[-1])
                alone = Case(each.kind, (*each.rules, each.rules[-1].demand(enum=[value])))
                if value not in values and self._scalar(alone):
                    values.append(value)
        least, most = case.counts()
        sizes = range(least, min(len(values), most or len(values)) + 1)
        for arrange in (permutations, combinations):
            every = (list(each) for size in sizes for each in arrange(values, size))
            arrays = list(islice(every, _MAX_VARIANTS + 1))
            if not arrays:
                raise _refusal(case, "uniqueItems", "leaves no value to generate")
            if len(arrays) <= _MAX_VARIANTS:
                return [{"type": "array", "enum": arrays}]
        raise refusal

    def _objects(self, case: Case) -> list[_Schema]:
        required, names = case.required(), case.names()
        naming = tuple(values_of(case.rules, "propertyNames"))
        keys = [
            merged("string", c.rules, wide=False)
            for c in self.splitter.cases(naming)
            if c.kind == "string"
        ]
        names |= dict.fromkeys(name for key in keys for name in key.get("enum", ()))
        properties: dict[str, _Result] = {}
        for name in names:
            if naming and not any(self._admits(case, key, name) for key in keys):
                properties[name] = False
                self.splitter.blamed = Rule("all", naming[0].place, "propertyNames")
            else:
                properties[name] = self.value(self.splitter.property_rules(case.rules, name))
            if name in required and properties[name] is False:
                if self.splitter.blamed is NOTHING:
                    self.splitter.blamed = next(r for r in case.rules if "required" in r.plain)
                return []
        free = self._free_properties(case, keys)
        return self._counted(case, properties, free)

    def _free_properties(self, case: Case, keys: list[_Schema]) -> _Schema:
        """Returns the keywords for the properties that the case does not name."""
        rules = case.rules
        patterns = list(
            dict.fromkeys(p for each in values_of(rules, "patternProperties") for p in each)
        )
        others = tuple(values_of(rules, "additionalProperties"))
        listed = {name for each in values_of(rules, "properties") for name in each}
        opens = patterns or others or case.counts()[0] or case.required().keys() - listed
        if values_of(rules, "closes") and not opens:  # a small model would invent properties
            return _CLOSED
        for pattern in patterns:
            self.splitter.check_time(rules[-1])
            if error := fault({"type": "string", "pattern": pattern}):
                raise _refusal(case, "patternProperties", f"fails: {error}")
        is_any_name = {"type": "string"} in keys
        wanted = (
            patterns if is_any_name else [_as_pattern(case, k) for k in keys if "enum" not in k]
        )
        kept: dict[str, _Result] = {}
        for pattern in wanted:
            # llguidance needs patterns that share no name, so of those that do, the first is kept.
            if not any(self._overlap(case, pattern, other) for other in kept):
                child = self.value(self._pattern_rules(case, pattern))
                if child is False and not is_any_name and patterns:
                    raise _refusal(case, "propertyNames", "does not go with `patternProperties`")
                key = {"type": "string", "pattern": pattern}
                overlaps = child != {} and any(self._admits(case, key, n) for n in case.names())
                self.has_overlap |= overlaps
                if self._may_overlap or not overlaps:
                    kept[pattern] = child
        rest = self.value(others) if is_any_name and len(kept) == len(patterns) else False
        return {"additionalProperties": rest} | ({"patternProperties": kept} if kept else {})

    def _pattern_rules(self, case: Case, pattern: str) -> Rules:
        """Returns every rule that may apply to a property whose name matches the pattern."""
        found: list[Rule] = []
        for rule in case.rules:
            own = rule.plain.get("patternProperties", {})
            found += [own[other] for other in own if self._overlap(case, pattern, other)]
            if pattern not in own:
                found += values_of([rule], "additionalProperties")
        return tuple(found)

    def _overlap(self, case: Case, pattern: str, other: str) -> bool:
        self.splitter.check_time(case.rules[-1])
        both = {"type": "string", "pattern": pattern, "allOf": [{"pattern": other}]}
        return pattern == other or not is_empty(both)

    def _admits(self, case: Case, key: _Schema, name: str) -> bool:
        self.splitter.check_time(case.rules[-1])
        return name in key.get("enum", [name]) and not fault(key | {"enum": [name]})

    def _counted(self, case: Case, properties: dict[str, _Result], free: _Schema) -> list[_Schema]:
        """Returns the variants of an object that have an allowed number of properties."""
        required, (least, most) = list(case.required()), case.counts()
        optional = [
            n for n, child in properties.items() if child is not False and n not in required
        ]
        is_open = any(
            child is not False
            for child in (free["additionalProperties"], *free.get("patternProperties", {}).values())
        )
        missing = max(least - len(required), 0)
        if most is not None and not is_open and most >= len(required) + len(optional):
            most = None

        def variant(present: list[str], absent: set[str], more: _Schema) -> _Schema:
            fields = {
                name: False if name in absent else child for name, child in properties.items()
            }
            if more == _CLOSED:
                fields = {name: child for name, child in fields.items() if child is not False}
            schema: _Schema = {"type": "object"}
            if fields or values_of(case.rules, "properties"):
                schema["properties"] = fields
            if required or present:
                schema["required"] = required + present
            return schema | {key: value for key, value in more.items() if value != {}}

        if not missing and most is None:
            return [variant([], set(), free)]
        room = len(optional) if most is None else most - len(required)
        self.splitter.blamed = next(
            r for r in case.rules if r.plain.keys() & {"minProperties", "maxProperties"}
        )
        if room < 0:
            return []
        variants = []
        # A grammar cannot stop a free name from being repeated, so it counts for one at most.
        if is_open and missing <= 1:
            counts = {"minProperties": least} | ({} if most is None else {"maxProperties": most})
            variants.append(variant([], set(optional), free | counts))
        elif missing > len(optional) and is_open:
            raise _refusal(case, "minProperties", "needs more properties than the schema names")
        if optional or not variants:
            choices = (
                (list(present), set(optional) - set(allowed))
                for allowed in combinations(optional, min(room, len(optional)))
                for present in combinations(allowed, missing)
            )
            chosen = list(islice(choices, _MAX_VARIANTS + 1))
            if len(chosen) > _MAX_VARIANTS or len(chosen) * room > 2 * MAX_NEXT_PROPERTIES:
                keyword = "minProperties" if missing else "maxProperties"
                raise _refusal(case, keyword, "gives too many combinations")
            if len(chosen) + len(variants) > 1:
                for name, child in properties.items():
                    properties[name] = child and self._shared(child)
            variants += [variant(present, absent, _CLOSED) for present, absent in chosen]
        return variants


def _is_untyped(case: Case) -> bool:
    has_type = values_of(case.rules, "type") or values_of(case.rules, "enum")
    return bool(values_of(case.rules, "closes")) and not has_type


def _next_properties(case: Case) -> int:
    """Returns the most optional properties that follow each other in an object."""
    runs = groupby(case.names(), case.required().__contains__)
    return max((len(list(run)) for is_required, run in runs if not is_required), default=1)


def _as_pattern(case: Case, key: _Schema) -> str:
    """Returns the pattern that says the same as the schema of an object's property names."""
    if key.keys() == {"type", "pattern"}:
        pattern = str(key["pattern"])
    elif key.keys() <= {"type", "minLength", "maxLength"}:
        pattern = f"^(?s:.{{{key.get('minLength', 0)},{key.get('maxLength', '')}}})$"
    else:
        raise _refusal(case, "propertyNames", "needs an `enum`, one `pattern` or a length")
    if error := fault({"type": "string", "pattern": pattern}):
        raise _refusal(case, "propertyNames", f"fails: {error}")
    return pattern
