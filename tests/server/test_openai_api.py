"""Requests and their shapes, through the real openai client."""

import json
from itertools import accumulate

import numpy as np
import openai
import pytest
import transformers
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from firstword import SamplingParams
from support.checkpoints import SMOL
from support.logits import log_softmax, random_tokens, their_logits
from support.serving import serving

FORCED = {"temperature": 0, "logit_bias": {"2644": 100}}
IDS = {"extra_body": {"return_token_ids": True}}
HI = [{"role": "user", "content": "Hi"}]
TIMINGS = {
    "queue_s",
    "prefill_s",
    "ttft_s",
    "tpot_s",
    "total_s",
    "drafted_tokens",
    "accepted_tokens",
}


@pytest.fixture(scope="module")
def server():
    with serving(SMOL) as endpoint:
        yield endpoint


def events(response):
    *lines, done, end = response.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line[0] != ":"]


def test_a_chat_equals_the_library_and_has_openais_shape(server, smol):
    body = {"messages": HI, "seed": 4, "max_completion_tokens": 12, "logprobs": True}
    raw = json.loads(server.fetch("/v1/chat/completions", body | {"top_logprobs": 2}).text)
    reply = ChatCompletion.model_validate(raw, strict=True)
    expected = smol.chat(HI, SamplingParams(seed=4, max_tokens=12, logprobs=2))
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == [entry.logprob for entry in expected.logprobs]
    assert all(np.float32(entry.logprob) == entry.logprob for entry in entries)
    assert all(len(e.top_logprobs) == 2 and bytes(e.bytes).decode() == e.token for e in entries)
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert reply.usage.completion_tokens == len(expected.token_ids)
    assert set(raw["timings"]) == TIMINGS and reply.system_fingerprint.endswith("-q8-f16")


def test_a_chat_stream_joins_to_the_whole(server):
    settings = {"seed": 1, "n": 3, "max_tokens": 20, "logprobs": True}
    whole = server.chat(HI, **settings)
    body = {"messages": HI, "stream": True, "stream_options": {"include_usage": True}, **settings}
    raw = events(server.fetch("/v1/chat/completions", body))
    *chunks, last = (ChatCompletionChunk.model_validate(event, strict=True) for event in raw)
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert set(raw[-1]["timings"]) == TIMINGS and len({event["id"] for event in raw}) == 1
    for choice in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert [e for c in own if c.logprobs for e in c.logprobs.content] == choice.logprobs.content

    with server.client.chat.completions.stream(model="any", messages=HI, **settings) as stream:
        stream.until_done()
        texts = [choice.message.content for choice in stream.current_completion_snapshot.choices]
    assert texts == [choice.message.content for choice in whole.choices]


@pytest.mark.parametrize(
    ("settings", "text", "reason", "count"),
    [
        ({"max_tokens": 2}, " cat cat", "length", 2),
        ({"max_tokens": 2, "echo": True}, "Pets: cat cat", "length", 2),
        ({"max_tokens": 0, "echo": True}, "Pets:", "length", 0),
        ({"stop": ["t cat c"]}, " ca", "stop", 3),
        ({"max_tokens": 2, "logit_bias": {"187": 100}}, "\ufffd", "length", 2),
        ({}, " cat" * 16, "length", 16),
    ],
)
def test_completions_streamed_and_whole(server, settings, text, reason, count):
    whole = server.complete("Pets:", **FORCED | settings)
    Completion.model_validate(whole.model_dump(), strict=True)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (text, reason)
    assert whole.usage.completion_tokens == count
    chunks = [
        chunk.choices[0] for chunk in server.complete("Pets:", stream=True, **FORCED | settings)
    ]
    assert ("".join(c.text for c in chunks), chunks[-1].finish_reason) == (text, reason)


def test_batches_with_choices(server):
    reply = server.complete(["One", "Two three"], n=2, seed=3, max_tokens=4)
    alone = [server.complete(p, n=2, seed=3, max_tokens=4) for p in ("One", "Two three")]
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert [c.text for c in reply.choices] == [c.text for one in alone for c in one.choices]
    assert reply.usage.prompt_tokens == 3


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.slow
def test_echo_scores_the_prompt_as_a_forward_pass_does(max_tokens):
    texts = ["The fox 🦊 jumps over the lazy dog, " * 3, "Hello there"]
    ids = transformers.AutoTokenizer.from_pretrained(SMOL)(texts).input_ids
    settings = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    with serving(SMOL, weights="full") as server:
        replies = [server.complete(prompts, **settings).choices for prompts in (texts, ids)]
        single = [server.complete(prompt, **settings).choices[0] for prompt in (texts[0], ids[0])]
    assert replies[0] == replies[1] and single == [replies[0][0]] * 2
    for choice, tokens, text in zip(replies[0], ids, texts, strict=True):
        table = choice.logprobs
        assert len(table.tokens) == len(table.top_logprobs) == len(tokens) + max_tokens
        assert "".join(table.tokens) == choice.text and choice.text.startswith(text)
        assert table.text_offset == list(accumulate(map(len, table.tokens[:-1]), initial=0))
        assert table.token_logprobs[0] is table.top_logprobs[0] is None
        theirs = log_softmax(their_logits(SMOL, tokens))[:-1]
        ours = table.token_logprobs[1 : len(tokens)]
        np.testing.assert_allclose(ours, theirs[np.arange(len(ours)), tokens[1:]], atol=0.02)
        best = [max(top.values()) for top in table.top_logprobs[1 : len(tokens)]]
        np.testing.assert_allclose(best, theirs.max(axis=1), atol=0.02)


def test_echo_hides_what_the_tokenizer_adds_and_there_is_one_bos(tiny_llama):
    with serving(tiny_llama) as server:
        choice = server.complete("the end", echo=True, logprobs=0, max_tokens=0).choices[0]
        assert "".join(choice.logprobs.tokens) == choice.text == "the end"
        assert server.chat(HI, max_tokens=1, **IDS).prompt_token_ids.count(1) == 1


def test_control_tokens_take_no_room_and_can_be_stops(server):
    settings = {"logit_bias": {"1": 100}, "max_tokens": 3, "logprobs": 0}
    [choice] = server.complete("Pets:", **settings).choices
    assert (choice.text, choice.logprobs.text_offset) == ("", [5, 5, 5])
    stopped = server.complete("Pets:", stop="<|im_start|>", **settings)
    assert (stopped.choices[0].finish_reason, stopped.usage.completion_tokens) == ("stop", 1)


def test_logprobs_come_before_the_filters(server):
    def first(**settings):
        return server.complete("A", logprobs=5, max_tokens=1, **settings).choices[0].logprobs

    assert first(extra_body={"top_k": 1}) == first(temperature=0) == first(top_p=0)
    assert sum(np.exp(list(first(top_p=0).top_logprobs[0].values()))) < 1


def test_equivalent_messages_give_one_prompt(server):
    def ids(*messages):
        return server.chat(list(messages), max_tokens=1, **IDS).prompt_token_ids

    parts = [{"type": "text", "text": "Hi"}, {"type": "text", "text": ""}]
    assert ids({"role": "user", "content": parts}) == ids(*HI)
    system = {"role": "system", "content": "Be brief."}
    assert ids(system | {"role": "developer"}, *HI) == ids(system, *HI) != ids(*HI)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    replay = {"role": "assistant", "tool_calls": [call]}
    assert ids(replay) == ids(replay | {"content": None}) == ids(replay | {"content": ""})


def test_what_real_clients_send_is_accepted(server):
    harmless = {
        "user": "u",
        "store": True,
        "tools": [],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "modalities": ["text"],
        "best_of": 1,
        "top_k": 10**9,
        "invented": [1],
    }
    nulls = dict.fromkeys(["stop", "n", "logit_bias", "top_p", "stream", "presence_penalty"])
    for seed in (0, -1):
        plain = server.chat(HI, max_tokens=8, seed=seed)
        assert (
            server.chat(HI, max_tokens=8, seed=seed, extra_body=harmless | nulls).choices
            == plain.choices
        )


DEEP_CALL = {"function": {"name": "f", "arguments": "[" * 700 + "]" * 700}}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"prompt": [49152]}, "prompt"),
        ({"prompt": [[1], [-1]]}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": "\x04"}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": None}, "prompt"),
        ({"prompt": HI}, "prompt"),
        ({"prompt": ["a"] * 3000}, "prompt"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"1": float("nan")}}, "logit_bias"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": "warm"}, "temperature"),
        ({"seed": 2**64}, "seed"),
        ({"logprobs": 21}, "logprobs"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
        ({"messages": HI, "add_generation_prompt": False}, "add_generation_prompt"),
        ({"messages": [{"role": "assistant", "tool_calls": [DEEP_CALL]}]}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": IMAGE}, "messages[0].content"),
        ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role"),
        ({"messages": HI, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": HI, "max_completion_tokens": -2}, "max_completion_tokens"),
        ({"messages": HI, "response_format": {"type": "yaml"}}, "response_format"),
        ({"messages": HI, "tools": [{"type": "function"}]}, "tools"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_requests_get_400_before_any_stream(server, change, param):
    path = "/v1/chat/completions" if "messages" in change else "/v1/completions"
    response = server.fetch(path, {"prompt": "Hi", "stream": True} | change)
    error = json.loads(response.text)["error"]
    assert (response.status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert param in error["message"]
    assert server.complete("Hi", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b"", 400),
        ("/v1/completions", b"[1]", 400),
        ("/v1/completions", b"\xff", 400),
        ("/v1/completions", b'{"prompt":' + b"[" * 100_000, 400),
        ("/v1/completions", b" " * (16 << 20) + b" ", 413),
        ("/v1/completions", None, 405),
        ("/v1/nothing", None, 404),
        ("/tokenize", b'{"prompt": "' + b"a" * 1_000_001 + b'"}', 400),
        ("/detokenize", b'{"tokens": [-1]}', 400),
    ],
    ids=lambda value: str(value)[:20],
)
def test_every_error_has_openais_shape(server, path, body, status):
    response = server.fetch(path, body)
    assert response.status == status
    assert set(json.loads(response.text)["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize("text", ["a " * 9000, "a " * 5_000_000], ids=["long", "huge"])
def test_a_prompt_past_the_context(server, text):
    with pytest.raises(openai.BadRequestError, match=r"\d{4,} tokens.*8192 tokens") as caught:
        server.complete(text)
    assert caught.value.code == "context_length_exceeded"


def test_cached_tokens_and_salts(server):
    def usage(**extra):
        return server.complete(random_tokens(100, seed=7), max_tokens=1, extra_body=extra).usage

    counts = [usage(), usage(), usage(cache_salt="a"), usage(cache_salt="a"), usage(cache_salt="b")]
    assert {count.prompt_tokens for count in counts} == {100}
    assert [count.prompt_tokens_details.cached_tokens for count in counts] == [0, 96, 0, 96, 0]


def test_models_and_tokenizer_routes(server):
    [model] = server.client.models.list()
    assert (model.id, model.max_model_len) == (SMOL, 8192)
    assert server.client.models.retrieve("any/name").id == SMOL
    theirs, text = transformers.AutoTokenizer.from_pretrained(SMOL), "<|im_start|>Héllo 世界"
    body = {"prompt": text, "add_special_tokens": False}
    tokens = json.loads(server.fetch("/tokenize", body).text)["tokens"]
    assert tokens == theirs(text).input_ids
    assert json.loads(server.fetch("/detokenize", {"tokens": tokens}).text) == {"prompt": text}
    info = json.loads(server.fetch("/tokenizer_info").text)
    assert all(info[k] == getattr(theirs, k) for k in ("bos_token", "eos_token", "chat_template"))
    assert "#/$defs" not in server.fetch("/openapi.json").text
    route = json.loads(server.fetch("/openapi.json").text)["paths"]["/v1/completions"]["post"]
    assert "model" in route["requestBody"]["content"]["application/json"]["schema"]["properties"]
