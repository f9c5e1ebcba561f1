"""The grammar of tools prevents invalid calls, and leaves valid answers as they are."""

import itertools
import json

import jsonschema
import pytest
import tokenizers

from firstword import LLM, RequestError, SamplingParams
from support.acting import ALL_MARKERS, save_byte_actor, saying
from support.checkpoints import TEMPLATE
from support.tool_tasks import FILES, TEXT, WHOLE, fields, many, tool

pytestmark = pytest.mark.slow

EOS = 2
HI = [{"role": "user", "content": "Hi"}]


def hermes(name, pairs):
    inner = ", ".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in pairs)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{{inner}}}}}\n</tool_call>'


def xml(name, pairs):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def glm(name, pairs):
    inner = "".join(f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in pairs)
    return f"<tool_call>{name}{inner}</tool_call>"


def gemma(name, pairs):
    inner = ",".join(f"{key}:{json.dumps(value)}" for key, value in pairs).replace('"', '<|"|>')
    return f"<|tool_call>call:{name}{{{inner}}}<tool_call|>"


def python(name, pairs):
    inner = ", ".join(f"{key}={value!r}" for key, value in pairs)
    return f"<|tool_call_start|>[{name}({inner})]<|tool_call_end|>"


def mistral(name, pairs):
    inner = ", ".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in pairs)
    return f"[TOOL_CALLS]{name}[ARGS]{{{inner}}}"


SIGNS = {  # what gives each dialect away in a template
    hermes: "<tool_call> <think>",
    xml: "<tool_call><parameter= <think>",
    glm: "<tool_call><arg_key>",
    gemma: "<|tool_call> <|channel>",
    python: "<|tool_call_start|>",
    mistral: "[TOOL_CALLS][ARGS]",
    "smollm3": "<tool_call> <think> SmolLM",
    "llama": '<|start_header_id|>"parameters": ',
}
WRITERS = [hermes, xml, glm, gemma, python, mistral]
LINES = {"path": "a.py", "start_line": 1, "end_line": 9}


def open_llm(actor, signs):
    shown = "{{ (tools or [])|map(attribute='function.name')|list }}"
    (actor / "given.jinja").write_text(f"{{# {signs} #}}{shown}{TEMPLATE}")
    return LLM(actor, chat_template=actor / "given.jinja", threads=1)


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    actor, opened = save_byte_actor(tmp_path_factory.mktemp("actor"), ALL_MARKERS), {}

    def speaker(dialect):
        if dialect not in opened:
            opened[dialect] = open_llm(actor, SIGNS[dialect])
        return opened[dialect]

    yield speaker
    for llm in opened.values():
        llm.close()


def act(llm, text, tools=FILES, **settings):
    """Returns the result, its calls, and whether the model could say exactly what it wanted."""
    with saying(llm._service.tokenizer, text) as script:
        params = SamplingParams(**{"tools": tools, "max_tokens": 400, "temperature": 0} | settings)
        result = llm.chat(HI, params)
    assert result.finish_reason != "length"
    calls = [(call.name, json.loads(call.arguments)) for call in result.tool_calls]
    return result, calls, result.token_ids in (script, [*script, EOS])


@pytest.mark.parametrize("write", WRITERS)
def test_arguments_come_in_any_order(speaker, write):
    for pairs in itertools.permutations(LINES.items()):
        _, calls, is_unchanged = act(speaker(write), write("read_file", pairs))
        assert is_unchanged and calls == [("read_file", LINES)]


@pytest.mark.parametrize("write", WRITERS)
def test_each_argument_comes_once_and_the_required_ones_all_come(speaker, write):
    small = {"enum": [1, 2]}
    tools = [tool("f", "", "b", a=small, b=small, c=small)]
    for pairs in [("a", 1)], [("b", 1), ("b", 2)], [("b", 1), ("d", 1)], [("b", 3)]:
        result, [(_, arguments), *_], is_unchanged = act(
            speaker(write), write("f", pairs), tools, parallel_tool_calls=False
        )
        jsonschema.validate(arguments, tools[0]["function"]["parameters"])
        assert not is_unchanged and arguments.keys() <= set("abc")
        assert result.tool_calls[0].arguments.count(":") == len(arguments)


@pytest.mark.parametrize("write", WRITERS)
def test_a_schema_may_allow_other_arguments(speaker, write):
    [declared] = tools = [tool("f", "", "path", path=WHOLE)]
    declared["function"]["parameters"]["additionalProperties"] = TEXT
    pairs = {"pat": "x", "path": 1, "paths": "y"}
    assert act(speaker(write), write("f", pairs.items()), tools)[1:] == ([("f", pairs)], True)


@pytest.mark.parametrize("write", WRITERS)
def test_text_may_come_before_between_and_after_calls(speaker, write):
    call = write("read_file", LINES.items())
    result, calls, is_unchanged = act(speaker(write), f"First:\n{call}\nAnd {call} Done.")
    assert is_unchanged and calls == [("read_file", LINES)] * 2
    assert (result.text, result.finish_reason) == ("First:\nAnd\nDone.", "tool_calls")


@pytest.mark.parametrize("write", WRITERS)
def test_a_required_answer_ends_where_its_calls_do(speaker, write):
    call = write("read_file", LINES.items())
    result, calls, _ = act(speaker(write), f"{call}\n{call}\nDone.", tool_choice="required")
    assert (result.text, calls) == ("", [("read_file", LINES)] * 2)


@pytest.mark.parametrize(
    "spelled",
    [
        '{"name":"f","arguments":{"z":[{"y":1,"x":"a"}],"s":"\\u00e9\\ud83d\\ude00\\/"}}',
        '{"arguments": {"s": "é😀/", "z": [{"y": 1, "x": "a"}]}, "name": "f"}',
        json.dumps({"name": "f", "arguments": {"z": [{"y": 1, "x": "a"}], "s": "é😀/"}}, indent=4),
    ],
)
def test_json_may_be_spelled_in_any_way(speaker, spelled):
    tools = [*FILES, tool("f", "", s=TEXT | {"maxLength": 3}, z=many(fields(x=TEXT, y=WHOLE)))]
    _, calls, is_unchanged = act(speaker(hermes), f"<tool_call>{spelled}</tool_call>", tools)
    assert is_unchanged and calls == [("f", {"s": "é😀/", "z": [{"x": "a", "y": 1}]})]


def test_numbers_keep_their_spelling_and_their_bounds(speaker):
    tools = [tool("f", "", "x", x={"type": "number", "exclusiveMinimum": 0, "maximum": 1.25})]
    for text in "1.2", "0.50", "1e-4", "1.25", "0", "1.3", "-1":
        call = hermes("f", [("x", 7)]).replace("7", text)
        _, [(_, got)], is_unchanged = act(speaker(hermes), call, tools, parallel_tool_calls=False)
        assert 0 < got["x"] <= 1.25 and is_unchanged == (0 < float(text) <= 1.25)


def test_more_arguments_than_a_rule_has_bits(speaker):
    tools = [tool("f", "", "p99", **{f"p{i}": WHOLE for i in range(600)})]
    pairs = {"p599": 1, "p99": 2, "p0": 3}
    assert act(speaker(hermes), hermes("f", pairs.items()), tools)[1:] == ([("f", pairs)], True)


def test_only_a_pattern_that_cannot_be_enforced_is_passed_over(speaker):
    bounded = WHOLE | {"minimum": 50, "maximum": 60}
    tools = [tool("f", "", "a n", a=TEXT | {"pattern": "^(?!x)"}, n=bounded)]
    [(_, arguments)] = act(
        speaker(hermes), hermes("f", [("a", "x"), ("n", 2)]), tools, parallel_tool_calls=False
    )[1]
    assert arguments["a"] == "x" and 50 <= arguments["n"] <= 60


@pytest.mark.parametrize(
    ("dialect", "write", "opener"),
    [(xml, xml, "<think>"), (gemma, gemma, "<|channel>thought\n"), ("smollm3", hermes, "<think>")],
)
def test_a_call_may_end_a_thought(speaker, dialect, write, opener):
    call = write("read_file", LINES.items())
    mention = f"I need {call.partition('>')[0]}> here."
    for choice in ("auto", "required"):
        text = f"{opener}{mention}\n{call}"
        result, calls, is_unchanged = act(speaker(dialect), text, tool_choice=choice)
        assert is_unchanged and calls == [("read_file", LINES)]
        assert (result.reasoning, result.text) == (mention, "")
    text = opener + write("read_file", [("end_line", 1)])
    tools = [tool("read_file", "", "ok", ok={"const": 1}, end_line={"const": 1})]
    assert act(speaker(dialect), text, tools, parallel_tool_calls=False)[1][0][1]["ok"] == 1


def test_other_families_may_draft_a_call_in_their_thought(speaker):
    call = hermes("read_file", LINES.items())
    result, calls, _ = act(speaker(hermes), f"<think>{call}</think>No.")
    assert (result.reasoning, result.text, calls) == (call, "No.", [])


def test_a_call_may_start_at_its_function(speaker):
    bare = xml("read_file", LINES.items()).removeprefix("<tool_call>\n")
    text = f"Not <function=other>, but\n{bare.removesuffix('</tool_call>')}{bare}"
    result, calls, is_unchanged = act(speaker(xml), text)
    assert is_unchanged and calls == [("read_file", LINES)] * 2
    assert result.text == "Not <function=other>, but"


def test_a_call_without_llamas_tag_is_enforced(speaker):
    tools = [tool("f", "", "n", n={"const": 7})]
    assert act(speaker("llama"), '{"name": "f", "parameters": {"n": 1}}', tools)[1] == [
        ("f", {"n": 7})
    ]


@pytest.mark.parametrize("tools", [FILES, ()])
def test_a_late_thought_channel_is_no_content(speaker, tools):
    result, _, _ = act(speaker(gemma), "Hello.<|channel>thought\n<channel|>", tools)
    assert (result.text, result.reasoning) == ("Hello.", "")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_token_may_run_on_past_a_marker(tmp_path, choice):
    """Where markers are plain text, Qwen's vocabulary joins their last sign to a line break."""
    actor = save_byte_actor(tmp_path)
    tokenizer = tokenizers.Tokenizer.from_file(str(actor / "tokenizer.json"))
    tokenizer.add_tokens([">\n", ">!", "><"])
    tokenizer.save(str(actor / "tokenizer.json"))
    call = hermes("read_file", LINES.items())
    with open_llm(actor, SIGNS[hermes]) as llm:
        text = f"<think>Hm</think>\n{call}{call}\n{call}"
        assert act(llm, text, tool_choice=choice)[1:] == ([("read_file", LINES)] * 3, True)
        settings = {"tool_choice": choice, "parallel_tool_calls": False, "max_tokens": 12}
        with saying(llm._service.tokenizer, "<tool_call>!") as script:
            result = llm.chat(HI, SamplingParams(tools=FILES, **settings))
        assert script[-1] not in result.token_ids  # the sign after the marker starts no call


@pytest.mark.parametrize("write", [xml, glm, gemma])
def test_a_strict_tools_unescaped_strings_are_enforced(speaker, write):
    parameters = fields(
        "a b c",
        a=TEXT | {"pattern": "^[a-c]{2}$"},
        b=TEXT | {"maxLength": 3},
        c=TEXT | {"format": "date"},
    )
    tools = [{"name": "f", "parameters": parameters, "strict": True}]
    good = {"a": "ab", "b": "x\ny", "c": "2024-02-29"} | ({"b": "x y"} if write is gemma else {})
    assert act(speaker(write), write("f", good.items()), tools)[1:] == ([("f", good)], True)
    for bad in {"a": "abz"}, {"b": "long"}, {"c": "today"}:
        text = write("f", (good | bad).items())
        [(_, arguments)] = act(speaker(write), text, tools, tool_choice="f")[1]
        jsonschema.validate(arguments, parameters, format_checker=jsonschema.FormatChecker())
    parameters["properties"]["c"] = TEXT | {"format": "ipv6"}
    with pytest.raises(RequestError, match="format cannot be enforced"):
        act(speaker(write), "", tools)


def test_a_call_in_a_thought_is_not_served_twice(speaker):
    call = xml("read_file", LINES.items())
    result, calls, _ = act(speaker(xml), f"<think>Like {call} that.</think>{call}")
    assert (result.text, calls) == ("", [("read_file", LINES)])


def test_an_empty_value_leaves_the_next_argument_alone(speaker):
    [declared] = tools = [tool("f", "", a=TEXT)]
    declared["function"]["parameters"]["additionalProperties"] = TEXT
    text = xml("f", [("a", ""), ("b", 12)]).replace("\n\n", "\n")
    assert act(speaker(xml), text, tools)[1:] == ([("f", {"a": "", "b": "12"})], True)


@pytest.mark.parametrize("start", ['{"name":', '{"type": "function", "name": ', '{ "name" : '])
def test_no_untagged_call_breaks_a_strict_schema(speaker, start):
    tools = [{"name": "f", "parameters": fields("n", n={"const": 7}), "strict": True}]
    _, calls, _ = act(speaker("llama"), start + '"f", "parameters": {"n": 1}}', tools)
    assert calls == ([] if start.startswith("{ ") else [("f", {"n": 7})])


def test_a_large_exponent_is_kept(speaker):
    tools = [tool("f", "", x={"type": "number", "minimum": 0})]
    text = hermes("f", [("x", 7)]).replace("7", "1e3")
    assert act(speaker(hermes), text, tools)[1:] == ([("f", {"x": 1000})], True)
