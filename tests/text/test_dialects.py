"""Tool calls and reasoning in each family's way of writing them."""

import ast
import json
import random
import time

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firstword import LLM, SamplingParams
from firstword.structured.tools import read_tools
from firstword.text import dialects
from firstword.text.channels import CHANNELS
from firstword.text.parser import AnswerFormat, Parser, Thinking, whole_calls
from support.acting import ALL_MARKERS, ARGUMENTS, DEEPSEEK, MARKERS, TOOLS, save_actor, saying
from support.checkpoints import TEMPLATE

pytestmark = pytest.mark.slow

JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
XML = "".join(
    f"<parameter={key}>\n{json.dumps(value) if key == 'stops' else value}\n</parameter>\n"
    for key, value in ARGUMENTS.items()
)
GEMMA = (
    'city:~Tromsø "N"\n{a}\\~,days:3,note:~12~,pets:true,stops:[{km:1.5,name:~a,b]~},{}],unit:~7~'
)
GLM = "".join(
    f"<arg_key>{key}</arg_key><arg_value>{value if isinstance(value, str) else json.dumps(value)}"
    "</arg_value>"
    for key, value in ARGUMENTS.items()
)
PYTHON = ", ".join(f"{key}={value!r}" for key, value in ARGUMENTS.items())
BEGIN, CALL, SEP, END_CALL, END = DEEPSEEK.values()
KIMI = "<|tool_call_begin|>functions.{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
# What gives a dialect away in a template; a call with arguments; and how a second one follows.
SPOKEN = {
    "hermes": (
        "<tool_call>",
        f'<tool_call>\n{{"name": "trip", "arguments": {JSON}}}\n</tool_call>',
        '\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    ),
    "qwen xml": (
        "<tool_call><parameter=",
        f"<tool_call>\n<function=trip>\n{XML}</function>\n</tool_call>",
        "\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "llama": ('<|start_header_id|>"parameters": ', f'{{"name": "trip", "parameters": {JSON}}}', ""),
    "llama with tag": (
        '<|start_header_id|>"parameters": ',
        f'<|python_tag|>{{"name": "trip", "parameters": {JSON}}}',
        "",
    ),
    "mistral list": (
        "[TOOL_CALLS]",
        f'[TOOL_CALLS][{{"name": "trip", "arguments": {JSON}, "id": "a1b2c3d4e"}}',
        ', {"name": "now", "arguments": {}}]',
    ),
    "mistral with ids": (
        "[TOOL_CALLS][CALL_ID][ARGS]",
        f"[TOOL_CALLS]trip[CALL_ID]a1b2c3d4e[ARGS]{JSON}",
        "[TOOL_CALLS]now[CALL_ID]a1b2c3d4f[ARGS]{}",
    ),
    "mistral": ("[TOOL_CALLS][ARGS]", f"[TOOL_CALLS]trip[ARGS]{JSON}", "[TOOL_CALLS]now[ARGS]{}"),
    "gemma": (
        "<|tool_call>",
        f"<|tool_call>call:trip{{{GEMMA}}}<tool_call|>".replace("~", '<|"|>'),
        "<|tool_call>call:now{}<tool_call|>",
    ),
    "glm": (
        "<tool_call><arg_key>",
        f"<tool_call>trip{GLM}</tool_call>",
        "<tool_call>now</tool_call>",
    ),
    "granite 3": (
        "<|start_of_role|><|tool_call|>",
        f'<|tool_call|>[{{"name": "trip", "arguments": {JSON}}}',
        ', {"name": "now", "arguments": {}}]',
    ),
    "granite 3.1": (
        "<|start_of_role|><|tool_call|>",
        f'<tool_call>[{{"name": "trip", "arguments": {JSON}}}]',
        "",
    ),
    "nemotron": (
        "<TOOLCALL>",
        f'<TOOLCALL>[{{"name": "trip", "arguments": {JSON}}}',
        ', {"name": "now", "arguments": {}}]</TOOLCALL>',
    ),
    "lfm2": (
        "<|tool_call_start|>",
        f"<|tool_call_start|>[trip({PYTHON})",
        ", now()]<|tool_call_end|>",
    ),
    "olmo 3": (
        "<function_calls><|im_start|>environment",
        f"<function_calls>trip({PYTHON})",
        "\nnow()</function_calls>",
    ),
    "deepseek v3": (
        f"{BEGIN}```json",
        f"{BEGIN}{CALL}function{SEP}trip\n```json\n{JSON}\n```{END_CALL}",
        f"\n{CALL}function{SEP}now\n```json\n{{}}\n```{END_CALL}{END}",
    ),
    "deepseek v3.1": (
        BEGIN,
        f"{BEGIN}{CALL}trip{SEP}{JSON}{END_CALL}",
        f"{CALL}now{SEP}{{}}{END_CALL}{END}",
    ),
    "kimi": (
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_begin|>" + KIMI.format("trip:0", JSON),
        KIMI.format("now:1", "{}") + "<|tool_calls_section_end|>",
    ),
}
HARMONY = AnswerFormat(
    dialect=dialects.detect("<|channel|>analysis<|message|>"),
    tools=read_tools(SamplingParams(tools=TOOLS, parallel_tool_calls=False)),
    channels=CHANNELS,
)
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm. <b>{NEXT}"
TRIP = [(0, "trip", JSON)]
# An answer in Harmony, and the content and the calls that it holds after its thought.
MESSAGES = [
    (f"{THOUGHT}<|channel|>final<|message|> to=functions.now <|return|>", " to=functions.now ", []),
    (f"{THOUGHT} to=functions.trip<|channel|>commentary json<|message|>{JSON}<|call|>", "", TRIP),
    (
        f"{THOUGHT}<|channel|>commentary<|message|>Wait.{NEXT}"
        f"<|channel|>commentary to=functions.trip <|constrain|>json<|message|>{JSON}<|call|>",
        "Wait.",
        TRIP,
    ),
    (
        f"<|channel|>commentary to=assistant{THOUGHT}<|channel|>commentary<|message|>A{NEXT}"
        "<|channel|>final <|constrain|>JSON<|message|>json",
        "A\n\njson",
        [],
    ),
    (f"{THOUGHT}<|channel|>final Hello.", " Hello.", []),
    (f"{THOUGHT}<|channel|>analysis to=functions.other <|message|>{{}}", "other {}", []),
]
THINK = Thinking("<think>", "</think>")
HI = [{"role": "user", "content": "Hi"}]


def parse(name, pieces):
    tools = read_tools(SamplingParams(tools=TOOLS))
    return parse_as(AnswerFormat(THINK, False, dialects.detect(SPOKEN[name][0]), tools), pieces)


def parse_as(answer_format, pieces):
    parser = Parser(answer_format)
    for piece in pieces:
        parser.feed(piece)
    parser.end()
    calls = [(call.index, call.name, call.arguments) for call in whole_calls(parser.calls)]
    return "".join(parser.reasoning), "".join(parser.content), calls


def expected_calls(name):
    return [(0, "trip", JSON), (1, "now", "{}")][: 2 if SPOKEN[name][2] else 1]


@pytest.mark.parametrize("name", SPOKEN)
def test_a_parser_gives_the_same_however_its_input_is_cut(name):
    content = "" if name == "llama" else "I will <look>."
    text = f"<think>\nHm. <b>\n</think>\n\n{content}\n{''.join(SPOKEN[name][1:])}\n"
    for pieces in [list(text), *((text[:cut], text[cut:]) for cut in range(len(text)))]:
        assert parse(name, pieces) == ("Hm. <b>", content, expected_calls(name))


@pytest.mark.parametrize("name", SPOKEN)
@given(data=st.data())
def test_damaged_calls_are_also_read_the_same_and_leak_no_marker(name, data):
    text = "<think>a</think>b " + "".join(SPOKEN[name][1:])
    markers = [marker for marker in ALL_MARKERS if marker in text or marker in MARKERS]
    for _ in range(data.draw(st.integers(0, 3))):
        at, length = data.draw(st.integers(0, len(text))), data.draw(st.sampled_from([0, 1, 300]))
        junk = data.draw(st.sampled_from([*markers, *"'\"\\{}[](), \n", ""]))
        text = text[:at] + junk + text[at + length :]
    whole = parse(name, [text])
    assert parse(name, text) == whole
    assert not any(marker in whole[1] for marker in dialects.detect(SPOKEN[name][0]).markers)


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", '<tool_call>{"name":"now"}</tool_call>', "", [(0, "now", "{}")]),
        ("hermes", '<tool_call>{"arguments":{"a":1},"name":"now"}', "", [(0, "now", '{"a":1}')]),
        ("hermes", '<tool_call>{"name":"now","arguments":"{}"}', "", [(0, "now", "{}")]),
        ("hermes", '<tool_call>{"name":"other"}</tool_call>', '{"name":"other"}', []),
        ("hermes", "a < b <tool\n", "a < b <tool\n", []),
        (
            "lfm2",
            "<|tool_call_start|>[now( a = None ,b=[ ] )]",
            "",
            [(0, "now", '{"a": null, "b": []}')],
        ),
        ("lfm2", "<|tool_call_start|>[other(a=1)]<|tool_call_end|>", "[other(a=1)]", []),
        ("olmo 3", "<function_calls>I call none.</function_calls>", "I call none.", []),
        ("glm", "<tool_call>now is the time", "now is the time", []),
        ("nemotron", "Write <TOOLCALL> first.", "Write first.", []),
        ("llama", '{"name": "Ada", "parameters": 1}', '{"name": "Ada", "parameters": 1}', []),
        ("llama", ' {"city": "Oslo"}', ' {"city": "Oslo"}', []),
    ],
)
def test_looser_calls_and_text_that_only_looks_like_one(name, text, content, calls):
    assert parse(name, text) == ("", content, calls)


@pytest.mark.parametrize("name", [name for name in SPOKEN if name != "llama"])
def test_a_call_that_is_cut_short_is_never_content(name):
    text = SPOKEN[name][1]
    for end in range(len(dialects.detect(SPOKEN[name][0]).opener), len(text)):
        assert parse(name, [text[:end]])[1] == ""


@pytest.mark.parametrize(("text", "content", "calls"), MESSAGES)
def test_harmony_gives_the_same_however_its_input_is_cut(text, content, calls):
    for pieces in [list(text), *((text[:cut], text[cut:]) for cut in range(len(text)))]:
        assert parse_as(HARMONY, pieces) == ("Hm. <b>", content, calls)


def test_harmonys_headers_are_never_content_when_cut_short():
    text = MESSAGES[1][0].removesuffix("<|call|>")
    assert {parse_as(HARMONY, [text[:end]])[1] for end in range(len(text))} == {""}


WORDS = ["analysis", "final", "json", "to=", "{}", "a", "<|"]


@given(
    st.lists(
        st.sampled_from(
            [
                *CHANNELS.markers,
                *WORDS,
                " ",
                " to=functions.now",
            ]
        )
    )
)
def test_any_harmony_is_read_the_same_and_leaks_no_marker(parts):
    whole = parse_as(HARMONY, ["".join(parts)])
    assert parse_as(HARMONY, "".join(parts)) == whole
    assert not any(marker in whole[1] for marker in CHANNELS.markers)


TEXT = st.text("a'\"\\/,)]<\n\t\x00\x7f\xe9\u2028\U0001f600", max_size=6)
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)


@given(JSON_VALUES, st.sampled_from([repr, ascii, json.dumps]))
def test_pythonic_values_are_read_as_python_and_json_write_them(value, spell):
    [(_, _, arguments)] = parse("olmo 3", f"<function_calls>now(a={spell(value)})")[2]
    assert json.loads(arguments) == {"a": value}


@pytest.mark.filterwarnings("ignore:.*invalid escape")
def test_pythonic_escapes_mean_what_they_do_in_python():
    literal = r"'\a\b\f\v\0\101\1019\x41\d\ " + "\\\n'"
    [(_, _, arguments)] = parse("olmo 3", f"<function_calls>now(a={literal})")[2]
    assert json.loads(arguments) == {"a": ast.literal_eval(literal)}


def test_parsing_takes_linear_time():
    def seconds(count):
        text = f"<function_calls>now(a={[chr(10)] * count})</function_calls>" * 2
        start = time.process_time()
        assert len(parse("olmo 3", [text])[2]) == 2
        return time.process_time() - start

    assert seconds(8000) < 24 * seconds(1000)


@pytest.fixture(scope="module", params=[True, False], ids=["control tokens", "plain text"])
def actor(request, tmp_path_factory):
    return save_actor(tmp_path_factory.mktemp("actor"), request.param)


@pytest.fixture
def open_with(actor, tmp_path):
    def open_llm(signs, ending=""):
        path = tmp_path / "template.jinja"
        shown = "{{ (tools or [])|map(attribute='function.name')|list }}"
        path.write_text(f"{{# {signs} #}}{shown}{TEMPLATE}{ending}")
        return LLM(actor, chat_template=path)

    return open_llm


def act(llm, text, **settings):
    with saying(llm._service.tokenizer, text):
        pieces = list(llm.stream(HI, SamplingParams(**{"max_tokens": 600, "seed": 0} | settings)))
    result = pieces[-1].result
    assert "".join(pieces) == result.text
    assert "".join(piece.reasoning for piece in pieces) == result.reasoning
    assert whole_calls([call for piece in pieces for call in piece.tool_calls]) == result.tool_calls
    return result


# This actor's tokenizer takes a character of DeepSeek's markers for a space, so only the actor of
# test_families.py can say them.
SAYABLE = [name for name in SPOKEN if "deepseek" not in name]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", SAYABLE)
def test_the_grammar_accepts_the_dialect(open_with, name, choice):
    with open_with(SPOKEN[name][0] + "<think>") as llm:
        text = "<think>Hm</think>\n\n" + "".join(SPOKEN[name][1:])
        result = act(llm, text, tools=TOOLS, tool_choice=choice)
    assert [(c.index, c.name, c.arguments) for c in result.tool_calls] == expected_calls(name)
    assert (result.reasoning, result.text, result.finish_reason) == ("Hm", "", "tool_calls")


@pytest.mark.parametrize("name", SAYABLE)
def test_a_random_model_is_made_to_call(open_with, name):
    rng = random.Random(0)
    schema = {
        "type": "object",
        "properties": {
            "a": {"type": "integer", "anyOf": [{"minimum": 0, "maximum": 99}]},
            "dc:e": {"const": 1},
            "b": {"anyOf": [{"enum": ["é", "x y"]}, {"type": "null"}]},
            "c": {"type": "array", "items": {"$ref": "#/$defs/c"}, "maxItems": 2},
        },
        "allOf": [{"required": ["b"]}, {"required": ["dc:e"]}],
        "additionalProperties": False,
        "$defs": {
            "c": {
                "type": "object",
                "properties": {"d": {"type": "boolean"}},
                "additionalProperties": False,
            }
        },
    }
    tools = [*TOOLS, {"name": "pick", "parameters": schema, "strict": True}]
    params = [
        SamplingParams(tools=tools, tool_choice="pick", seed=rng.getrandbits(32), temperature=5)
        for _ in range(20)
    ]
    with open_with(SPOKEN[name][0]) as llm:
        results = llm.generate([HI] * 20, params)
    for result in results:
        [call] = result.tool_calls
        assert (call.name, result.text, result.finish_reason) == ("pick", "", "tool_calls")
        jsonschema.validate(json.loads(call.arguments), schema)
    assert len({result.tool_calls[0].arguments for result in results}) > 3


def test_tool_choice_and_parallel_calls(open_with):
    signs, first, second = SPOKEN["hermes"]
    with open_with(signs) as llm:
        result = act(llm, "No need.\n", tools=TOOLS)
        assert (result.text, result.tool_calls, result.finish_reason) == ("No need.\n", [], "stop")
        result = act(llm, "So: " + first + second, tools=TOOLS, parallel_tool_calls=False)
        assert (result.text, [call.name for call in result.tool_calls]) == ("So:", ["trip"])
        result = act(llm, first, tools=TOOLS, tool_choice="none")
        assert not result.tool_calls and "tool_call>" not in result.text
        result = act(llm, first, tools=TOOLS, max_tokens=60)
        assert result.finish_reason == "length" and JSON.startswith(result.tool_calls[0].arguments)
        # Once a call is opened, even under auto, it is a valid one.
        result = act(llm, '<tool_call>\n{"name": "nil', tools=TOOLS, parallel_tool_calls=False)
        assert [(call.name, call.arguments) for call in result.tool_calls] == [("now", "{}")]
        # With a schema, the answer is that or a call.
        assert act(llm, first, tools=TOOLS, choice=["a"]).tool_calls[0].arguments == JSON
        assert act(llm, "a", tools=TOOLS, choice=["a"]).text == "a"


@pytest.mark.parametrize(
    ("opener", "closer"),
    [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought\n", "<channel|>")],
)
def test_reasoning_is_set_apart_and_a_schema_binds_only_the_answer(open_with, opener, closer):
    for in_prompt in (False, True):
        with open_with(opener + closer, opener * in_prompt) as llm:
            thought = f"{'' if in_prompt else opener}A stop, maybe.\n{closer}"
            result = act(llm, f"{thought}\n\nYes. stop here", stop="stop")
            assert (result.reasoning, result.text) == ("A stop, maybe.", "Yes. ")
            assert result.reasoning_tokens + len("\n\nYes. stop") >= len(result.token_ids)
            result = act(llm, f"{thought}\n\nMaybe", choice=["yes", "no"])
            assert result.reasoning == "A stop, maybe." and result.text in ("yes", "no")
            # It may not end before it has answered.
            assert act(llm, thought[:-12], regex="a", max_tokens=50).finish_reason == "length"
            result = act(llm, "no", choice=["yes", "no"], reasoning_effort="none")
            assert (result.reasoning, result.text) == ("", "no")


def test_markers_within_constrained_text_are_data(open_with):
    with open_with("<think></think><tool_call>") as llm:
        value = "</think><tool_call>"
        result = act(llm, '"', schema={"const": value}, tools=TOOLS)
    assert json.loads(result.text) == value


def test_thinking_is_switched_by_request_flag_and_template_variable(actor, tmp_path):
    (tmp_path / "t").write_text("{{ enable_thinking }} {{ reasoning_effort }}.")

    def prompt(llm, **settings):
        result = llm.chat(HI, SamplingParams(max_tokens=0, **settings))
        return llm._service.tokenizer.decode(result.prompt_token_ids)

    with LLM(actor, chat_template=tmp_path / "t") as llm:
        assert prompt(llm) == " ."
    with LLM(actor, chat_template=tmp_path / "t", reasoning_effort="none") as llm:
        assert prompt(llm) == "False none."
        assert prompt(llm, reasoning_effort="high") == "True high."
        assert prompt(llm, chat_template_kwargs={"enable_thinking": True}) == "True none."


def test_a_template_without_tools_or_system_role_is_taught(actor, tmp_path):
    (tmp_path / "t").write_text(
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
    )
    calls = [{"id": i, "function": {"name": "now", "arguments": "{}"}} for i in "ab"]
    results = [{"role": "tool", "tool_call_id": i, "content": f"at {i}"} for i in "ab"]
    messages = [*HI, {"role": "assistant", "tool_calls": calls}, *results]
    with LLM(actor, chat_template=tmp_path / "t") as llm:
        ids = llm.chat(messages, SamplingParams(tools=TOOLS, max_tokens=0)).prompt_token_ids
        prompt = llm._service.tokenizer.decode(ids)
    assert '"description": "Plans."' in prompt and prompt.count('{"name": "now", "arg') == 2
    assert prompt.endswith("at a\n</tool_response>\n<tool_response>\nat b\n</tool_response>]")
