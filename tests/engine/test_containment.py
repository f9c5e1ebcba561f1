"""No request, and no failing step, stops the engine."""

import random
from unittest import mock

import pytest

from firstword import LLM, EngineError, RequestError, SamplingParams
from firstword.disk_cache.cache import DiskCache
from firstword.speculation.drafter import DraftBudget
from support.logits import assert_no_block_is_held, engine_of, random_tokens
from support.waiting import hook_steps

CONTEXT = 96
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


def test_a_step_that_fails_costs_only_the_requests_in_it(tiny_llama):
    prompts = [random_tokens(600, seed=1), random_tokens(700, seed=2)]
    with LLM(tiny_llama, prefix_cache=False) as llm:
        expected = [result.token_ids for result in llm.generate(prompts, GREEDY)]
    with LLM(tiny_llama) as llm:
        engine, service, steps = engine_of(llm), llm._service, []

        def fail_the_second_step(plan):
            steps.append(plan)
            if len(steps) == 2:
                raise RuntimeError("a broken step")

        with pytest.MonkeyPatch.context() as monkeypatch:
            hook_steps(monkeypatch, engine, fail_the_second_step)
            requests = [service.prepare([prompt], GREEDY) for prompt in prompts]
            failing, other = [service.submit(each) for each in requests]
            with pytest.raises(EngineError, match="a broken step"):
                failing.results()
            assert other.results()[0].token_ids == expected[1]
        [again] = llm.generate([prompts[0]], GREEDY)
        assert again.token_ids == expected[0] and again.cached_tokens == 256
    assert_no_block_is_held(engine)


def test_a_drafter_that_fails_costs_only_its_drafts(tiny_llama):
    with LLM(tiny_llama) as llm:
        [expected] = llm.generate("a b a b a b", GREEDY)
        with mock.patch.object(engine_of(llm).drafter, "propose", side_effect=KeyError) as propose:
            [result] = llm.generate("a b a b a b", GREEDY)
    assert propose.called and result.token_ids == expected.token_ids


def odd_request(chance):
    length = chance.choice([1, 16, 17, 33, CONTEXT - 15, CONTEXT - 2, CONTEXT - 1, CONTEXT])
    grammar = chance.choice([{}, {}, {"regex": "(the ){40}"}, {"choice": ["a b c " * 15]}])
    return random_tokens(length, seed=chance.randrange(2)), SamplingParams(
        seed=chance.randrange(1000),
        max_tokens=chance.choice([0, 0, 1, 2, 30, None]),
        n=chance.choice([1, 1, 3]),
        prompt_logprobs=chance.choice([None, None, 0, 2]),
        priority=chance.choice([0, 0, -1, 1]),
        **grammar,
    )


def outcome(results):
    return [(r.token_ids, r.finish_reason, r.prompt_logprobs) for r in results]


def answered_alone(model, chance):
    cases = []
    with LLM(model, max_context=CONTEXT, draft="off", prefix_cache=False) as llm:
        while len(cases) < 60:
            prompt, params = odd_request(chance)
            try:
                cases.append((prompt, params, outcome(llm.generate([prompt], params))))
            except RequestError as error:
                assert "context" in str(error)
    return cases


def run_together(model, cases, **options):
    """Checks the cases in a tiny pool, and returns the engine that ran them."""
    with LLM(model, max_context=CONTEXT, kv_memory="128tokens", **options) as llm:
        service, engine = llm._service, engine_of(llm)
        submissions = [service.submit(service.prepare([p], params)) for p, params, _ in cases]
        for submission, (_, _, expected) in zip(submissions, cases, strict=True):
            assert outcome(submission.results()) == expected
    assert_no_block_is_held(engine)
    return engine


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "qwen3_5_text", "lfm3", "deepseek_v3"])
@pytest.mark.parametrize("draft", ["lookup", "itself"])
@pytest.mark.slow
def test_odd_requests_together_end_as_each_does_alone(tiny_of, family, draft, monkeypatch, caplog):
    """The prompts reach the context's edge, where gpt2 has no more learned positions."""
    monkeypatch.setattr(
        DraftBudget, "is_worth", lambda self, _, rows=1, *__: rows <= self.rows_left
    )
    model = tiny_of(family)
    cases = answered_alone(model, random.Random(family + draft))
    run_together(model, cases, draft=model if draft == "itself" else draft)
    assert "failed" not in caplog.text


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "qwen3_5_text", "lfm3", "deepseek_v3"])
@pytest.mark.slow
def test_odd_requests_end_alike_with_a_disk_cache(tiny_of, family, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(DiskCache, "is_quicker", lambda *_: True)
    model, chance, hit_tokens = tiny_of(family), random.Random(family), 0
    cases = answered_alone(model, chance)
    for _ in range(3):
        chance.shuffle(cases)
        hit_tokens += run_together(
            model, cases, cache_dir=tmp_path, disk_cache="50MiB"
        ).disk.hit_tokens
    assert hit_tokens and "failed" not in caplog.text
