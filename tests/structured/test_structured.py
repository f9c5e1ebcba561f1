"""Schemas, patterns and grammars."""

import enum
import json
import re
import threading
from unittest import mock

import jsonschema
import pydantic
import pytest

from firstword import LLM, RequestError, SamplingParams
from firstword.structured import grammars
from firstword.structured.tightening import MAX_NEXT_PROPERTIES
from support.acting import TOOLS
from support.checkpoints import SMOL
from support.commands import assert_short_error, firstword
from support.logits import drawn_logits, engine_of

pytestmark = pytest.mark.slow


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


WORD, AGE = {"type": "string", "maxLength": 20}, {"type": "integer", "minimum": 0, "maximum": 120}
CLOSED = record(
    accepted_by_reviewer={"type": "boolean"},
    colours={"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 2, "maxItems": 3},
)
TREE = record(value=AGE, children={"type": "array", "items": {"$ref": "#"}, "maxItems": 1})
SCHEMAS = [
    record(name={"type": "string"}, age={"type": "integer"}),
    record(person=record(name=WORD, address=record(city=WORD, zip={"pattern": "^[0-9]{5}$"}))),
    CLOSED,
    TREE,
    record(a={"$ref": "#/$defs/p"}, b={"$ref": "#/$defs/p"}) | {"$defs": {"p": record(age=AGE)}},
    {"oneOf": [record(kind={"const": "cat"}, lives=AGE), record(kind={"const": "dog"}, name=WORD)]},
    record(city={"enum": ["Zürich", "東京", "Αθήνα"]}, größe={"const": "🙂 e\u0301"}),
    record(note={"anyOf": [WORD, {"type": "null"}]}, score={"type": ["number", "boolean"]}),
    {"type": "array", "prefixItems": [AGE, {"type": "string", "format": "date"}], "items": False},
    {"allOf": [record(a=AGE), record(b=WORD)]},
]


def ask(text):
    return [{"role": "user", "content": text}]


def test_sampled_answers_validate(smol):
    schemas = [schema for schema in SCHEMAS for _ in range(10)]
    results = smol.generate(
        [ask(f"Give an example in JSON of {json.dumps(s, ensure_ascii=False)}") for s in schemas],
        [
            SamplingParams(schema=schema, seed=seed, temperature=1, max_tokens=150)
            for seed, schema in enumerate(schemas)
        ],
    )
    ended = [pair for pair in zip(results, schemas, strict=True) if pair[0].finish_reason == "stop"]
    for result, schema in ended:
        jsonschema.validate(json.loads(result.text), schema)
    assert len(ended) >= 90 and len({result.text for result in results}) > 50


def test_a_pydantic_class_is_a_schema(smol):
    kinds = enum.Enum("Kind", {"cat": "cat", "dog": "dog"})

    class Pet(pydantic.BaseModel):
        kind: kinds
        age: int = pydantic.Field(ge=0, le=30)

    class Odd(pydantic.BaseModel):
        id: pydantic.UUID4
        big: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)
        by_kind: dict[kinds, bool]
        secret: pydantic.SecretStr = pydantic.Field(max_length=5)

    assert Odd.model_validate_json(smol.chat(ask("JSON."), SamplingParams(schema=Odd, seed=0)).text)

    result = smol.chat(ask("A pet, in JSON."), SamplingParams(schema=Pet, seed=0))
    assert Pet.model_validate_json(result.text) and len(json.loads(result.text)) == 2


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/[é-ü]{2}"}, r"\d{3}/[é-ü]{2}"),
        ({"choice": ['"a"\n', "über", "<|im_end|>"]}, r'"a"\n|über|<\|im_end\|>'),
        ({"grammar": 'start: "(" start ")" | /[xy]/'}, r"\(*[xy]\)*"),
        ({"grammar": '?start: "a" | "b"'}, "a|b"),
        ({"grammar": 'root ::= "n=" [0-9] ("," [0-9])?'}, r"n=\d(,\d)?"),
    ],
)
def test_other_constraints(smol, constraint, pattern):
    for result in smol.generate("Say:", SamplingParams(n=8, seed=0, temperature=3, **constraint)):
        assert re.fullmatch(pattern, result.text) and result.finish_reason == "stop"


def test_an_object_may_have_as_many_optional_properties_as_the_limit(smol):
    schema = {"properties": {f"p{i}": {"const": 1} for i in range(MAX_NEXT_PROPERTIES)}}
    [result] = smol.generate('{"p0": 1}\n', SamplingParams(schema=schema, top_k=1, max_tokens=14))
    assert result.text.lstrip("{ \n").startswith('"p')


def test_whitespace_is_bounded(smol):
    blank = {
        token: 100 for text in (" ", "\n", "\t") for token in smol._service.tokenizer.encode(text)
    }
    schema = CLOSED | {"x-guidance": {"whitespace_pattern": r"\s+"}}
    params = SamplingParams(schema=schema, logit_bias=blank, max_tokens=1000, seed=0)
    result = smol.generate("JSON:", params)[0]
    jsonschema.validate(json.loads(result.text), CLOSED)


def test_eos_rules_give_way_to_the_grammar(smol):
    for settings in ({"min_tokens": 30}, {"ignore_eos": True}, {"logit_bias": {2: 100}}):
        [result] = smol.generate("Say:", SamplingParams(regex="ab{2,3}", seed=0, **settings))
        assert result.text in ("abb", "abbb") and result.finish_reason == "stop"


def test_log_probabilities_are_the_raw_ones(smol):
    settings = {"logprobs": 3, "max_tokens": 1, "top_k": 1}
    [bound] = smol.generate("One, two,", SamplingParams(choice=["§"], **settings))[0].logprobs
    [free] = smol.generate("One, two,", SamplingParams(**settings))[0].logprobs
    assert bound.top == free.top and -50 < bound.logprob < free.logprob


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({"schema": {"$ref": "#"}}, "without end"),
        ({"schema": record(next={"$ref": "#"})}, "without end"),
        ({"schema": {"type": "array", "minItems": 1, "items": {"$ref": "#"}}}, "without end"),
        ({"schema": {"anyOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"$ref": "#"}}}}, "without"),
        ({"schema": {"type": "nonsense"}}, "nonsense"),
        ({"schema": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"schema": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"schema": {"properties": 3, "required": [[]]}}, "cannot be enforced"),
        ({"schema": {"const": float("nan")}}, "not valid JSON"),
        ({"schema": '{"const": "\\ud800"}'}, "surrogate"),
        ({"schema": "{"}, "not valid JSON"),
        ({"schema": int}, "not valid JSON"),
        ({"schema": nested(200)}, "nested"),
        ({"schema": {"description": "a" * 300_000}}, "at most"),
        ({"schema": record(a={"pattern": "^(?!-)"})}, "`pattern` at #/properties/a .*look-ahead"),
        ({"regex": "(a"}, "cannot be enforced: unclosed group"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "no grammar"}, "GBNF"),
        ({"choice": []}, "at least one"),
        ({"choice": ["a"], "regex": "a"}, "Give one"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": TOOLS, "tool_choice": "other"}, "other"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [{"name": "f", "parameters": {"$ref": "#"}}]}, "without end"),
        ({"tools": [{"name": "f", "parameters": {"not": {}}, "strict": True}]}, "`not` at #"),
        ({"reasoning_effort": "some"}, "one of"),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_a_bad_constraint_is_refused(smol, constraint, words):
    with pytest.raises(RequestError, match=words):
        smol.chat(ask("Hi"), SamplingParams(**constraint))


def test_a_tool_that_is_not_strict_is_enforced_as_far_as_it_can_be(smol):
    unique = record(a={"type": "array", "uniqueItems": True, "items": AGE, "maxItems": 1})
    tools = [
        {"name": "f", "parameters": unique},
        {"name": "g", "parameters": record(a={"$ref": "x"})},
    ]
    params = SamplingParams(tools=tools, tool_choice="required", parallel_tool_calls=False, seed=0)
    assert smol.chat(ask("Call f."), params).tool_calls
    [call] = smol.chat(ask("Call f."), SamplingParams(tools=tools, tool_choice="f")).tool_calls
    jsonschema.validate(json.loads(call.arguments), unique)


def test_the_same_alone_in_a_batch_after_preemption_and_with_drafts():
    prompts = [ask(f"Example {i}, in JSON.") for i in range(6)]
    constraints = [{"schema": schema} for schema in (CLOSED, *SCHEMAS[4:7])]
    constraints += [{"regex": "(the cat sat, ){12}"}, {"tools": TOOLS[1:], "tool_choice": "now"}]
    params = [
        SamplingParams(seed=i, temperature=i % 2, logprobs=1, max_tokens=60, **constraint)
        for i, constraint in enumerate(constraints)
    ]

    def run(batched, **options):
        with LLM(SMOL, **options) as llm, drawn_logits() as logits:
            groups = [(prompts, params)] if batched else zip(prompts, params, strict=True)
            results = [result for group in groups for result in llm.generate(*group)]
            answers = [(r.text, r.token_ids, r.logprobs, r.finish_reason) for r in results]
            return (answers, dict(logits)), results, engine_of(llm).scheduler.num_preemptions

    expected, _, _ = run(False, draft="off")
    got, _, preemptions = run(True, kv_memory="240tokens", prefix_cache=False)
    assert got == expected and preemptions
    for draft in ("lookup", SMOL):
        got, results, _ = run(False, draft=draft)
        assert got == expected
        # Nothing comes before this call for lookup to copy, but the grammar forces it.
        assert results[5].timings.accepted_tokens and results[4].timings.accepted_tokens > 10


def test_a_grammar_is_compiled_once_and_stalls_nobody(smol):
    began, may_end, compile_it = threading.Event(), threading.Event(), grammars._compile

    def slowly(*arguments):
        began.set()
        assert may_end.wait(60)
        return compile_it(*arguments)

    params = SamplingParams(regex="once")
    with mock.patch.object(grammars, "_compile", side_effect=slowly) as compiler:
        slow = threading.Thread(target=smol.generate, args=("Say:", params))
        slow.start()
        assert began.wait(60) and smol.generate("Hi", SamplingParams(max_tokens=2))
        may_end.set()
        slow.join()
        assert smol.generate("Again:", params)[0].text == "once" and compiler.call_count == 1


def test_run_takes_a_schema_file(tmp_path):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(CLOSED, indent=1), encoding="utf-16", newline="\r\n")
    jsonschema.validate(json.loads(firstword("run", SMOL, "Hi", "--schema", path).stdout), CLOSED)

    rows = [{"id": 1, "prompt": "a"}, {"id": 2, "prompt": "a", "guided_choice": ["b"]}]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
    firstword("run", SMOL, "--schema", path, "--input", tmp_path / "in", "--output", tmp_path / "o")
    first, second = (json.loads(line)["text"] for line in (tmp_path / "o").read_text().splitlines())
    jsonschema.validate(json.loads(first), CLOSED)
    assert second == "b"

    path.write_text("{'type': 'object'}")
    assert_short_error(firstword("run", SMOL, "Hi", "--schema", path), "schema.json", "valid JSON")


def test_a_pattern_that_cannot_be_compiled_costs_a_loose_tool_only_that(smol):
    schema = record(zq={"const": "A"}, x={"type": "string", "pattern": "^(?!-)a$", "maxLength": 3})
    params = SamplingParams(tools=[{"name": "f", "parameters": schema}], tool_choice="f", seed=0)
    assert json.loads(smol.chat(ask("Call f."), params).tool_calls[0].arguments)["zq"] == "A"


def test_a_call_that_was_cut_can_be_sent_back(smol):
    cut = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": '}}]}
    chat = [*ask("Hi"), cut, {"role": "tool", "content": "Try again."}]
    assert smol.chat(chat, SamplingParams(max_tokens=1)).token_ids
