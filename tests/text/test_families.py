"""Whole conversations with tools, under short templates that have each family's habits.

`benchmarks/dialects.py` does the same with the real templates.
"""

import json

import jsonschema
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from firstword import LLM, SamplingParams
from support.acting import ALL_MARKERS, ARGUMENTS, DEEPSEEK, TOOLS, save_byte_actor, saying

pytestmark = pytest.mark.slow

EOS = 2
HI = {"role": "user", "content": "Hi"}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALLS = [("trip", ARGUMENTS), ("now", {})]
LISTED = "{{ tools|tojson if tools else '' }}"


def chatml(calls="", before=LISTED, thought="", ending=""):
    """Makes a template from its pieces. `calls` spells the calls of the message `m`."""
    return (
        f"{before}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}:{thought}"
        f"{{{{ m.content }}}}{{% if m.tool_calls %}}{calls}{{% endif %}};{{% endfor %}}"
        f"<|im_start|>assistant:{ending}"
    )


def each(call, between=""):
    return (
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{{{ '' if loop.last else {between!r} }}}}{{% endfor %}}"
    )


def pairs(pair, between=""):
    return (
        f"{{% for k, v in f.arguments.items() %}}{pair}"
        f"{{{{ '' if loop.last else {between!r} }}}}{{% endfor %}}"
    )


def deepseek(call, between=""):
    call = DEEPSEEK["call begin"] + call.replace("~", DEEPSEEK["sep"]) + DEEPSEEK["call end"]
    return chatml(DEEPSEEK["calls begin"] + each(call, between) + DEEPSEEK["calls end"], before="")


def glm(gap):
    pair = f"<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>{RAW}</arg_value>{gap}"
    return chatml(each(f"<tool_call>{{{{ f.name }}}}{gap}{pairs(pair)}</tool_call>", gap))


RAW = "{{ v if v is string else v|tojson }}"
XML = "<tool_call>\n<function={{ f.name }}>\n"
XML += pairs(f"<parameter={{{{ k }}}}>\n{RAW}\n</parameter>\n") + "</function>\n</tool_call>"
PYTHON = "{{ f.name }}(" + pairs("{{ k }}={{ v|pprint }}", ", ") + ")"
# Each of these writes calls.
WRITERS = {
    "nemotron 3": chatml(each(XML + "\n")),
    "lfm3": chatml(each(XML, "\n\n")),
    "glm 4.5": glm("\n"),
    "glm 4.7": glm(""),
    "nemotron 2": chatml(
        "<TOOLCALL>{{ m.tool_calls|map(attribute='function')|list|tojson }}</TOOLCALL>"
    ),
    "lfm2.5": chatml(f"<|tool_call_start|>[{each(PYTHON, ', ')}]<|tool_call_end|>"),
    "olmo 3": chatml(
        "<function_calls>" + each(PYTHON.replace("pprint", "tojson"), "\n") + "</function_calls>",
        before=LISTED + "{# <|im_start|>environment #}",
    ),
    "deepseek v3": deepseek(
        "{{ c.type }}~{{ f.name }}\n```json\n{{ f.arguments + '' }}\n```", "\n"
    ),
    "deepseek v3.1": deepseek("{{ f.name }}~{{ f.arguments + '' }}"),
    "kimi": chatml(
        "<|tool_calls_section_begin|>"
        + each(
            "<|tool_call_begin|>{{ c.id }}"
            "<|tool_call_argument_begin|>{{ f.arguments|tojson }}<|tool_call_end|>"
        )
        + "<|tool_calls_section_end|>"
    ),
}
GRANITE = chatml(before=LISTED + "{# <|start_of_role|> <|tool_call|> #}")
# Each of these leaves calls out. The second text is how its model writes a call to `now`.
SILENT = {
    "granite 3": (GRANITE, '<|tool_call|>[{"name": "now", "arguments": {"a": "<think>"}}]'),
    "lfm2": (
        chatml(before="List of tools: " + LISTED),
        '<|tool_call_start|>[now(a="<think>")]<|tool_call_end|>',
    ),
    "olmo 3 think": (
        chatml(before="{{ messages[0].functions }}{# <function_calls> <|im_start|>environment #}"),
        '<function_calls>now(a="<think>")</function_calls>',
    ),
    "deepseek v3": (
        chatml(before=f"{{# {DEEPSEEK['calls begin']} ```json #}}"),
        (
            "{calls begin}{call begin}function{sep}now\n```json\n"
            '{{"a": "<think>"}}\n```{call end}{calls end}'
        ).format(**DEEPSEEK),
    ),
}
HARMONY = (
    "Reasoning: {{ reasoning_effort }}{% for t in tools or [] %}"
    "{% for p in t.function.parameters.properties.values() if p.enum and p.default is defined %}"
    "{{ ' default: ' + p.default }}{% endfor %}{{ t.function.name }}{% endfor %}"
    "{% for m in messages %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{% if m.thinking and m.content %}{{ raise_exception('not both') }}{% elif m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments|tojson }}<|call|>{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt else '' }}"
)
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm, to=functions.now?{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>One moment.{NEXT}"
FINAL = "<|channel|>final<|message|>"


@pytest.fixture(scope="module", params=[True, False], ids=["control tokens", "added tokens"])
def actor(request, tmp_path_factory):
    return save_byte_actor(tmp_path_factory.mktemp("actor"), ALL_MARKERS, request.param)


@pytest.fixture
def open_with(actor, tmp_path):
    def open_llm(template):
        (tmp_path / "template.jinja").write_text(template)
        return LLM(actor, chat_template=tmp_path / "template.jinja", threads=1)

    return open_llm


def act(llm, text, chat=(HI,), **settings):
    with saying(llm._service.tokenizer, text):
        return llm.chat(list(chat), SamplingParams(**{"max_tokens": 400, "seed": 0} | settings))


def prompt_ids(llm, chat, **settings):
    return llm.chat(chat, SamplingParams(max_tokens=0, **settings)).prompt_token_ids


def prompt(llm, chat, **settings):
    return llm._service.tokenizer.decode(prompt_ids(llm, chat, **settings))


def round_of(calls, ids="ab", **fields):
    listed = [
        {"id": i, "type": "function", "function": {"name": name, "arguments": values}}
        for i, (name, values) in zip(ids, calls, strict=False)
    ]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": f"at {c['id']}"} for c in listed
    ]
    return [HI, {"role": "assistant", "content": "", "tool_calls": listed, **fields}, *results]


def made(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


def as_written(name, calls):
    """Returns the calls as transformers renders them with one of the templates."""
    chat = round_of(calls, ids=["functions.trip:0", "functions.now:1"])
    [text], _ = render_jinja_template([chat], chat_template=WRITERS[name])
    return text.split("<|im_start|>assistant:")[1].partition(";")[0]


@pytest.mark.parametrize("name", WRITERS)
def test_what_a_template_writes_is_allowed_read_and_written_again(open_with, name):
    as_text = [("trip", JSON), ("now", "{}")]
    written = as_written(name, as_text if "deepseek" in name else CALLS)
    with open_with(WRITERS[name]) as llm:
        result = act(llm, written, tools=TOOLS)
        script = llm._service.tokenizer.encode(written)
        assert result.token_ids == [*script, EOS]
        assert (made(result), result.text, result.finish_reason) == (CALLS, "", "tool_calls")
        again = prompt(llm, round_of(as_text), tools=TOOLS)
    assert f"assistant:{written};" in again and "Plans." in again and "at b" in again


@pytest.mark.parametrize("name", ["glm 4.5", "deepseek v3", "deepseek v3.1", "harmony"])
def test_a_random_model_is_made_to_call(open_with, name):
    schema = {"properties": {"a": {"enum": [1, "é"]}, "b": {"type": "boolean"}}, "required": ["a"]}
    tools = [*TOOLS, {"name": "pick", "parameters": schema}]
    settings = {"tools": tools, "tool_choice": "pick", "reasoning_effort": "none", "temperature": 5}
    with open_with(WRITERS.get(name, HARMONY)) as llm:
        results = llm.generate([[HI]], SamplingParams(n=8, seed=0, **settings))
    for result in results:
        [(tool, values)] = made(result)
        assert (tool, result.text, result.finish_reason) == ("pick", "", "tool_calls")
        jsonschema.validate(values, schema)


@pytest.mark.parametrize("name", ["lfm3", "glm 4.5", "lfm2.5"])
def test_a_tool_that_lists_no_arguments_takes_any(open_with, name):
    calls = [("log", {"a-b": "it's", "é": [1, {"c": None}]})]
    with open_with(WRITERS[name]) as llm:
        tools = [{"name": "log", "parameters": {"type": "object"}}]
        assert made(act(llm, as_written(name, calls), tools=tools)) == calls


@pytest.mark.parametrize("name", SILENT)
def test_calls_that_a_template_leaves_out_are_written_for_it(open_with, name):
    template, written = SILENT[name]
    with open_with(template) as llm:
        tokenizer = llm._service.tokenizer
        ids = prompt_ids(llm, round_of([("now", {"a": "<think>"})], content="So:"), tools=TOOLS)
    text = tokenizer.decode(ids)
    [think], opener = tokenizer.encode("<think>"), tokenizer.encode(written)[0]
    assert f"assistant:So:{written};" in text and "Plans." in text and "<tool_call>" not in text
    assert ("environment:at a" if "olmo" in name else "tool:at a") in text
    # Our markers become their tokens, but a client's text forms no control token.
    assert opener in ids and (think in ids) == (think not in tokenizer.control)


def test_granites_other_opener_also_starts_the_grammar(open_with):
    with open_with(GRANITE) as llm:
        result = act(llm, '<tool_call>[{"name": "nil', tools=TOOLS, parallel_tool_calls=False)
    assert made(result) == CALLS[1:]


def test_a_model_without_deepseeks_tokens_is_taught_as_any_other(tiny_llama, tmp_path):
    (tmp_path / "t").write_text(WRITERS["deepseek v3.1"])
    with LLM(tiny_llama, chat_template=tmp_path / "t") as llm:
        assert "<tool_call>" in prompt(llm, [HI], tools=TOOLS[1:])


def test_a_strict_tool_is_enforced_in_full_in_pythons_syntax(open_with):
    schema = {
        "properties": {"code": {"type": "string", "pattern": "^[A-C]{2}$"}},
        "required": ["code"],
    }
    tools = [{"name": "pick", "parameters": schema, "strict": True}]
    with open_with(WRITERS["lfm2.5"]) as llm:
        [(_, values)] = made(
            act(
                llm,
                "<|tool_call_start|>[pick(code='long')]",
                tools=tools,
                parallel_tool_calls=False,
            )
        )
    assert len(values["code"]) == 2 and set(values["code"]) <= set("ABC")


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.trip<|channel|>commentary json",
        "<|channel|>commentary to=functions.trip <|constrain|>json",
        "<|channel|>analysis to=functions.trip",
    ],
)
def test_harmony_calls(open_with, header):
    call = f"{header}<|message|>{JSON}"
    with open_with(HARMONY) as llm:
        result = act(llm, THOUGHT + PREAMBLE + call, tools=TOOLS)
        assert (result.reasoning, result.text) == ("Hm, to=functions.now?", "One moment.")
        assert (made(result), result.finish_reason) == (CALLS[:1], "tool_calls")
        assert made(act(llm, THOUGHT + call, tools=TOOLS, tool_choice="required")) == CALLS[:1]
        tight = json.dumps(ARGUMENTS, ensure_ascii=False, separators=(",", ":"))
        assert act(llm, f"{header}<|message|>{tight}", tools=TOOLS).tool_calls[0].arguments == tight
        # Once a call is opened, even under auto, it is a valid one.
        assert made(act(llm, call.replace("trip", "nil"), tools=TOOLS)) == CALLS[1:]
        assert not act(llm, call, tools=TOOLS, tool_choice="none", max_tokens=80).tool_calls


def test_harmony_answers(open_with):
    with open_with(HARMONY) as llm:
        for tools in ([], TOOLS):
            result = act(llm, f"{THOUGHT}{FINAL}Say to=functions.now. Hm", tools=tools, stop="Hm")
            assert (result.reasoning, result.text) == (
                "Hm, to=functions.now?",
                "Say to=functions.now. ",
            )
            assert result.reasoning_tokens == len(
                llm._service.tokenizer.encode(THOUGHT.partition("<|start|>")[0])
            )
        result = act(llm, f"{THOUGHT}{FINAL}No.", tools=TOOLS, tool_choice="now")
        assert (result.reasoning, result.text, made(result)) == (
            "Hm, to=functions.now?",
            "",
            CALLS[1:],
        )
        # A schema binds only the final channel, in which markers are then data.
        header = "<|channel|>final <|constrain|>json<|message|>"
        result = act(llm, f"{THOUGHT}{header}Maybe", schema={"const": "a<|end|>"})
        assert (result.reasoning, result.text) == ("Hm, to=functions.now?", '"a<|end|>"')
        # It may not end before it has answered.
        assert (
            act(llm, THOUGHT.partition("?")[0], regex="a", max_tokens=40).finish_reason == "length"
        )
        result = act(llm, THOUGHT, choice=["yes"], reasoning_effort="none")
        assert (result.reasoning, result.text) == ("", "yes")


def test_harmony_prompts(open_with):
    with open_with(HARMONY) as llm:
        assert prompt(llm, [HI], reasoning_effort="max").startswith("Reasoning: high<")
        text = prompt(llm, [HI], reasoning_effort="none")
        assert text.startswith("Reasoning: low<") and text.endswith(f"analysis<|message|>{NEXT}")
        sized = {"name": "f", "parameters": {"properties": {"n": {"enum": [1, 2], "default": 2}}}}
        assert "default: 2" in prompt(llm, [HI], tools=[sized])
        user, turn, *results = round_of(
            CALLS, content="One moment.", reasoning_content="Hm, to=functions.now?"
        )
        text = prompt(llm, [user, turn, *reversed(results)], tools=TOOLS)
        assert text.endswith(
            f"{THOUGHT}{PREAMBLE} to=functions.trip<|channel|>commentary json<|message|>{JSON}"
            f"<|call|><|start|>tool<|message|>at a{NEXT} to=functions.now<|channel|>commentary "
            f"json<|message|>{{}}<|call|><|start|>tool<|message|>at b{NEXT}"
        )
        assert THOUGHT in prompt(llm, round_of(CALLS, reasoning_content="Hm, to=functions.now?"))
        [end] = llm._service.tokenizer.encode("<|end|>")
        counts = [
            prompt_ids(llm, round_of(CALLS, content=text, reasoning_content=text)).count(end)
            for text in ("a", "<|end|>")
        ]
        assert counts[1] - counts[0] == (0 if end in llm._service.tokenizer.control else 2)


def test_earlier_reasoning_is_given_in_the_form_that_the_template_reads(open_with):
    parts = (
        "{% for m in messages %}{% for p in ([] if m.content is string else m.content) %}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.thinking else p.text }}"
        "{% endfor %}{% endfor %}."
    )
    keyed = chatml(thought="{{ '<think>' + m.thinking + '</think>' if m.thinking else '' }}")
    chat = [HI, {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}, HI]
    for template, expected in (parts, "[THINK]Hm.[/THINK]Yes."), (keyed, "<think>Hm.</think>Yes."):
        with open_with(template) as llm:
            assert expected in prompt(llm, chat)


def test_granites_ways_of_thinking(open_with):
    with open_with(chatml(before="{# <think></think> <response></response> #}")) as llm:
        result = act(llm, "<think>Hm.</think>\n<response>\nYes.\n</response>")
        assert (result.reasoning, result.text) == ("Hm.", "Yes.")
        assert act(llm, "<response>Yes.</response>").text == "<response>Yes.</response>"
    asked = "{{ 'Here is my thought process: and Here is my response:' if thinking else '' }}"
    with open_with(chatml(before=asked)) as llm:
        text = "Here is my thought process:\nHm.\n\nHere is my response: Yes."
        result = act(llm, text, reasoning_effort="high")
        assert (result.reasoning, result.text) == ("Hm.", "Yes.")
        assert act(llm, text).text == text


def test_glm_starts_its_answer_with_a_line_break(open_with):
    closed = r"{{ '\n<think></think>' if enable_thinking is false else '' }}"
    with open_with(chatml(before="[gMASK]", ending=closed)) as llm:
        result = act(llm, "\n<think>Hm.</think>\nyes", choice=["yes", "no"])
        assert (result.reasoning, result.text) == ("Hm.", "yes")
        assert act(llm, "\nYes.", reasoning_effort="none").text == "Yes."


def test_a_system_message_reaches_a_template_that_refuses_the_role(open_with):
    refusal = "{{ raise_exception('No system role') if messages[0].role == 'system' else '' }}"
    system = {"role": "system", "content": "Be brief."}
    with open_with(chatml(before=refusal)) as llm:
        assert prompt(llm, [system, system, HI]).startswith(
            "<|im_start|>user:Be brief.\n\nBe brief.\n\nHi;"
        )
        assert prompt(llm, [system]).startswith("<|im_start|>user:Be brief.;")
        text = prompt(llm, [system, HI], tools=TOOLS)
        assert text.startswith("<|im_start|>user:You can call") and "Be brief.\n\nHi;" in text
