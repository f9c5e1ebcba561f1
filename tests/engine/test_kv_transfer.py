"""KV transfer needs only a runner's blocks, so it also works between two engines in one process."""

from dataclasses import replace

import pytest

from firstword import LLM, SamplingParams
from firstword.service import service
from firstword.service.model import open_model
from support.logits import drawn_logits, random_tokens, wait_for_release


def open_two_local_runners(name, options, **_):
    decoder, prefiller = (open_model(name, options.in_one_process()) for _ in range(2))
    return replace(decoder, runners=[decoder.runner, prefiller.runner]), []


def answer(llm, prompt, **settings):
    params = SamplingParams(seed=1, n=2, max_tokens=5, ignore_eos=True, logprobs=2, **settings)
    with drawn_logits() as logits:
        results = llm.generate(prompt, params)
    return [(r.logprobs, r.prompt_logprobs) for r in results], dict(logits)


@pytest.mark.parametrize("prompt_logprobs", [None, 2])
@pytest.mark.parametrize(
    "family", ["llama", "mistral", "gemma3_text", "qwen3_5_text", "lfm3", "deepseek_v3"]
)
def test_the_decoder_computes_only_the_end_of_a_prompt(
    tiny_of, family, prompt_logprobs, monkeypatch
):
    first = random_tokens(300)
    prompts = first, first + random_tokens(100, seed=1)
    with LLM(tiny_of(family), draft="off", prefix_cache=False) as llm:
        expected = [answer(llm, prompt, prompt_logprobs=prompt_logprobs) for prompt in prompts]

    monkeypatch.setattr(service, "open_with_drafters", open_two_local_runners)
    with LLM(tiny_of(family), prefill_replicas=1, kv_memory="1024tokens") as llm:
        router = llm._service._router
        decoder, prefiller = router.engines
        for prompt, wanted in zip(prompts, expected, strict=True):
            before = decoder.counters.computed_tokens
            assert answer(llm, prompt, prompt_logprobs=prompt_logprobs) == wanted
            # Each of the two answers takes at most two blocks of the prompt, and four decode steps.
            assert decoder.counters.computed_tokens - before <= 2 * (32 + 4)
        assert router.traffic.transfers == 2 and router.traffic.moved_bytes
        assert prefiller.counters.generated_tokens == 0
        wait_for_release(decoder, prefiller)


@pytest.mark.parametrize("tops", [(2, None, 0, 5), (None, 1)], ids=str)
def test_requests_that_share_a_transfer_get_the_logprobs_that_each_wants(
    tiny_of, tops, monkeypatch
):
    model, prompts = tiny_of("gemma3_text"), [random_tokens(100)] * len(tops)
    params = [SamplingParams(seed=1, max_tokens=1, prompt_logprobs=top) for top in tops]
    with LLM(model) as llm:
        expected = [result.prompt_logprobs for result in llm.generate(prompts, params)]
    monkeypatch.setattr(service, "open_with_drafters", open_two_local_runners)
    with LLM(model, prefill_replicas=1, kv_memory="1024tokens") as llm:
        assert [result.prompt_logprobs for result in llm.generate(prompts, params)] == expected
        assert llm._service._router.traffic.transfers == 1


def test_after_a_failed_copy_the_decoder_computes_the_prompt(tiny_llama, monkeypatch):
    prompt = random_tokens(300)
    with LLM(tiny_llama, draft="off") as llm:
        expected = answer(llm, prompt, prompt_logprobs=1)
    monkeypatch.setattr(service, "open_with_drafters", open_two_local_runners)
    with LLM(tiny_llama, prefill_replicas=1, kv_memory="1024tokens") as llm:
        router = llm._service._router
        router.engine.runner.copy_blocks = lambda source, theirs, own, done: done(None)
        assert answer(llm, prompt, prompt_logprobs=1) == expected
        assert router.traffic.transfers == 0 and router.engine.counters.computed_tokens > 300
        wait_for_release(*router.engines)
