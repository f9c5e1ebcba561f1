"""Requests as real clients send them, which OpenAI's service or llama.cpp's server would take."""

import contextlib
import json

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from firstword import SamplingParams
from firstword.batch.requests import RowReader
from firstword.batch.rows import Row
from firstword.server.bodies import Body

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
PREFILLED = {"messages": [*HI["messages"], {"role": "assistant", "content": "Hello"}]}
# These are llama.cpp's defaults, which its own web page sends with every request.
SWITCHED_OFF = {
    "dynatemp_range": 0,
    "xtc_probability": 0,
    "typical_p": 1,
    "top_n_sigma": -1,
    "dry_multiplier": 0,
    "mirostat": 0,
    "repeat_penalty": 1,
    "repeat_last_n": 64,
    "grammar": "",
    "lora": [{"id": 0, "scale": 0}],
}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"}
SPAWN = {"type": "function", "name": "spawn", "parameters": None, "strict": False}
CODEX_TOOLS = [
    {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR},
    {"type": "namespace", "name": "agents", "description": "Helpers.", "tools": [SPAWN]},
    {"type": "web_search", "external_web_access": False},
]


def answer(stage, path, body):
    response = stage.fetch(path, body)
    assert response.status == 200, response.text
    return json.loads(response.text)


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "ude00", "é"])).map("".join))
def test_only_lone_surrogates_are_replaced(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert Body.parse(json.dumps({"text": text}).encode()).text == expected


def test_a_message_that_was_cut_inside_an_emoji(stage, prepared):
    for path in (CHAT, "/v1/messages"):
        answer(stage, path, HI | {"messages": [{"role": "user", "content": "😀\ud83d"}]})
        assert "😀\ufffd</s>" in prepared[-1].text


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (SWITCHED_OFF, {"grammar": None, "repetition_penalty": 1}),
        ({"max_tokens": None, "n_predict": 2}, {"max_tokens": 2}),
        ({"repeat_penalty": 1.5}, {"repetition_penalty": 1.5}),
        ({"top_k": 5, "top_p": 0.5, "samplers": ["top_p"]}, {"top_k": 0, "top_p": 0.5}),
        ({"grammar": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
        ({"json_schema": {"type": "null"}}, {"schema": {"type": "null"}}),
        ({"reasoning_budget": 3}, {"reasoning_budget": 3}),
        ({"reasoning_budget_tokens": -1}, {"reasoning_budget": None}),
        (
            PREFILLED | {"continue_final_message": True, "add_generation_prompt": False},
            {"continue_final_message": True},
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_fields_that_are_honoured(stage, prepared, fields, expected):
    answer(stage, CHAT, HI | fields)
    assert {name: getattr(prepared[0].params, name) for name in expected} == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"typical_p": 0.9},
        {"dry_multiplier": 0.8},
        {"mirostat": "on"},
        {"lora": [{"id": 0, "scale": 1}]},
        {"repeat_last_n": 64, "repeat_penalty": 1.1},
        {"repeat_penalty": "high"},
        {"grammar": "root ::= ("},
        {"json_schema": 7},
        {"suffix": "end"},
        {"stop_token_ids": [10**6]},
        {"continue_final_message": True, "add_generation_prompt": True},
    ],
    ids=str,
)
def test_fields_that_are_refused_by_name(stage, fields):
    response = stage.fetch(CHAT, HI | fields)
    error, name = json.loads(response.text)["error"], next(iter(fields))
    assert (response.status, error["param"]) == (400, name) and name in error["message"]


def test_no_limit_and_stop_tokens(stage, say):
    say(long := "more than sixteen tokens!")
    for limit in ("max_tokens", "n_predict"):
        assert answer(stage, COMPLETIONS, {"prompt": "a", limit: -1})["choices"][0]["text"] == long
    ids = stage.service.tokenizer.encode("!", add_special_tokens=False)
    [choice] = answer(stage, CHAT, HI | {"max_tokens": -1, "stop_token_ids": ids})["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (long[:-1], "stop")


def test_a_batch_row_takes_a_chat_s_fields_and_keeps_its_own_columns():
    ours = {"reasoning_budget": 3, "continue_final_message": True, "stop_token_ids": [5]}
    theirs = {"add_generation_prompt": False, "max_tokens": -1, "suffix": ""}
    columns = {"lora": "a name", "json_schema": "a note", "n_predict": 7}
    row = Row(1, PREFILLED | ours | theirs | columns)
    assert RowReader(SamplingParams(max_tokens=9))._params(row) == SamplingParams(**ours)


def test_the_tools_of_codex(stage, say, prepared):
    patch = '*** Begin\n+"ø"\n'
    calls = {"apply_patch": {"input": patch}, "agents__spawn": {}}
    texts = (json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in calls.items())
    say("\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts))
    body = {"input": HI["messages"], "tools": CODEX_TOOLS}
    lines = stage.fetch(RESPONSES, body | {"stream": True}).text.splitlines()
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_json(line.removeprefix("data: ")) for line in lines[1::3]]
    assert "".join(getattr(event, "delta", "") for event in events) == patch + "{}"
    whole = answer(stage, RESPONSES, body)
    for custom, spawn in (Response.model_validate(whole).output, events[-1].response.output):
        assert (custom.type, custom.name, custom.input) == (
            "custom_tool_call",
            "apply_patch",
            patch,
        )
        assert (spawn.type, spawn.namespace, spawn.name) == ("function_call", "agents", "spawn")
    assert GRAMMAR["definition"] in prepared[0].text and "web_search" not in prepared[0].text

    outputs = [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "Done"}
        for call in whole["output"]
    ]
    replayed = [*body["input"], {"type": "web_search_call"}, *whole["output"], *outputs]
    choice = {"type": "custom", "name": "apply_patch"}
    again = answer(stage, RESPONSES, body | {"input": replayed, "tool_choice": choice})
    assert [item["type"] for item in again["output"]] == ["custom_tool_call"]
    history = prepared[-1].text.partition("user: Hi")[2]
    assert "agents__spawn" in history and "*** Begin" in history and history.count("Done") == 2


def test_a_tool_that_two_searches_find_is_declared_once(stage, prepared):
    found = {"type": "tool_search_output", "tools": [SPAWN]}
    answer(stage, RESPONSES, {"input": [found, found, *HI["messages"]], "max_output_tokens": 1})
    assert prepared[0].text.count("spawn") == 1


@pytest.mark.parametrize(
    "tools",
    [
        [{"name": "a", "description": str(index)} for index in range(100_000)],
        [{"type": "namespace", "name": "n" * 1_000_000, "tools": [{"name": "a"}] * 100_000}],
    ],
    ids=["one name", "a long namespace"],
)
def test_very_many_tools_are_refused_without_stalling_the_server(stage, tools):
    response = stage.fetch(RESPONSES, {"input": "Hi", "tools": tools})
    assert (response.status, json.loads(response.text)["error"]["param"]) == (400, "tools")


def test_truncation_drops_the_oldest_turns(stage, prepared):
    turns = [{"role": role, "content": role[0] * 600} for role in ("user", "assistant") * 3]
    body = {"input": [*turns, *HI["messages"]], "max_output_tokens": 1}
    assert stage.fetch(RESPONSES, body).status == 400
    assert answer(stage, RESPONSES, body | {"truncation": "auto"})["truncation"] == "auto"
    assert prepared[0].text.endswith("user: Hi</s>assistant: ")


def test_tokenize_takes_messages_or_content(stage):
    chat = HI | {"tools": [{"type": "function", "function": {"name": "now"}}]}
    used = answer(stage, CHAT, chat | {"return_token_ids": True})["prompt_token_ids"]
    assert answer(stage, "/tokenize", chat)["tokens"] == used
    assert answer(stage, "/tokenize", {"content": "Hi"})["count"] == 2
    assert stage.fetch("/tokenize", {}).status == 400


@pytest.mark.parametrize(
    "path", ["/chat/completions", "/v1//chat/completions", "/v1/v1/messages", "/v1/tokenize"]
)
def test_a_base_url_with_too_few_or_too_many_v1(stage, path):
    answer(stage, path, HI)


def test_an_offer_of_http2_is_passed_over_quietly(stage, caplog):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEA"}
    with contextlib.closing(stage.send(CHAT, HI, **headers)) as connection:
        assert json.load(connection.getresponse())["choices"]
        connection.request("POST", CHAT, json.dumps(HI), headers)
        assert json.load(connection.getresponse())["choices"]
    assert "upgrade" not in caplog.text


@pytest.mark.parametrize("path", ["/health", "/live"])
def test_probes_take_head(stage, path):
    response = stage.fetch(path, method="HEAD")
    assert (response.status, response.text) == (200, "")
