"""Ollama's API, through its own client and LangChain's."""

import json
import math
import time

import numpy as np
import ollama
import pytest
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from pydantic import BaseModel

from firstword import SamplingParams
from firstword.server.apis.ollama.bodies import ModelBody, OllamaChatBody
from firstword.service.offers import Offer
from firstword.service.registry import Registry
from support.checkpoints import SMOL
from support.encoders import MINI
from support.serving import serving, serving_registry
from support.waiting import wait_until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "num_predict": 20, "num_ctx": 2048}
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'


class Capital(BaseModel):
    city: str


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@pytest.fixture(scope="module")
def server():
    with serving_registry(Registry([Offer("smol", SMOL), Offer("mini", MINI)])) as endpoint:
        endpoint.ollama = ollama.Client(endpoint.url)
        yield endpoint


@pytest.fixture
def actor(stage):
    return ollama.Client(stage.url)


def test_chat_and_generate_equal_the_library(server, smol):
    expected = smol.chat(QUESTION, SamplingParams(temperature=0, max_tokens=20, logprobs=2))
    reply = server.ollama.chat(
        "smol:latest", QUESTION, options=GREEDY, logprobs=True, top_logprobs=2
    )
    assert (reply.message.content, reply.model, reply.done) == (expected.text, "smol:latest", True)
    assert [each.logprob for each in reply.logprobs] == [each.logprob for each in expected.logprobs]
    assert reply.prompt_eval_count == len(expected.prompt_token_ids)
    assert reply.eval_count == len(expected.token_ids)
    assert reply.total_duration > reply.load_duration + reply.prompt_eval_duration > 0
    *parts, last = server.ollama.generate(
        "smol", QUESTION[0]["content"], options=GREEDY, stream=True
    )
    assert "".join(part.response for part in parts) == expected.text and not any(
        x.done for x in parts
    )
    assert (last.response, last.done_reason) == ("", expected.finish_reason)
    assert last.context == expected.prompt_token_ids + expected.token_ids
    more = server.ollama.generate("smol", "Why?", context=last.context, options=GREEDY)
    assert more.context[: len(last.context)] == last.context and more.response
    [raw] = smol.generate("One, two,", SamplingParams(temperature=0, max_tokens=20))
    assert (
        server.ollama.generate("smol", "One, two,", raw=True, options=GREEDY).response == raw.text
    )


def test_a_request_streams_unless_it_says_otherwise(server):
    response = server.fetch("/api/chat", {"model": "smol", "messages": QUESTION, "options": GREEDY})
    assert response.headers["content-type"].startswith("application/x-ndjson")
    assert [json.loads(line)["done"] for line in response.text.splitlines()][-2:] == [False, True]


def test_formats(server):
    options = GREEDY | {"num_predict": 200}
    reply = server.ollama.chat(
        "smol", QUESTION, format=Capital.model_json_schema(), options=options
    )
    assert "Paris" in Capital.model_validate_json(reply.message.content).city
    assert (
        server.ollama.chat("smol", QUESTION, format="json", options=GREEDY).message.content[0]
        == "{"
    )


def test_embeddings_equal_the_library(server, mini):
    texts = ["a cat", "word " * 1000]
    expected = mini.embed(texts, truncate=True)
    np.testing.assert_array_equal(server.ollama.embed("mini", texts).embeddings, expected)
    np.testing.assert_array_equal(server.ollama.embeddings("mini", texts[0]).embedding, expected[0])
    assert len(server.ollama.embed("mini", "a", dimensions=8).embeddings[0]) == 8
    assert server.ollama.embed("mini", []).embeddings == []
    with pytest.raises(ollama.ResponseError, match="index 1"):
        server.ollama.embed("mini", texts, truncate=False)


def test_langchain(server, mini):
    settings = {"base_url": server.url, "validate_model_on_init": True}
    chat = ChatOllama(model="smol", temperature=0, num_predict=200, **settings)
    assert (
        "Paris" in (reply := chat.invoke(QUESTION)).content
        and reply.usage_metadata["output_tokens"]
    )
    assert "Paris" in chat.with_structured_output(Capital).invoke(QUESTION).city
    assert "Paris" in OllamaLLM(model="smol", temperature=0, **settings).invoke(
        QUESTION[0]["content"]
    )
    vector = OllamaEmbeddings(model="mini", **settings).embed_query("a cat")
    np.testing.assert_array_equal(vector, mini.embed("a cat")[0])


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_a_round_of_tools(actor, say, prepared, stream):
    say(f"<think>Hmm.</think>{CALL}")
    replies = actor.chat("any", QUESTION, tools=[add], think=True, stream=stream)
    messages = [each.message for each in (replies if stream else [replies])]
    assert "".join(each.thinking or "" for each in messages) == "Hmm."
    [turn] = (each for each in messages if each.tool_calls)
    assert add(**turn.tool_calls[0].function.arguments) == 3
    say("Three.")
    result = {"role": "tool", "tool_name": "add", "content": "3"}
    assert actor.chat("any", [*QUESTION, turn, result], tools=[add]).message.content == "Three."
    assert CALL in prepared[-1].text and "tool: 3" in prepared[-1].text


def test_results_are_paired_with_calls_by_id_then_by_name_then_in_order():
    def paired(calls, results):
        messages = [{"role": "assistant", "tool_calls": calls}]
        messages += [{"role": "tool", **each} for each in results]
        _, *answers = OllamaChatBody(messages=messages).chat().messages
        return [(each["tool_call_id"], each["name"]) for each in answers]

    calls = [{"id": str(i), "function": {"name": name}} for i, name in enumerate("abbc")]
    results = [{"tool_call_id": "3"}, {"tool_name": "b"}, {}, {"tool_name": "a"}, {}]
    expected = [("3", "c"), ("1", "b"), ("0", "a"), ("2", "a"), (None, None)]
    assert paired(calls, results) == expected
    # A search through all the open calls for each result would take an hour.
    ids = list(map(str, range(100_000)))
    answers = paired([{"id": each} for each in ids], [{"tool_call_id": x} for x in ids[::-1]])
    assert [call_id for call_id, _ in answers] == ids[::-1]


def test_langchain_calls_a_tool(stage, say):
    say(CALL)
    [call] = ChatOllama(model="any", base_url=stage.url).bind_tools([add]).invoke("1+2").tool_calls
    assert (call["name"], call["args"]) == ("add", {"a": 1, "b": 2})


def test_options_and_other_fields_reach_the_engine(actor, say, prepared):
    say("x")
    options = {"top_k": 3, "repeat_penalty": 1.2, "stop": ["y"], "seed": 5, "num_gpu": 9}
    actor.generate("any", "def ", suffix="pass", options=options)
    assert prepared[-1].text.endswith("<|fim_prefix|>def <|fim_suffix|>pass<|fim_middle|>")
    params = prepared[-1].params
    assert (params.top_k, params.repetition_penalty, params.stop, params.seed) == (
        3,
        1.2,
        ("y",),
        5,
    )
    actor.generate("any", "Hi", system="Be kind.", think=False)
    assert (
        "system: Be kind." in prepared[-1].text and prepared[-1].params.reasoning_effort == "none"
    )
    turns = [{"role": role, "content": "z" * 900} for role in ["user", "assistant"] * 2]
    actor.chat("any", [*turns, *QUESTION, {"role": "assistant", "content": "It is"}])
    # Even one of the old exchanges would leave too little of the context for the answer.
    assert prepared[-1].text == f"user: {QUESTION[0]['content']}</s>assistant: It is"
    assert {"completion", "tools", "insert"} <= set(actor.show("any").capabilities)


def test_listing_loading_and_unloading(server):
    client = server.ollama
    smol, mini = client.list().models
    assert (smol.model, smol.details.parameter_size, mini.details.family) == (
        "smol:latest",
        "134M",
        "bert",
    )
    assert client.show("mini").capabilities == ["embedding"]
    assert client.show("smol").modelinfo["llama.context_length"] == 8192
    assert client.generate("smol", keep_alive="1h").done_reason == "load"
    [running] = (each for each in client.ps().models if each.model == "smol:latest")
    assert 3500 < running.expires_at.timestamp() - time.time() <= 3600
    assert client.chat("smol", [], keep_alive=0).done_reason == "unload"
    wait_until(lambda: "smol:latest" not in [each.model for each in client.ps().models])
    assert server.fetch("/", method="HEAD").status == server.fetch("/api/version").status == 200


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(30, 30), ("30", 30), ("1h30m", 5400), ("250ms", 0.25), (-1, math.inf), ("-1m", math.inf)],
)
def test_durations(given, seconds):
    assert ModelBody(keep_alive=given).keep_alive_s() == seconds


@pytest.mark.parametrize(
    ("call", "status", "words"),
    [
        (lambda client: client.chat("llama3", QUESTION), 404, "not found.*smol, mini"),
        (lambda client: client.pull("llama3"), 501, "firstword pull"),
        (lambda client: client.delete("smol"), 501, "firstword rm"),
        (lambda client: client.chat("smol", QUESTION, keep_alive="soon"), 400, "keep_alive"),
        (lambda client: client.chat("smol", QUESTION, options={"mirostat": 2}), 400, "mirostat"),
        (lambda client: client.generate("smol", "Hi", images=[b"x"]), 400, "images"),
        (lambda client: client.generate("smol", "Hi", template="{{ .Prompt }}"), 400, "template"),
        (lambda client: client.embed("smol", "Hi"), 400, "smol is a language model"),
    ],
)
def test_errors(server, call, status, words):
    with pytest.raises(ollama.ResponseError, match=words) as caught:
        call(server.ollama)
    assert caught.value.status_code == status and not caught.value.error.startswith("{")


def test_ollamas_default_penalty_and_a_full_context_are_accepted(tiny_llama):
    options = {"repeat_penalty": 1.1, "repeat_last_n": 64, "num_predict": 2}
    body = {"prompt": "the", "context": list(range(5, 205)), "options": options, "stream": False}
    with serving(tiny_llama, max_context=200) as small:
        context = json.loads(small.fetch("/api/generate", body).text)["context"]
        assert 204 in context and 50 not in context[:60] and len(context) < 150
        assert small.fetch("/api/generate", body | {"truncate": False}).status == 400
