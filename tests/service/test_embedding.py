"""The library's embed and rerank: bit-identical results, scheduling and errors."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from firstword import LLM, AsyncLLM, EngineError, RequestError
from firstword.devices.cpu.isa import runnable_isas
from support.checkpoints import copy_of, edit_json
from support.encoders import TEXTS, our_vectors, save_reranker, save_transformer
from support.waiting import wait_until

MANY = [f"the text {'and on ' * (index * 7 % 50)}{'x' * (index % 5)}" for index in range(70)]


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    save_transformer("modernbert", folder, max_position_embeddings=2000)
    edit_json(folder / "tokenizer_config.json", model_max_length=2000)
    return folder


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with LLM(save_reranker("bert", tmp_path_factory.mktemp("reranker"))) as llm:
        yield llm


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert", "qwen3", "gemma3_text"])
def test_a_vector_is_bit_identical_however_it_is_computed(embedder_of, family, monkeypatch):
    model, texts = embedder_of(family), TEXTS + MANY
    with LLM(model, threads=1) as llm:
        alone = np.concatenate([llm.embed(text, truncate=True) for text in texts])
    with LLM(model, threads=3) as llm, ThreadPoolExecutor(4) as threads:
        orders = [np.random.default_rng(seed).permutation(len(texts)) for seed in range(4)]
        batches = threads.map(lambda o: llm.embed([texts[i] for i in o], truncate=True), orders)
        for order, vectors in zip(orders, batches, strict=True):
            assert_array_equal(vectors, alone[order])
    for name in runnable_isas():
        monkeypatch.setenv("FIRSTWORD_ISA", name)
        assert_array_equal(our_vectors(model, weights="q8"), alone[: len(TEXTS)])


def test_the_real_model_is_bit_identical_alone_and_in_a_batch(mini):
    alone = np.concatenate([mini.embed(text, truncate=True) for text in TEXTS])
    assert_array_equal(mini.embed(TEXTS[::-1] * 2, truncate=True)[:6], alone[::-1])


def hold_steps(llm, monkeypatch, runner_name="runner"):
    """Records the lengths of each step's texts, and holds the first step until it is let go."""
    runner, steps, go = getattr(llm._service._engine, runner_name), [], threading.Event()
    outputs = runner.outputs

    def held(plan):
        steps.append(np.diff(plan.row_offsets).tolist())
        assert go.wait(60)
        return outputs(plan)

    monkeypatch.setattr(runner, "outputs", held)
    return steps, go


def test_queries_share_a_step_and_pass_a_bulk_job(embedder_of, monkeypatch):
    with LLM(embedder_of("bert")) as llm:
        steps, go = hold_steps(llm, monkeypatch)
        bulk = llm._service.embed(["on " * 58] * 40)
        wait_until(lambda: steps)
        queries = [llm._service.embed(text) for text in ("the", "the text")]
        go.set()
        assert [len(each.result()) for each in (bulk, *queries)] == [40, 1, 1]
        assert steps[:3] == [[60] * 4, [3, 4], [60] * 4]


def test_a_query_runs_within_the_step_of_a_long_text(long_model, monkeypatch):
    with LLM(long_model) as llm:
        expected = llm.embed(["on " * 1500, "the"])
        steps, go = hold_steps(llm, monkeypatch, "_long_runner")
        long, order = llm._service.embed("on " * 1500), []
        wait_until(lambda: steps)
        short = llm._service.embed("the")
        for name, each in {"long": long, "short": short}.items():
            each.rows.add_done_callback(lambda _, name=name: order.append(name))
        go.set()
        assert_array_equal(np.concatenate([long.result(), short.result()]), expected)
        assert order[0] == "short"
    assert_allclose(
        our_vectors(long_model, ["on " * 1500], backend="reference"),
        our_vectors(long_model, ["on " * 1500]),
        atol=2e-3,
    )


def test_cancelling_stops_the_work_and_closing_fails_it(embedder_of, monkeypatch):
    async def cancel(llm):
        task = asyncio.create_task(llm.embed(["on " * 200] * 50))
        while not steps:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.sleep(0.05)
        go.set()
        return await llm.embed("the")

    with AsyncLLM(embedder_of("bert")) as llm:
        steps, go = hold_steps(llm, monkeypatch)
        assert asyncio.run(cancel(llm)).shape == (1, 72)
        assert steps == [[202], [3]]
        unfinished = llm._service.embed(["on " * 200] * 2000)
    with pytest.raises(EngineError, match="shut down"):
        unfinished.result()


def test_a_step_that_fails_costs_only_its_requests(embedder_of, monkeypatch):
    with LLM(embedder_of("bert")) as llm:
        expected = llm.embed("the")
        with monkeypatch.context() as patch:
            patch.setattr(llm._service._engine.runner, "outputs", lambda plan: 1 / 0)
            with pytest.raises(EngineError, match="ZeroDivisionError"):
                llm.embed(MANY)
        assert_array_equal(llm.embed("the"), expected)


def test_a_text_past_the_limit_is_refused_unless_it_may_be_cut(mini):
    assert mini.embed("word " * 254).shape == (1, 384)
    with pytest.raises(RequestError, match=r"index 1 has 257 tokens, but the model's limit is 256"):
        mini.embed(["fine", "word " * 255])
    with pytest.raises(RequestError, match=r"has more than \d+ tokens"):
        mini.embed("word " * 3_000_000)
    longer = ["word " * 255, "word " * 3_000_000, " " * 120_000 + "word " * 300]
    assert_array_equal(mini.embed(longer, truncate=True), mini.embed(["word " * 254] * 3))


def test_texts_may_come_in_any_collection_or_as_token_ids(mini):
    expected = mini.embed(["hello", "world"])
    for texts in (("hello", "world"), iter(["hello", "world"]), np.array(["hello", "world"])):
        assert_array_equal(mini.embed(texts), expected)
    assert_array_equal(mini.embed(np.array([[101, 7592, 102], [101, 2088, 102]])), expected)
    assert_array_equal(mini.embed([101, 7592, 102]), expected[:1])
    assert mini.embed([]).shape == (0, 384)


def test_fewer_dimensions_are_normalized_again(mini):
    [whole], [part] = mini.embed("hello"), mini.embed("hello", dimensions=32)
    assert_allclose(part, whole[:32] / np.linalg.norm(whole[:32]), atol=1e-6)


@pytest.mark.parametrize(
    ("texts", "settings", "message"),
    [
        (["a", None], {}, "index 1 must be text or token ids"),
        ([float("nan"), "a"], {}, "index 0 must be text"),
        (SimpleNamespace(columns=["text"]), {}, "one column of the data frame"),
        (b"bytes", {}, "must be text or token ids"),
        (["a", "\ud800"], {}, "index 1 holds a lone surrogate"),
        ([[15339, 1917]], {}, "check_embedding_ctx_length=False"),
        ([[101, 99999, 102]], {}, "run from 0 to 30521.*check_embedding_ctx_length"),
        ([[]], {}, "not from this model's tokenizer"),
        ("a", {"dimensions": 385}, "from 1 to 384"),
        ("a", {"dimensions": 0}, "from 1 to 384"),
        ("a", {"prompt_name": "other"}, "It has: query, document"),
        ("a", {"truncate": "no"}, "true or false"),
    ],
)
def test_bad_input_is_refused(mini, texts, settings, message):
    with pytest.raises(RequestError, match=message):
        mini.embed(texts, **settings)


def test_a_model_that_was_trained_on_lowercase_gets_it(embedder_of, tmp_path):
    model = copy_of(embedder_of("qwen3"), tmp_path)
    edit_json(model / "sentence_bert_config.json", do_lower_case=True)
    assert_array_equal(
        our_vectors(model, ["The Text"]), our_vectors(embedder_of("qwen3"), ["the text"])
    )


def test_reranking_cuts_the_document_and_never_the_query(reranker):
    query = "the " * 200
    [cut, fitting] = reranker.rerank(query, ["on " * 97 + "and " * 500, "on " * 97])
    assert (cut.index, fitting.index) == (0, 1) and cut.score == fitting.score
    assert reranker.rerank(query, []) == []
    with pytest.raises(RequestError, match=r"no room for a document.*the limit is 300"):
        reranker.rerank("the " * 297, ["on"])
    for arguments in ((None, ["a"]), ("a", "text"), ("a", [1]), ("a", ["a"], 0)):
        with pytest.raises(RequestError, match="must be"):
            reranker.rerank(*arguments)


def test_each_kind_of_model_refuses_the_work_of_the_others(mini, reranker, tiny_llama):
    hello = [{"role": "user", "content": "Hello"}]
    with LLM(tiny_llama) as llm:
        for call, message in (
            (lambda: mini.chat(hello), "is an embedding model. It generates no text"),
            (lambda: mini.stream("Hello"), "It generates no text"),
            (lambda: mini.rerank("a", ["b"]), "that needs a reranker"),
            (lambda: reranker.embed("a"), "is a reranker. It makes no embeddings"),
            (lambda: llm.embed("a"), "is a language model. It makes no embeddings"),
            (lambda: llm.rerank("a", ["b"]), "It does not rerank"),
        ):
            with pytest.raises(RequestError, match=message):
                call()


def test_async_embed_and_rerank_equal_the_blocking_ones(mini, reranker):
    async def both():
        async with AsyncLLM(mini._service.name) as a, AsyncLLM(reranker._service.name) as b:
            assert a.fingerprint == mini.fingerprint
            return await a.embed(MANY[:3], dimensions=9), await b.rerank("the", MANY, top_n=3)

    vectors, best = asyncio.run(both())
    assert_array_equal(vectors, mini.embed(MANY[:3], dimensions=9))
    assert best == reranker.rerank("the", MANY)[:3]
