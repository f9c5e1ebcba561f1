"""Anthropic's Messages API, through the real anthropic client."""

import json
from unittest import mock

import anthropic
import pydantic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent

from firstword.errors import EngineError
from firstword.sampling.sampler import Sampler
from firstword.server import delivery
from support.serving import serving

HI = {"role": "user", "content": "Hi"}
ASK = {"model": "any", "max_tokens": 300, "messages": [HI]}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"name": "weather", "description": "Looks it up.", "input_schema": CITY, "strict": True},
    {"name": "now", "input_schema": {"type": "object", "properties": {}}},
    {"type": "web_search_20250305", "name": "web_search"},
]
CALLS = (
    '<think>Hm.</think>On it.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n'
    '</tool_call>\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
)


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(params=["whole", "streamed"])
def send(request, stage):
    def send(**fields):
        if request.param == "whole":
            return stage.anthropic.messages.create(**ASK | fields)
        with stage.anthropic.messages.stream(**ASK | fields) as stream:
            return stream.get_final_message()

    return send


def test_two_rounds_with_thinking_and_tools(send, say, prepared):
    say(CALLS)
    asked = send(tools=TOOLS)
    thought, words, first, second = asked.content
    assert (asked.stop_reason, thought.thinking, words.text) == ("tool_use", "Hm.", "On it.")
    assert thought.signature and "web_search" not in prepared[0].text
    assert (first.name, first.input, second.input) == ("weather", {"city": "Tromsø"}, {})

    results = [
        {"type": "tool_result", "tool_use_id": first.id, "content": [text("Rain"), text("3 °C")]},
        {"type": "tool_result", "tool_use_id": second.id, "content": "No clock", "is_error": True},
        text("Be brief."),
    ]
    turns = [{"role": "assistant", "content": asked.content}, {"role": "user", "content": results}]
    say("Wet.")
    answer = send(tools=TOOLS, messages=[HI, *turns])
    assert (answer.stop_reason, [block.text for block in answer.content]) == ("end_turn", ["Wet."])
    assert "assistant: <think>Hm.</think>On it.<tool_call>" in prepared[1].text
    ending = "tool: Rain\n3 °C</s>tool: Error: No clock</s>user: Be brief.</s>assistant: "
    assert prepared[1].text.endswith(ending)


def test_a_thread_is_sent_again_in_full(stage, say, prepared):
    say("Yes.")
    thread = stage.anthropic.beta.messages.thread(model="any", max_tokens=9)
    for words in ("One", "Two"):
        thread.send(HI | {"content": words})
    assert prepared[-1].text == "user: One</s>assistant: Yes.</s>user: Two</s>assistant: "


def test_a_changing_attribution_line_keeps_the_cache(stage, send, say, prepared, request):
    say("Yes.")
    rules = f"{request.node.name} " * 3
    systems = (
        [text("x-anthropic-billing-header: cc_version=2.1; cch=1;"), text(rules)],
        f"x-anthropic-billing-header: cc_version=2.1; cch=2;\n\n{rules}",
    )
    _, usage = (send(system=system).usage for system in systems)
    total = stage.anthropic.messages.count_tokens(model="any", messages=[HI], system=rules)
    assert prepared[0].text == prepared[1].text and "billing" not in prepared[0].text
    assert usage.input_tokens + usage.cache_read_input_tokens == total.input_tokens
    assert 0 < usage.input_tokens <= 16 and usage.output_tokens == len("Yes.") + 1


def test_how_an_answer_ends(send, say):
    say("One, two, three")
    stopped = send(stop_sequences=["zero", "two"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "two")
    assert stopped.content[0].text == "One, "
    assert send(max_tokens=2).stop_reason == "max_tokens"
    say(CALLS)
    cut = send(tools=TOOLS, max_tokens=55)
    assert (cut.stop_reason, cut.content[-1].name) == ("max_tokens", "weather")


def test_a_prefilled_turn_is_continued(send, say, prepared):
    say(" there")
    answer = send(messages=[HI, {"role": "assistant", "content": "Hello"}])
    assert answer.content[0].text == " there"
    assert prepared[0].text == "user: Hi</s>assistant: Hello"
    send(messages=[HI, {"role": "assistant", "content": ""}])
    assert prepared[1].text == "user: Hi</s>assistant: "


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"reasoning_budget": 9}),
        ({"thinking": {"type": "adaptive"}}, {"reasoning_effort": "medium"}),
        ({"output_config": {"effort": "max"}}, {"reasoning_effort": "max"}),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}},
            {"reasoning_effort": "none"},
        ),
        ({"output_config": {"format": {"type": "json_schema", "schema": CITY}}}, {"schema": CITY}),
        (
            {"tools": TOOLS, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "now"}},
            {"tool_choice": {"type": "function", "name": "now"}},
        ),
    ],
)
def test_settings(stage, prepared, fields, expected):
    stage.anthropic.beta.messages.create(**ASK | fields | {"max_tokens": 1})  # it adds ?beta=true
    assert {name: getattr(prepared[0].params, name) for name in expected} == expected


def test_the_sdks_models_accept_every_field_and_event(stage, say, monkeypatch):
    say(CALLS)
    Message.model_validate_json(stage.fetch("/v1/messages", ASK | {"tools": TOOLS}).text)
    monkeypatch.setattr(delivery, "KEEP_ALIVE_S", 0)
    lines = stage.fetch("/v1/messages", ASK | {"tools": TOOLS, "stream": True}).text.splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines[1::3]]
    assert [f"event: {event['type']}" for event in events] == lines[::3]
    assert {"type": "ping"} in events
    adapter = pydantic.TypeAdapter(RawMessageStreamEvent)
    events = [adapter.validate_python(event) for event in events if event["type"] != "ping"]
    blocks = ["content_block_start", "content_block_stop"] * 4
    kinds = [event.type for event in events if event.type != "content_block_delta"]
    assert kinds == ["message_start", *blocks, "message_delta", "message_stop"]


def test_three_apis_give_one_prompt(stage, prepared):
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    function = {"name": "weather", "description": "Looks it up.", "parameters": CITY}
    turn = {"role": "assistant", "content": "On it.", "reasoning_content": "Hm."}
    stage.chat(
        [
            {"role": "system", "content": "Help."},
            {"role": "user", "content": [text("Read"), text("this")]},
            turn | {"tool_calls": [{"id": "c", "type": "function", "function": call}]},
            {"role": "tool", "tool_call_id": "c", "content": "Rain"},
        ],
        tools=[{"type": "function", "function": function}],
        max_tokens=1,
    )
    items = [
        {"role": "user", "content": [text(t) | {"type": "input_text"} for t in ("Read", "this")]},
        {"type": "reasoning", "content": [text("Hm.") | {"type": "reasoning_text"}]},
        {"role": "assistant", "content": "On it."},
        {"type": "function_call", "call_id": "c", **call},
        {"type": "function_call_output", "call_id": "c", "output": "Rain"},
    ]
    tools = [{"type": "function", **function}]
    stage.client.responses.create(
        instructions="Help.", input=items, tools=tools, max_output_tokens=1
    )
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "any"},
        {"type": "redacted_thinking", "data": "opaque"},
        text("On it."),
        {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Oslo"}},
    ]
    messages = [
        {"role": "user", "content": "Read"},
        {"role": "user", "content": "this"},
        {"role": "assistant", "content": blocks},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Rain"}],
        },
    ]
    stage.anthropic.messages.create(
        model="any", system="Help.", messages=messages, tools=TOOLS[:1], max_tokens=1
    )
    assert len(prepared) == 3 and len({each.text for each in prepared}) == 1


def test_documents_of_text_and_search_results_are_shown(stage, prepared):
    blocks = [
        {"type": "document", "title": "A", "source": {"type": "text", "data": "B"}},
        {"type": "search_result", "title": "C", "source": "D", "content": [text("E")]},
    ]
    stage.fetch("/v1/messages", {"messages": [HI | {"content": blocks}], "max_tokens": 1})
    assert prepared[0].text == "user: A\nB\nC\nD\nE</s>assistant: "


def test_a_prompt_past_the_context_is_refused_but_counted(stage):
    chat = {"model": "any", "messages": [HI | {"content": "a" * 3000}]}
    size = stage.anthropic.messages.count_tokens(**chat).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"too long: {size} tokens > 2047 maximum"):
        stage.anthropic.messages.create(**chat, max_tokens=1, stream=True)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "assistant", "content": ""}]}, "messages"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [HI, HI | {"content": [{"type": "image"}]}]}, "messages[1].content[0]"),
        ({"messages": [HI | {"content": [{"type": "tool_result"}]}]}, "tool_use_id"),
        ({"messages": [{"role": "assistant", "content": [{"type": "tool_use"}]}]}, "input"),
        ({"system": [{"type": "text", "text": 1}]}, "system[0].text"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens"),
        ({"output_config": {"format": {"type": "yaml"}}}, "output_config.format"),
        ({"output_format": {"type": "json_schema", "schema": {"type": 1}}}, "output_config.format"),
        ({"tools": [{"input_schema": CITY}]}, "tools[0]"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_requests_get_400(stage, change, named):
    response = stage.fetch("/v1/messages", ASK | {"stream": True} | change)
    body = json.loads(response.text)
    assert (response.status, body["type"]) == (400, "error")
    assert body["error"]["type"] == "invalid_request_error" and named in body["error"]["message"]


def test_a_stream_that_fails_says_so(stage):
    with (
        mock.patch.object(Sampler, "next_draw", side_effect=EngineError("Broken.")),
        pytest.raises(anthropic.APIStatusError, match="Broken"),
    ):
        list(stage.anthropic.messages.create(**ASK, stream=True))


def test_either_header_carries_the_key(stage):
    with serving(stage.service.name, {"api_key": "secret"}) as server:
        both = {"api_key": "other", "default_headers": {"Authorization": "Bearer secret"}}
        for keys in ({"api_key": "secret"}, {"auth_token": "secret"}, both):
            client = anthropic.Anthropic(base_url=f"{server.url}/v1", **keys)  # /v1 comes twice
            [model] = client.models.list()
            assert ModelInfo.model_validate(model.to_dict()).id == stage.service.name
        with pytest.raises(anthropic.AuthenticationError, match="x-api-key"):
            anthropic.Anthropic(base_url=server.url, api_key="wrong").messages.create(**ASK)
