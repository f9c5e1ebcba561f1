"""What the grammar of a schema allows, checked against `jsonschema` and without a model."""

import json
import random
import re

import pytest

from firstword import RequestError
from firstword.structured import cases
from firstword.structured.loosening import loosened
from firstword.structured.schema import prepared
from support.random_schemas import VALUES, random_schema
from support.walks import allows, compiled, enforced, violation, walk

INT, TEXT = {"type": "integer"}, {"type": "string"}
ABC = {"type": "object", "properties": {"a": INT, "b": INT, "c": INT}}
A, B, AB = {"a": 1}, {"b": 1}, {"a": 1, "b": 1}
DRAFT_3, DRAFT_4 = ({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (3, 4))
SET = {"type": "array", "uniqueItems": True}
LOOK_AHEAD = TEXT | {"pattern": "^(?!-)"}


def needs(*names):
    return {"required": list(names)}


def holding(**properties):
    return {"type": "object", "properties": properties}


def short(value):
    return json.dumps(value, default=str)[:70]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (ABC | {"oneOf": [needs("a"), needs("b")]}, [A, B], [{}, AB]),
        ({"oneOf": [INT | {"maximum": 5}, INT | {"minimum": 3}]}, [2, 6], [3, 5]),
        ({"oneOf": [TEXT, {"enum": ["ab", 1]}]}, ["", "a", "abc", "b", 1], ["ab"]),
        ({"oneOf": [TEXT | {"pattern": "^a"}, TEXT | {"pattern": "^b"}]}, ["ax", "bx"], ["c"]),
        ({"oneOf": [holding(a={"const": 1}), holding(a={"const": 2})]}, [A, {"a": 2}], [{}]),
        ({"oneOf": [{"type": "array", "items": x} for x in (INT, TEXT)]}, [[1], ["a"]], [[]]),
        (ABC | {"not": needs("a", "b")}, [{}, A, B], [AB]),
        (ABC | {"dependencies": {"a": ["b"]}}, [{}, B, AB], [A]),
        (ABC | {"dependentSchemas": {"a": {"not": needs("b")}}}, [A, B], [AB]),
        (
            ABC | {"if": {"properties": {"a": {"const": 1}}}, "then": needs("b")},
            [AB, {"a": 2}],
            [A],
        ),
        (ABC | {"minProperties": 2}, [AB, {"b": 1, "c": 1}], [A, b'{"x":1,"x":1}']),
        (ABC | {"additionalProperties": True}, [{"x": "\n"}], [rb'{"\u0061":""}']),
        (ABC | {"maxProperties": 1}, [{}, B], [AB]),
        (
            {"allOf": [holding(a=INT), holding(b=INT)], "unevaluatedProperties": False},
            [AB],
            [{"x": 1}],
        ),
        ({"propertyNames": {"pattern": "^a"}, "additionalProperties": INT}, [A], [B, {"a": ""}]),
        ({"patternProperties": {"^a": INT, "b$": {"minimum": 2}}}, [{"ab": 2}], [{"ab": 1}]),
        (SET | {"items": {"enum": [1, 2, "a"]}}, [[], ["a", 1, 2]], [[1, 1]]),
        (SET | {"items": {"enum": list(range(8))}}, [[0, 3, 7]], [[3, 3]]),
        ({"type": "array", "contains": INT}, [[1, "a"]], [[], ["a"]]),
        (TEXT | {"format": "date"}, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29"]),
        (TEXT | {"format": "date-time"}, ["0999-12-31T23:59:59Z"], ["0000-01-01T00:00:00Z"]),
        (TEXT | {"format": "uri-reference"}, ["../a?b#c", "https://a.b/c"], ["a b", "%"]),
        (TEXT | {"pattern": r"^[\w-.[]+\<{.$"}, ["a-.[<{x"], ["a<{\r"]),
        ({"type": "number", "exclusiveMaximum": 1}, [0.999999], [b"0.99999999999999999999"]),
        ({"exclusiveMinimum": 1, "exclusiveMaximum": 1.25}, [1.2, 1.01], [1, 1.25]),
        (DRAFT_4 | INT | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        (DRAFT_4 | {"items": [INT], "additionalItems": False}, [[1]], [["a"], [1, 1]]),
        (DRAFT_3 | holding(a=INT | {"required": True, "divisibleBy": 2}), [{"a": 2}], [{}, A]),
        (
            {"$id": "urn:x", "items": {"$ref": "#n"}, "$defs": {"n": INT | {"$anchor": "n"}}},
            [[1]],
            [[""]],
        ),
        (
            {"properties": {"a": {"$ref": "#"}}, "patternProperties": {".": {"$ref": "#"}}},
            [{"a": {}}],
            [],
        ),
        # Each of these has keywords that forbid nothing there, and so must not be refused.
        (TEXT | {"format": "lowercase", "pattern": "^[a-z]+$"}, ["ab"], ["A"]),
        ({"type": "array", "uniqueItems": False, "minContains": 2}, [[1, 1]], []),
        (SET | {"maxItems": 1}, [[1]], [[1, 1]]),
        (INT | {"uniqueItems": True, "pattern": "(?=a)", "deprecated": True}, [1], [""]),
        (ABC | {"propertyNames": TEXT, "dependencies": {}, "minProperties": 0}, [{}, AB], []),
        (ABC | {"not": False, "if": LOOK_AHEAD, "unevaluatedItems": True}, [AB], []),
        (ABC | {"else": False, "maxProperties": 3, "$defs": {"x": {"$ref": "y"}}}, [AB], []),
    ],
    ids=short,
)
def test_a_keyword_is_enforced(schema, valid, invalid):
    matcher = enforced(schema)
    assert [value for value in valid + invalid if allows(matcher, value)] == valid


@pytest.mark.parametrize("seed", range(2))
def test_no_output_breaks_an_accepted_schema(seed):
    rng, accepted = random.Random(seed), 0
    for schema in [random_schema(rng) for _ in range(40)]:
        try:
            matcher = enforced(schema)
        except RequestError as error:
            assert re.search("`.+` at #", str(error))
            continue
        accepted += 1
        for text in filter(None, (walk(matcher, rng, 200) for _ in range(5))):
            assert not violation(schema, text), (schema, text)
    assert accepted > 25


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("pattern", LOOK_AHEAD),
        ("patternProperties", {"patternProperties": {"(?=a)": INT}}),
        ("propertyNames", {"propertyNames": LOOK_AHEAD}),
        ("uniqueItems", SET | {"items": TEXT}),
        ("minProperties", {"type": "object", "minProperties": 2}),
        ("not", TEXT | {"not": {"pattern": "a"}}),
        ("oneOf", {"oneOf": [INT, INT]}),
        ("multipleOf", {"multipleOf": 1e-20}),
        ("const", {"const": 2**53 + 1}),
        ("enum", {"enum": ["a", "b" * 9000]}),
        ("$ref", {"$ref": "other.json"}),
        ("$dynamicRef", {"$dynamicRef": "#a"}),
        ("type", {"type": "float"}),
        ("items", {"items": 3}),
        ("properties", holding(**{f"p{i}": True for i in range(2001)})),
    ],
    ids=short,
)
def test_a_refusal_names_the_keyword_and_its_place(keyword, schema):
    with pytest.raises(RequestError, match=re.escape(f"`{keyword}` at #/properties/a~1b ")):
        enforced(holding(**{"a/b": schema}) | needs("a/b"))


def test_a_large_tagged_union_is_accepted():
    branches = [holding(a={"const": i}, b=INT) | needs("a") for i in range(200)]
    assert allows(enforced({"oneOf": branches}), {"a": 199})


def test_rewriting_is_given_up_in_time(monkeypatch):
    monkeypatch.setattr(cases, "_MAX_CPU_S", 0.05)
    levels = {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(60)}
    with pytest.raises(RequestError, match="too complex"):
        enforced({"$ref": "#/$defs/0", "$defs": levels | {"60": INT}})


def test_a_loose_schema_loses_only_what_cannot_be_enforced():
    kept = {"n": INT | {"minimum": 50, "maximum": 60}, "r": {"$ref": "#/parts/x"}}
    given = holding(**kept, s=LOOK_AHEAD | {"maxLength": 3}, u=SET, o={"$ref": "other.json"})
    given["parts"] = {"x": INT | {"minimum": 0, "maximum": 2**63}}
    expected = holding(**kept, s=TEXT | {"maxLength": 3}, u={"type": "array"}, o={})
    expected["parts"] = {"x": INT | {"minimum": 0}}
    assert loosened(prepared(given, "tools", closed=False)) == expected == loosened(expected)


def test_a_loose_schema_allows_every_valid_value():
    rng = random.Random(0)
    for schema in [random_schema(rng) for _ in range(100)]:
        if valid := [value for value in VALUES if not violation(schema, json.dumps(value))]:
            matcher = compiled(loosened(schema), lenient=True)
            assert all(allows(matcher, value) for value in valid), schema
