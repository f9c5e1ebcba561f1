"""The Python that runs beside the kernels: the last step's text, and the next step's plan."""

import gc
import weakref
from dataclasses import replace
from unittest import mock

import pytest

from firstword import LLM, SamplingParams
from firstword.devices.cpu.runner import CpuRunner
from firstword.scheduling.ahead import PreparedStep
from firstword.scheduling.batch import Batch
from firstword.service.answer import Answer
from support.logits import assert_no_block_is_held, drawn_logits, engine_of, random_tokens
from support.waiting import hook_steps, wait_until

PLAIN = SamplingParams(seed=0, temperature=1, max_tokens=150, ignore_eos=True, logprobs=1)
MIXED = [
    PLAIN,
    replace(PLAIN, seed=1, max_tokens=40, ignore_eos=False, min_tokens=30, logit_bias={7: 2.0}),
    replace(PLAIN, seed=2, max_tokens=90, frequency_penalty=0.5),
    replace(PLAIN, seed=3, stop=["the"]),
    replace(PLAIN, seed=4, max_tokens=60, ignore_eos=False, regex="[a-z ]{200}"),
]
PROMPTS = [random_tokens(length, seed=length) for length in (1, 15, 16, 21, 40)]


def answer_all(model, **options):
    with (
        LLM(model, **options) as llm,
        drawn_logits() as logits,
        mock.patch.object(
            PreparedStep, "plan", autospec=True, side_effect=PreparedStep.plan
        ) as used,
    ):
        results = llm.generate(PROMPTS, MIXED)
        engine = engine_of(llm)
        assert_no_block_is_held(engine)
    answers = [(r.text, r.token_ids, r.logprobs, r.finish_reason) for r in results]
    return (dict(logits), answers), used.call_count


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("options", [{"draft": "off"}, {}, {"kv_memory": "256tokens"}], ids=str)
def test_logits_are_identical_with_and_without_overlap(tiny_of, family, options):
    expected, prepared_steps = answer_all(tiny_of(family), threads=1, draft="off")
    assert prepared_steps == 0
    got, prepared_steps = answer_all(tiny_of(family), threads=2, **options)
    assert got == expected and prepared_steps > 0


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_prepared_plan_is_the_one_that_would_have_been_made(tiny_of, family):
    complete, compared = PreparedStep.plan, []

    def compare(prepared):
        plan, chunks = complete(prepared), prepared.batch.chunks
        fresh = Batch.of(chunks)
        usual = fresh.plan(engine.scheduler.caches)
        draws = [engine.jobs[chunk.sequence].task.draws([])[0] for chunk in chunks]
        assert (prepared.batch.size, plan.draws) == (fresh.size, draws)
        assert replace(plan, tables=()) == replace(usual, tables=())
        for group, ours, theirs in zip(
            engine.runner.groups, plan.tables, usual.tables, strict=True
        ):
            read = -(group.window // 16 + 1) if group.window else 0  # blocks that may be read
            assert [table[read:] for table in ours] == [table[read:] for table in theirs]
        compared.append(plan)
        return plan

    with LLM(tiny_of(family), threads=2, draft="off") as llm:
        engine = engine_of(llm)
        with mock.patch.object(PreparedStep, "plan", compare):
            llm.generate(PROMPTS[1:3], PLAIN)
    assert len(compared) > 140


@pytest.mark.parametrize(
    ("stop", "has_neighbour", "order"),
    [
        ((), False, "start take wait"),
        (["\0"], False, "take start wait"),
        ((), True, "take start wait"),
    ],
)
def test_text_is_made_during_the_next_step_unless_it_can_stop_it_or_would_wait(
    tiny_llama, monkeypatch, stop, has_neighbour, order
):
    events, take = [], Answer.take
    if has_neighbour:
        monkeypatch.setattr(CpuRunner, "waits_for_another_model", True)
    monkeypatch.setattr(Answer, "take", lambda *args: events.append("take") or take(*args))
    with LLM(tiny_llama, threads=2, draft="off") as llm:
        engine = engine_of(llm)
        hook_steps(monkeypatch, engine, lambda plan: events.append("wait"))
        start = engine.runner.start
        monkeypatch.setattr(engine.runner, "start", lambda p: events.append("start") or start(p))
        llm.generate([3, 4], replace(PLAIN, max_tokens=2, stop=stop))
    assert events == f"start wait {order} take".split()


def test_text_that_fails_during_a_step_costs_only_its_own_request(tiny_llama, monkeypatch):
    take = Answer.take

    def fail_at_the_fifth_token(answer, token, logprob):
        if answer._params.seed == 1 and len(answer._tokens) == 4:
            raise RuntimeError("broken text")
        return take(answer, token, logprob)

    with LLM(tiny_llama, threads=2) as llm:
        [expected] = llm.generate(PROMPTS[1], PLAIN)
        monkeypatch.setattr(Answer, "take", fail_at_the_fifth_token)
        service = llm._service
        other, failing = (
            service.submit(service.prepare([PROMPTS[1]], replace(PLAIN, seed=seed)))
            for seed in (0, 1)
        )
        with pytest.raises(RuntimeError, match="broken text"):
            failing.results()
        assert other.results()[0].logprobs == expected.logprobs
        assert_no_block_is_held(engine_of(llm))


def test_an_idle_engine_keeps_nothing_of_a_cancelled_answer(tiny_llama, monkeypatch):
    with LLM(tiny_llama, threads=2, draft="off") as llm:
        engine, jobs = engine_of(llm), []

        def cancel(plan):
            jobs.extend(map(weakref.ref, engine.jobs.values()))
            llm._service._router.abort(list(engine.jobs.values()))

        hook_steps(monkeypatch, engine, cancel)
        with llm._service.submit(llm._service.prepare([PROMPTS[1]], PLAIN)):
            wait_until(lambda: engine.counters.aborted)
        wait_until(lambda: gc.collect() is not None and not jobs[0](), seconds=10)
