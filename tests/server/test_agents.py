"""Whole rounds through the openai client, on chat and on responses."""

import json
from typing import Literal
from unittest import mock

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from firstword.errors import EngineError
from firstword.sampling.sampler import Sampler
from support.acting import ARGUMENTS, TOOLS, save_actor, saying
from support.checkpoints import SMOL
from support.serving import serving


class Weather(pydantic.BaseModel):
    """Looks up the weather in a city."""

    city: Literal["Oslo", "Zürich"]
    days: int = pydantic.Field(ge=1, le=9)


class Report(pydantic.BaseModel):
    sky: Literal["sunny", "rainy"]


QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
SETTINGS = {"model": "any", "temperature": 0, "tools": [openai.pydantic_function_tool(Weather)]}


@pytest.fixture(scope="module")
def server():
    with serving(SMOL) as endpoint:
        yield endpoint


def prompt_of(server, body, path="/v1/chat/completions"):
    seen, prepare = [], server.service.prepare

    def watching(*arguments):
        seen.extend(requests := prepare(*arguments))
        return requests

    with mock.patch.object(server.service, "prepare", watching):
        assert server.fetch(path, body | {"max_tokens": 1}).status == 200
    return server.service.tokenizer.decode(seen[0].tokens)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_round_of_chat(server, streamed):
    def send(**settings):
        if not streamed:
            return server.client.chat.completions.parse(**SETTINGS, **settings).choices[0]
        with server.client.chat.completions.stream(**SETTINGS, **settings) as stream:
            return stream.get_final_completion().choices[0]

    asked = send(messages=[QUESTION], tool_choice="required", parallel_tool_calls=False)
    [call] = asked.message.tool_calls
    assert asked.finish_reason == "tool_calls" and not asked.message.content
    assert isinstance(call.function.parsed_arguments, Weather)
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is rainy."}
    messages = [QUESTION, asked.message, result]
    answer = send(messages=messages, tool_choice="none", response_format=Report)
    assert answer.finish_reason == "stop" and isinstance(answer.message.parsed, Report)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_round_of_responses(server, streamed):
    def send(**settings):
        if not streamed:
            return server.client.responses.parse(**SETTINGS, **settings)
        with server.client.responses.stream(**SETTINGS, **settings) as stream:
            return stream.get_final_response()

    asked = send(input=[QUESTION], tool_choice={"type": "function", "name": "Weather"})
    [call] = asked.output
    assert asked.status == "completed" and isinstance(call.parsed_arguments, Weather)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "It is rainy."}
    answer = send(input=[QUESTION, call, result], tool_choice="none", text_format=Report)
    assert isinstance(answer.output_parsed, Report)


def test_responses_and_chat_are_one_path(server):
    function = {"name": "now", "arguments": "{}"}
    chat = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        QUESTION,
        {
            "role": "assistant",
            "content": "Wait.",
            "tool_calls": [{"id": "1", "function": function}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "Noon"},
    ]
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
        QUESTION,
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1", **function},
        {"type": "function_call_output", "call_id": "1", "output": "Noon"},
    ]
    flat = [{"type": "function", **tool["function"]} for tool in TOOLS]
    prompt = prompt_of(server, {"messages": chat, "tools": TOOLS})
    body = {"instructions": "Be brief.", "input": items, "tools": flat}
    assert prompt_of(server, body, "/v1/responses") == prompt and "Noon" in prompt

    response = server.client.responses.create(
        model="any", input="Hi", temperature=0, max_output_tokens=5, top_logprobs=1
    )
    reply = server.chat("Hi", temperature=0, max_tokens=5, logprobs=True, top_logprobs=1)
    assert response.output_text == reply.choices[0].message.content
    scores = response.output[0].content[0].logprobs, reply.choices[0].logprobs.content
    assert [entry.logprob for entry in scores[0]] == [entry.logprob for entry in scores[1]]
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.usage.total_tokens == reply.usage.total_tokens


def test_the_other_spellings_of_a_constraint(server):
    for fields in ({"structured_outputs": {"choice": ["é"]}}, {"guided_regex": "é"}):
        assert server.complete("Say:", extra_body=fields).choices[0].text == "é"
    reply = server.chat("Ada, 36, as JSON.", response_format={"type": "json_object"}, temperature=0)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


ENDLESS = {"type": "json_schema", "name": "a", "schema": {"$ref": "#"}}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": ENDLESS}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"schema": {}}}, "response_format"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"structured_outputs": {"choice": "ab"}}, "structured_outputs"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"input": "Hi", "text": {"format": ENDLESS}}, "text.format"),
        ({"input": "Hi", "previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": "Hi", "reasoning": {"effort": []}, "tools": [{"type": 1}]}, "tools"),
        ({"input": "Hi", "tools": [{"type": "namespace", "name": "a"}]}, "tools"),
        ({"input": "Hi", "tools": [{"type": "custom"}]}, "tools"),
        ({"input": "Hi", "truncation": "middle"}, "truncation"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_bad_requests_get_400(server, body, param):
    path = "/v1/responses" if "input" in body else "/v1/chat/completions"
    response = server.fetch(path, {"messages": [QUESTION], "stream": True} | body)
    assert (response.status, json.loads(response.text)["error"]["param"]) == (400, param)


def test_a_stream_that_fails_says_so(server):
    with mock.patch.object(Sampler, "next_draw", side_effect=EngineError("Broken.")):
        *_, last = server.client.responses.create(model="any", input="Hi", stream=True)
    assert (last.type, last.response.error.message) == ("response.failed", "Broken.")


def test_reasoning_content_and_two_calls(tmp_path):
    (tmp_path / "t").write_text("{{ tools|tojson }}{# <tool_call> #}<think>")
    calls = [("trip", json.dumps(ARGUMENTS, ensure_ascii=False)), ("now", "{}")]
    text = "Hm.\n</think>\n\nOn it." + "".join(
        f'\n<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
        for name, arguments in calls
    )
    with (
        serving(save_actor(tmp_path / "m", True), chat_template=tmp_path / "t") as server,
        saying(server.service.tokenizer, text),
    ):
        whole = server.chat("Hi", tools=TOOLS)
        chat = server.client.chat.completions
        with chat.stream(model="any", messages=[QUESTION], tools=[]) as stream:
            assert stream.get_final_completion().choices[0].message.reasoning_content == "Hm."
        chunks = [chunk.choices[0].delta for chunk in server.chat("Hi", tools=TOOLS, stream=True)]
        body = {"input": "Hi", "tools": [{"type": "function", **t["function"]} for t in TOOLS]}
        body["tools"] = [{"strict": False, "parameters": None} | tool for tool in body["tools"]]
        response = json.loads(server.fetch("/v1/responses", body).text)
        lines = server.fetch("/v1/responses", body | {"stream": True}).text.splitlines()

    message = whole.choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "On it.")
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == calls
    assert whole.usage.completion_tokens_details.reasoning_tokens == len("Hm.\n") + 1
    parts = [part for delta in chunks for part in delta.tool_calls or ()]
    for index, (name, arguments) in enumerate(calls):
        first, *rest = own = [part for part in parts if part.index == index]
        assert first.id and first.function.name == name and not any(part.id for part in rest)
        assert "".join(part.function.arguments for part in own) == arguments

    # The SDK's own models check every field.
    output = Response.model_validate(response).output
    assert [item.type for item in output] == ["reasoning", "message", *["function_call"] * 2]
    assert [(item.name, item.arguments) for item in output[2:]] == calls
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [f"event: {event.type}" for event in events] == lines[::3]
    assert "".join(getattr(e, "delta", "") for e in events) == f"Hm.On it.{calls[0][1]}{{}}"
    assert events[-1].response.output_text == "On it."
