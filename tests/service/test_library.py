"""LLM and AsyncLLM, as a program uses them to generate text."""

import asyncio
import gc
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from firstword import LLM, AsyncLLM, EngineError, OptionError, RequestError, SamplingParams
from firstword.sampling.sampler import Sampler
from support.checkpoints import SMOL
from support.logits import engine_of, random_tokens
from support.waiting import wait_until

ENDLESS = SamplingParams(max_tokens=8000, ignore_eos=True)
SEEDED = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def llm(tiny_llama):
    with LLM(tiny_llama) as llm:
        yield llm


def totals(llm):
    return llm._service.stats().totals


def test_generate_batches_its_prompts(llm):
    prompts = ["the", [5, 6, 7], HELLO] * 100
    results = llm.generate(prompts, SEEDED)
    assert totals(llm)["steps"] < 100
    alone = [llm.generate("the", SEEDED)[0], llm.generate([5, 6, 7], SEEDED)[0]]
    alone.append(llm.chat(HELLO, SEEDED))
    assert [r.token_ids for r in results] == [r.token_ids for r in alone] * 100
    assert llm.generate([]) == []


def test_calls_from_several_threads(llm):
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda i: "".join(llm.stream([i + 5], SEEDED)), range(24)))
    assert texts == [r.text for r in llm.generate([[i + 5] for i in range(24)], SEEDED)]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_choices_differ_and_share_their_prompt(tiny_llama, prefix_cache):
    with LLM(tiny_llama, prefix_cache=prefix_cache, draft="off") as llm:
        results = llm.generate(random_tokens(321), SamplingParams(n=4, max_tokens=5, min_tokens=5))
        assert [r.choice for r in results] == [0, 1, 2, 3]
        assert len({tuple(r.token_ids) for r in results}) == 4
        assert totals(llm)["computed_tokens"] == 320 + 4 * 5


def test_a_caller_may_change_the_prompt_ids_of_one_choice_alone(llm):
    params = SamplingParams(n=2, max_tokens=2, ignore_eos=True)
    pieces = list(llm.stream([5, 6, 7], params))
    holders = [piece for piece in pieces if piece.prompt_token_ids]
    holders += [piece.result for piece in pieces if piece.result]
    holders += llm.generate([5, 6, 7], params)
    for holder in holders:
        holder.prompt_token_ids.append(8)
    assert [holder.prompt_token_ids for holder in holders] == [[5, 6, 7, 8]] * 6


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_may_send_a_huge_text():
    script = """
import sys, threading, firstword
llm = firstword.LLM(sys.argv[1])
def ask():
    threading.main_thread().join()
    print(len(llm.generate(" " * 60_000, firstword.SamplingParams(max_tokens=1))))
threading.Thread(target=ask).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script, SMOL], text=True) == "1\n"


def test_a_second_turn_reuses_the_first(llm):
    [first] = llm.generate(random_tokens(50), SEEDED)
    [second] = llm.generate([*first.prompt_token_ids, *first.token_ids, 9], SEEDED)
    assert (first.cached_tokens, second.cached_tokens) == (0, 64)


def test_scoring_behind_one_prompt_is_cheap_and_exact(llm):
    def scored(ending, **settings):
        params = SamplingParams(max_tokens=0, **{"prompt_logprobs": 1} | settings)
        return llm.generate(random_tokens(200) + ending, params)[0]

    scored([5], prompt_logprobs=3)
    warm, cold = scored([6, 7]), scored([6, 7], cache_salt="fresh")
    assert (warm.cached_tokens, cold.cached_tokens) == (176, 0)
    assert warm.prompt_logprobs == cold.prompt_logprobs
    assert len(scored([6], prompt_logprobs=5).prompt_logprobs[1].top) == 5


def test_default_lengths_and_the_context_limit(tiny_llama):
    with LLM(tiny_llama, max_context=64) as llm:
        params = SamplingParams(ignore_eos=True)
        assert len(llm.generate("the", params)[0].token_ids) == 16
        for result in (llm.chat(HELLO, params), llm.generate([5] * 63, ENDLESS)[0]):
            assert len(result.prompt_token_ids + result.token_ids) == 64
            assert result.finish_reason == "length"
        with pytest.raises(RequestError, match=r"70 tokens.*64 tokens"):
            llm.generate([5] * 70)


def test_a_small_pool_lowers_the_context_with_a_notice(tiny_llama, caplog):
    with LLM(tiny_llama, kv_memory="32tokens") as llm:
        assert len(llm.generate([5], ENDLESS)[0].token_ids) == 31
    assert "context limit is 32" in caplog.text


@pytest.mark.parametrize(
    "prompt",
    ["", "\x04", "\ud800", [[]], [49152], [-1], [1.5], [True], None, [{"role": "user"}], [{}]],
    ids=repr,
)
def test_a_bad_prompt_costs_only_itself(smol, prompt):
    with pytest.raises(RequestError):
        smol.generate(prompt)
    assert smol.generate("Hi", SamplingParams(max_tokens=1))[0].token_ids


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"wieghts": "q8"}, "Try weights"),
        ({"threads": 1.5}, "whole number"),
        ({"max_context": 5000}, "limit is 1024"),
        ({"kv_memory": "1"}, "at least 16 tokens"),
        ({"kv_memory": "1GiBtokens"}, "a size such as"),
        ({"kv_memory": "900TiB"}, "Lower it"),
    ],
)
def test_bad_options(tiny_llama, options, words):
    with pytest.raises(OptionError, match=words):
        LLM(tiny_llama, **options)


def test_keywords_come_before_variables(tiny_llama, monkeypatch):
    monkeypatch.setenv("FIRSTWORD_THREADS", "3")
    monkeypatch.setenv("FIRSTWORD_MAX_CONTEXT", "99")
    monkeypatch.setenv("FIRSTWORD_NO_PREFIX_CACHE", "1")
    with LLM(tiny_llama, threads=1) as llm:
        options = llm._service.options
    assert (options.threads, options.max_context, options.prefix_cache) == (1, 99, False)


def test_dropping_a_stream_stops_its_work(smol):
    before = totals(smol)["generated_tokens"]
    for _ in smol.stream("Hi", ENDLESS):
        break
    wait_until(lambda: not engine_of(smol).jobs)
    assert totals(smol)["kv_used_bytes"] == 0
    assert totals(smol)["generated_tokens"] - before < 100


def test_a_fault_in_sampling_fails_that_request_only(smol):
    expected = smol.generate("Hi", SEEDED)[0].text
    next_draw = Sampler.next_draw

    def faulty(self):
        return 1 / 0 if self._params.seed == 13 else next_draw(self)

    with mock.patch.object(Sampler, "next_draw", faulty):
        stream = smol.stream("Hi", SEEDED)
        first = next(stream)
        with pytest.raises(ZeroDivisionError):
            smol.generate("Ho", SamplingParams(seed=13))
        assert first + "".join(stream) == expected


def test_a_dead_engine_fails_its_callers(llm):
    engine_of(llm).scheduler.schedule = None
    for _ in range(2):
        with pytest.raises(EngineError, match="stopped"):
            llm.generate("the")


def test_closing_fails_open_streams_and_frees_the_model():
    llm = LLM(SMOL)
    runner = weakref.ref(engine_of(llm).runner)
    stream = llm.stream("Hi", ENDLESS)
    next(stream)
    llm.close()
    with pytest.raises(EngineError, match="shut down"):
        list(stream)
    assert runner() is None


def test_a_forgotten_llm_stops_its_thread(tiny_llama):
    before = threading.active_count()
    LLM(tiny_llama).generate("the")
    gc.collect()
    wait_until(lambda: threading.active_count() <= before)


def test_another_process_gets_an_error_instead_of_a_hang(llm):
    with mock.patch("os.getpid", lambda: -1), pytest.raises(EngineError, match="fork"):
        llm.generate("the")


def test_an_idle_engine_uses_no_cpu(llm):
    llm.generate("the")
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(1)
    assert time.process_time() - before < 0.1


def test_async_equals_sync_and_cancels(smol):
    async def main():
        async with AsyncLLM(SMOL) as llm:
            endless = asyncio.create_task(llm.generate("Hi", ENDLESS))
            many, one = await asyncio.gather(
                llm.generate(["A", "B"], SEEDED), llm.chat(HELLO, SEEDED)
            )
            streamed = "".join([piece async for piece in llm.stream("A", SEEDED)])
            endless.cancel()
            await asyncio.to_thread(wait_until, lambda: not engine_of(llm).jobs)
            assert totals(llm)["aborted"] == 1
            return [result.text for result in (*many, one)] + [streamed]

    assert asyncio.run(main()) == [r.text for r in smol.generate(["A", "B", HELLO, "A"], SEEDED)]


def test_an_error_among_many_prompts_gives_the_index(tiny_llama):
    with (
        LLM(tiny_llama) as llm,
        pytest.raises(RequestError, match=r"At index 2 .* 3002 tokens") as caught,
    ):
        llm.generate(["a", "b", "c" * 3000])
    assert caught.value.code == "context_length_exceeded"
