"""One server with a chat model, its adapters, an embedder and a reranker."""

import json
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from firstword import LLM, SamplingParams
from firstword.checkpoint import hub
from firstword.service.offers import Offer
from firstword.service.registry import Registry
from support.checkpoints import GPT2, SMOL
from support.commands import require
from support.encoders import MINI, RERANKER
from support.memory_limit import memory_limit
from support.serving import serving, serving_process, serving_registry
from support.waiting import wait_until

GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def team(tiny_llama, tiny_of, tiny_adapters):
    offers = [
        Offer("embed", MINI),
        Offer("chat", str(tiny_llama), {"lora": tiny_adapters}),
        Offer("Other:7b", str(tiny_of("qwen2"))),
        Offer("rerank", RERANKER),
        Offer("broken", "/no/such/model"),
    ]
    with serving_registry(Registry(offers)) as endpoint:
        yield endpoint


def reply_of(server, path, body=None, **headers):
    return json.loads(server.fetch(path, body, **headers).text)


def test_the_list_loads_nothing(team):
    models = team.client.models.list().data
    assert [m.id for m in models] == [
        "embed",
        "chat",
        "all",
        "some",
        "Other:7b",
        "rerank",
        "broken",
    ]
    assert (models[0].max_model_len, models[2].parent) == (256, "chat")
    assert not any(entry.service for entry in team.state.registry.entries)
    assert team.fetch("/health").status == 200


def test_each_name_gets_the_answer_of_its_own_model(team, tiny_llama, tiny_of, tiny_adapters):
    def expected(model, **more):
        with LLM(model, lora=tiny_adapters if more else None) as llm:
            return llm.generate("the", SamplingParams(**GREEDY, **more))[0].text

    texts = {"chat": expected(tiny_llama), "Other:7b": expected(tiny_of("qwen2"))}
    texts |= {name: expected(tiny_llama, adapter=name) for name in tiny_adapters}
    with ThreadPoolExecutor(4) as clients:
        replies = list(clients.map(lambda name: team.complete("the", name, **GREEDY), texts))
    assert {each.model: each.choices[0].text for each in replies} == texts
    assert len({each.system_fingerprint for each in replies}) == 4
    assert team.metric("answers_total", model="some") == 1
    assert team.metric("generated_tokens_total", model="chat") == 18
    assert team.metric("model_loaded", model="broken") == 0


def test_other_spellings_of_a_name(team, tiny_llama):
    spellings = {"CHAT:latest": "chat", "other": "Other:7b", str(tiny_llama): "chat"}
    assert {name: team.client.models.retrieve(name).id for name in spellings} == spellings


def test_a_request_without_a_name_gets_the_first_model_that_can_answer(team):
    assert reply_of(team, "/v1/completions", {"prompt": "the"})["model"] == "chat"
    assert reply_of(team, "/v1/embeddings", {"input": "the"})["model"] == "embed"
    assert reply_of(team, "/v1/rerank", {"query": "a", "documents": ["b"]})["model"] == "rerank"
    assert reply_of(team, "/tokenizer_info?model=chat")["bos_token"] == "<s>"


def test_wrong_names(team, tiny_of):
    for name in ("gpt-4", str(tiny_of("mistral")), SMOL):  # a request opens no path or hub id
        with pytest.raises(openai.NotFoundError, match="These are served: embed, chat, all"):
            team.chat("Hi", name)
    message = {"model": "x", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    assert reply_of(team, "/v1/messages", message)["error"]["type"] == "not_found_error"
    assert team.fetch("/v1/completions", {"model": ["chat"], "prompt": "a"}).status == 404
    with pytest.raises(openai.BadRequestError, match="embed is an embedding model"):
        team.chat("Hi", "embed")
    with pytest.raises(openai.BadRequestError, match="is an adapter"):
        team.client.embeddings.create(model="all", input="Hi")
    with pytest.raises(openai.InternalServerError, match="broken failed to load"):
        team.chat("Hi", "broken")
    wait_until(lambda: not any(e.leases or e.waiting for e in team.state.registry.entries))


def test_the_live_view_knows_each_model(team):
    team.complete("the", "Other:7b")
    status = reply_of(team, "/ui/status?model=Other:7b")
    assert status["answers"] and {"name": "broken", "is_loaded": False} in status["models"]
    assert reply_of(team, "/ui/status")["model"] == "chat"
    assert "no file" in reply_of(team, "/ui/status?model=broken")["trouble"]


def test_loading_for_a_request_never_asks_the_hub(tiny_llama, monkeypatch):
    asked = []

    def model_info(*arguments, **_):
        asked.append(arguments[1])
        raise OSError("The hub is out of reach.")

    monkeypatch.setattr("huggingface_hub.HfApi.model_info", model_info)
    registry = Registry([Offer("a", str(tiny_llama)), Offer("b", "no/such")])
    with serving_registry(registry) as server:
        assert "firstword pull no/such" in server.fetch("/tokenize", {"model": "b"}).text
    assert asked == ["no/such"] and hub._may_download.get()  # only the start has asked


def test_the_log_has_reasons_and_no_text(tiny_llama, tmp_path, caplog):
    (tmp_path / "t").write_text("{{ raise_exception(messages[0].content) }}")
    secret = {"role": "user", "content": "SECRET"}
    bodies = [
        ("/v1/completions", {"prompt": "SECRET", "max_tokens": 2, "ignore_eos": True}),
        ("/v1/completions", {"prompt": "SECRET" * 400}),
        ("/v1/completions", {"prompt": "a", "top_p": 7}),
        ("/v1/completions", {"prompt": [1, "SECRET"]}),
        ("/v1/completions", {"prompt": "a", "regex": "(SECRET", "grammar": "SECRET"}),
        ("/v1/chat/completions", {"messages": [secret]}),
        ("/v1/chat/completions", b"SECRET"),
        ("/api/chat", {"messages": [secret], "options": {"temperature": "SECRET"}}),
    ]
    with serving(tiny_llama, chat_template=tmp_path / "t") as server, caplog.at_level(logging.INFO):
        ids = [server.fetch(*each).headers["x-request-id"] for each in bodies]
        given = {"X-Request-Id": "trace-7"}
        assert server.fetch("/v1/models", **given).headers["x-request-id"] == "trace-7"
        assert (
            server.fetch("/nowhere", **{"X-Request-Id": "a 200"}).headers["x-request-id"] != "a 200"
        )
        wait_until(lambda: not server.state.open_requests)
    lines = [next(line for line in caplog.messages if line.startswith(each)) for each in ids]
    counts = r"8 prompt tokens \(0 cached\), 2 generated, TTFT [\d.]+ s"
    assert re.fullmatch(
        rf"\S+ POST /v1/completions 200 [\d.]+ s, model {tiny_llama}, {counts}", lines[0]
    )
    assert "error: The prompt has 2402 tokens" in lines[1] and "top_p must be a number" in lines[2]
    assert all(" 400 " in line and "error: " in line for line in lines[1:])
    assert "SECRET" not in caplog.text


@pytest.mark.slow
def test_a_bare_server_offers_what_is_on_the_machine(tiny_llama, tiny_of, tmp_path):
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "FIRSTWORD_CACHE_DIR": str(tmp_path)}
    LLM(tiny_llama, cache_dir=tmp_path).close()
    with serving_process("--log-format=json", env=environment) as server:
        names = lambda: [model.id for model in server.client.models.list()]  # noqa: E731
        assert names() == [str(tiny_llama)] and server.chat("Hi", tiny_llama.name, **GREEDY).choices
        LLM(tiny_of("qwen2"), cache_dir=tmp_path).close()
        wait_until(lambda: len(names()) == 2)
        lines = list(map(json.loads, server.log().splitlines()))
    [line] = (line for line in lines if line.get("path") == "/v1/chat/completions")
    assert {"time", "request_id", "model", "status", "prompt_tokens", "ttft_s"} <= line.keys()


@pytest.mark.slow
def test_three_real_models_in_memory_for_two(tmp_path):
    models = {"a": (SMOL, "q8"), "b": (GPT2, "q8"), "c": (SMOL, "full")}
    prompts = [f"Number {index}. " * 20 for index in range(3)]
    expected = {}
    for name, (model, weights) in models.items():
        with LLM(model, weights=weights) as llm:
            expected[name] = [each.text for each in llm.generate(prompts, SamplingParams(**GREEDY))]
    config = "max-context = 1024\n" + "".join(
        f'[models.{name}]\nmodel = "{model}"\nweights = "{weights}"\n'
        for name, (model, weights) in models.items()
    )
    (path := tmp_path / "three.toml").write_text(config)
    limit = 1000 << 20
    with memory_limit(limit) as prefix:
        require(prefix, "the right to make a cgroup")
        with (
            serving_process("--config", path, prefix=prefix) as server,
            ThreadPoolExecutor(6) as pool,
        ):

            def client(name):
                return [server.complete(each, name, **GREEDY).choices[0].text for each in prompts]

            names = [*models] * 2
            assert list(pool.map(client, names)) == [expected[name] for name in names]
            assert sum(server.metric("model_loaded", model=name) for name in models) == 2
            # This counts the mapped weights too, which the cgroup would only page out.
            with open(f"/proc/{server.process.pid}/status") as status:
                assert int(re.search(r"VmHWM:\s+(\d+)", status.read())[1]) << 10 < limit
            assert "needs its memory" in server.log()


def test_a_bad_adapter_costs_only_its_own_name(tiny_llama, tiny_adapters, tmp_path):
    lora = {"bad": str(tmp_path), "good": tiny_adapters["all"]}
    offers = [Offer("chat", str(tiny_llama), {"lora": lora}), Offer("other", str(tiny_llama))]
    with serving_registry(Registry(offers)) as server:
        for name in ("chat", "good"):
            assert server.complete("the", name, **GREEDY).model == name
        failed = server.fetch("/v1/completions", {"model": "bad", "prompt": "the"})
        assert failed.status == 500 and "adapter_config.json" in failed.text
