"""Splits a combination of rules into cases, each of which holds only plain rules.

llguidance has no negation, which `not`, `if` and `oneOf` all need. So a case that must break a rule
is split by the ways in which a value can break it: a property is missing, a number is too large,
and so on. A way that no plain rule expresses is left out, which loses valid values and adds none.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise

from firstword.structured.patterns import pattern_excluding
from firstword.structured.rules import ANYTHING, KINDS, NOTHING, Rule, UnenforceableError
from firstword.structured.scalars import (
    fault,
    is_empty,
    kind_of,
    merged,
    values_of,
)

_MAX_CPU_S = 3
_MAX_CASES = 20_000
_MAX_WAYS = 16  # how many ways to break its negated rules a case keeps
_MAX_EXCLUDED_CHARS = 2000
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}

Rules = tuple[Rule, ...]


@dataclass(frozen=True)
class Case:
    """The values of one kind that meet some plain rules."""

    kind: str
    rules: Rules = ()
    pending: tuple[tuple[Rule, Rule], ...] = ()  # a rule to break, and the rule that asks for that

    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for names in values_of(self.rules, "required") for name in names)

    def names(self) -> dict[str, None]:
        """Returns the properties that the rules mention, in their order."""
        listed = (name for each in values_of(self.rules, "properties") for name in each)
        return dict.fromkeys(listed) | self.required()

    def counts(self) -> tuple[int, int | None]:
        """Returns the least and the most characters, items or properties."""
        least, most = (values_of(self.rules, end + _COUNTED[self.kind]) for end in ("min", "max"))
        return max(least, default=0), min(most, default=None)


def item_rules(rules: Rules, index: int | None) -> Rules:
    """Returns the rules for an array's item. An index of None is past all `prefixItems`."""
    found = []
    for rule in rules:
        prefix = rule.plain.get("prefixItems", ())
        if index is not None and index < len(prefix):
            found.append(prefix[index])
        elif "items" in rule.plain:
            found.append(rule.plain["items"])
    return tuple(found)


class Splitter:
    """Finds the cases of one schema's rules, within a limit of time.

    Its cases normally hold only valid values. With `wide` they hold all valid values and perhaps
    more, so that finding none proves that there are none.
    """

    def __init__(self) -> None:
        self.blamed = NOTHING  # the rule that last left no case
        self._known: dict[tuple[Rules, bool], tuple[list[Case], Rule] | None] = {}
        self._deadline_s = time.thread_time() + _MAX_CPU_S

    def check_time(self, rule: Rule) -> None:
        if time.thread_time() > self._deadline_s:
            reason = "is where the schema proved too complex. Simplify it"
            raise UnenforceableError(rule.keyword or "allOf", rule.place, reason)

    def cases(self, rules: Rules, wide: bool = False) -> list[Case]:
        """Returns the cases of the values that meet all the rules."""
        key = rules, wide
        if not (known := self._known.get(key)):
            self._known[key] = None  # a rule that needs itself can see that it is under way
            found = [Case(kind) for kind in KINDS]
            for rule in rules:
                found = self._meeting(found, rule, wide, ())
            found = [each for case in found for each in islice(self._settled(case), _MAX_WAYS)]
            known = self._known[key] = list(dict.fromkeys(found)), self.blamed
        found, self.blamed = known
        return found

    def property_rules(self, rules: Rules, name: str) -> Rules:
        """Returns the rules that an object's rules lay on the value of one property."""
        found = []
        for rule in rules:
            listed = rule.plain.get("properties", {})
            own = [listed[name]] if name in listed else []
            for pattern, child in rule.plain.get("patternProperties", {}).items():
                self.check_time(rule)
                if error := fault({"type": "string", "pattern": pattern}):
                    raise UnenforceableError("patternProperties", rule.place, f"fails: {error}")
                if not is_empty({"type": "string", "pattern": pattern, "enum": [name]}):
                    own.append(child)
            found += own or values_of([rule], "additionalProperties")
        return tuple(dict.fromkeys(found))

    def _meeting(self, cases: list[Case], rule: Rule, wide: bool, path: Rules) -> list[Case]:
        """Returns what is left of the cases under a rule. `path` holds the rules around it."""
        if not cases or rule in path:
            return []
        self.check_time(rule)
        path = (*path, rule)
        if rule.form == "plain":
            return [each for case in cases if (each := self._with(case, rule, wide))]
        if rule.form == "not" and wide:
            return cases
        if rule.form == "not" and rule.keyword == "if" and not any(r.unevaluated for r in path):
            # This is not put off, since a list of n conditions would then give 2**n cases.
            ways = (islice(self._breaking(case, rule.parts[0], ()), _MAX_WAYS) for case in cases)
            return [way for each in ways for way in each]
        if rule.form == "not":
            return [_breaking_later(case, rule.parts, rule) for case in cases]
        if rule.form == "all":
            if rule.unevaluated and not wide and len(cases) > 1:
                return [
                    each for case in cases for each in self._meeting([case], rule, wide, path[:-1])
                ]
            start = len(cases[0].rules)
            for part in [rule.hidden_by] if wide and rule.hidden_by else rule.parts:
                cases = self._meeting(cases, part, wide, path)
            if rule.unevaluated and not wide:
                return [_limit_unevaluated(case, start, rule.unevaluated) for case in cases]
            return cases
        return self._meeting_union(cases, rule, wide, path)

    def _meeting_union(self, cases: list[Case], rule: Rule, wide: bool, path: Rules) -> list[Case]:
        is_exclusive = rule.form == "one" and not wide
        tags = [self._tags(branch) for branch in rule.parts] if is_exclusive else []
        found: list[Case] = []
        self.blamed = rule
        for index, branch in enumerate(rule.parts):
            for case in self._meeting(cases, branch, wide, path):
                # A tag settles most pairs of objects, at a fraction of the cost of a full test.
                own = tags[index] if is_exclusive and case.kind == "object" else {}
                others = [
                    rule.parts[other]
                    for other, theirs in enumerate(tags)
                    if other != index
                    and not any(own[k].isdisjoint(theirs[k]) for k in own if k in theirs)
                ]
                found.append(_breaking_later(case, others, rule))
                self.check_time(rule)
            if len(found) > _MAX_CASES:
                raise UnenforceableError(rule.keyword, rule.place, "gives too many combinations")
        # Keywords for objects say nothing of other kinds, whose cases would multiply in vain.
        return list(dict.fromkeys(found))

    def _tags(self, rule: Rule) -> dict[str, set[object]]:
        """Returns the values of each required property that a rule limits to constants."""
        objects = self._meeting([Case("object")], rule, True, ())
        tags = {}
        for name in objects[0].required() if len(objects) == 1 else ():
            cases = self.cases(self.property_rules(objects[0].rules, name), True)
            enums = [merged(case.kind, case.rules, wide=True).get("enum") for case in cases]
            if None not in enums:
                tags[name] = {value for each in enums for value in each or ()}
        return tags

    def _with(self, case: Case, rule: Rule, wide: bool) -> Case | None:
        """Adds a plain rule to a case, or returns None if that clearly leaves no value."""
        types = rule.plain.get("type", KINDS)
        if case.kind not in types and not (case.kind == "number" and "integer" in types):
            self.blamed = rule
            return None
        if rule in case.rules:
            return case
        self.check_time(rule)
        case = replace(case, rules=(*case.rules, rule))
        if case.kind in ("object", "array"):
            least, most = case.counts()
            fails = "enum" in rule.plain or (most is not None and least > most)
        else:
            fails = is_empty(merged(case.kind, case.rules, wide=True))
        if fails:
            self.blamed = rule
            return None
        needed: Iterator[Rules] = iter(())
        if case.kind == "object" and len(case.rules) > 1:
            needed = (self.property_rules(case.rules, name) for name in case.required())
        elif case.kind == "array" and least:
            needed = iter([item_rules(case.rules, 0)])
        for rules in needed:
            is_under_way = self._known.get((rules, wide), ()) is None
            if not is_under_way and not self.cases(rules, wide):
                self.blamed = rule if self.blamed is NOTHING else self.blamed
                return None
        return case

    def _settled(self, case: Case) -> Iterator[Case]:
        """Yields the parts of a case that break all its pending rules."""
        for index, (rule, asker) in enumerate(case.pending):
            if self._may_meet(case, rule):
                rest, found = replace(case, pending=case.pending[index + 1 :]), False
                for way in self._breaking(rest, rule, ()):
                    for each in self._settled(way):
                        found = True
                        yield each
                if not found:
                    self.blamed = asker
                return
        yield replace(case, pending=())

    def _may_meet(self, case: Case, rule: Rule) -> bool:
        return bool(self._meeting([Case(case.kind, case.rules)], rule, True, ()))

    def _breaking(self, case: Case, rule: Rule, path: Rules) -> Iterator[Case]:
        """Yields parts of a case that break a rule, once their own pending rules are settled."""
        if rule in path:
            return
        path = (*path, rule)
        if not self._may_meet(case, rule):
            yield case
        elif rule.form == "not":
            yield from self._meeting([case], rule.parts[0], False, ())
        elif rule.form == "all":
            for part in [rule.hidden_by] if rule.hidden_by else rule.parts:
                yield from self._breaking(case, part, path)
        elif rule.form != "plain":
            yield _breaking_later(case, rule.parts, rule)
        elif case.kind == "object":
            yield from self._breaking_object(case, rule)
        else:
            yield from self._taking(case, self._ways(case, rule))

    def _taking(self, case: Case, ways: Iterator[Rule]) -> Iterator[Case]:
        return filter(None, (self._with(case, way, False) for way in ways))

    def _breaking_object(self, case: Case, rule: Rule) -> Iterator[Case]:
        names, required = case.names(), rule.plain.get("required", [])

        def wrong(name: str) -> Iterator[Rule]:
            for child in self.property_rules((rule,), name):
                yield rule.demand(required=[name], properties={name: child.opposite})

        # Two ways cost so little that they are enough: leaving out a property that the case never
        # mentions, and writing one whose value tells the two apart.
        if foreign := [name for name in required if name not in names]:
            ways = [rule.demand(properties={foreign[0]: NOTHING})]
        elif tag := next((name for name in names if self._tells_apart(case, rule, name)), None):
            ways = [rule.demand(required=[tag])]
        else:
            ways = [rule.demand(properties={name: NOTHING}) for name in required]
            ways += [*(way for name in names for way in wrong(name)), *_miscounts(case, rule)]
        found = list(islice(self._taking(case, iter(ways)), _MAX_WAYS))
        # The last resort is to add a property only in order to give it a wrong value.
        others = (name for name in rule.plain.get("properties", ()) if name not in names)
        yield from found or islice(self._taking(case, (w for n in others for w in wrong(n))), 1)

    def _tells_apart(self, case: Case, rule: Rule, name: str) -> bool:
        """Returns whether the case and the rule each allow a property, but with no common value."""
        ours, theirs = self.property_rules(case.rules, name), self.property_rules((rule,), name)
        is_possible = theirs and self.cases(ours, True) and self.cases(theirs, True)
        return bool(is_possible) and not self.cases(ours + theirs, True)

    def _ways(self, case: Case, rule: Rule) -> Iterator[Rule]:
        """Yields plain rules, each of which makes an array or a scalar break the given one."""
        if case.kind == "array":
            yield from _miscounts(case, rule)
            for index in range(max(len(rule.plain.get("prefixItems", ())), 1)):
                for child in item_rules((rule,), index):
                    prefix = [*[ANYTHING] * index, child.opposite]
                    yield rule.demand(minItems=index + 1, prefixItems=prefix)
            if "contains" in rule.plain and rule.plain.get("minContains", 1):
                yield rule.demand(items=rule.plain["contains"].opposite)
            return
        every = {"boolean": [True, False], "null": [None]}.get(case.kind)
        if values := merged(case.kind, case.rules, wide=True).get("enum", every):
            alone = ((v, Case(case.kind, (rule.demand(enum=[v]),))) for v in values)
            yield rule.demand(enum=[v for v, each in alone if not self._may_meet(each, rule)])
            return
        excluded = [value for value in rule.plain.get("enum", ()) if kind_of(value) == case.kind]
        if case.kind == "string":
            yield from _miscounts(case, rule)
            if excluded and sum(map(len, excluded)) <= _MAX_EXCLUDED_CHARS:
                yield rule.demand(pattern=pattern_excluding(excluded))
            return
        for bound, opposite in _OPPOSITE_BOUNDS.items():
            if bound in rule.plain:
                yield rule.demand(**{opposite: rule.plain[bound]})
        if excluded:
            yield rule.demand(exclusiveMaximum=min(excluded))
            yield rule.demand(exclusiveMinimum=max(excluded))
            for below, above in pairwise(sorted(excluded)):
                yield rule.demand(exclusiveMinimum=below, exclusiveMaximum=above)


def _breaking_later(case: Case, rules: Sequence[Rule], asker: Rule) -> Case:
    """Notes rules to break. That is cheapest at the end, when most is known about the case."""
    return replace(case, pending=(*case.pending, *((rule, asker) for rule in rules)))


def _miscounts(case: Case, rule: Rule) -> Iterator[Rule]:
    """Yields the rules for having fewer or more characters, items or properties than allowed."""
    unit = _COUNTED[case.kind]
    if least := rule.plain.get(f"min{unit}"):
        yield rule.demand(**{f"max{unit}": least - 1})
    if (most := rule.plain.get(f"max{unit}")) is not None:
        yield rule.demand(**{f"min{unit}": most + 1})


def _limit_unevaluated(case: Case, start: int, others: Rule) -> Case:
    """Applies `others` to the properties that no rule of the case from `start` on describes."""
    rules = [rule for rule in case.rules[start:] if rule.keyword not in ("enum", "const")]
    if case.kind != "object" or values_of(rules, "additionalProperties"):
        return case
    described = {
        key: {name: ANYTHING for each in values_of(rules, key) for name in each}
        for key in ("properties", "patternProperties")
    }
    return replace(
        case, rules=(*case.rules, others.demand(**described, additionalProperties=others))
    )
