"""The native sampling stage against its specification, `edited_logits`."""

from dataclasses import replace

import numpy as np
import pytest

from firstword import LLM, EngineError, SamplingParams
from firstword.devices.cpu.stages import HEAD_ROWS
from firstword.devices.reference import edited_logits
from firstword.step import Draw, LogitEdits, Sample
from support.checkpoints import VOCAB
from support.draws import NO_EDITS, NO_MASK, random_draw
from support.logits import assert_no_block_is_held, engine_of, plan_for, random_tokens


def specified(isa, raw, draw):
    """The token comes from the edited logits, and its log-probabilities from the raw ones."""
    raw = raw[: draw.vocab_size]
    plain = draw._replace(edits=None, vocab_size=None)
    edited = edited_logits(raw, draw.edits)
    token, _, _ = isa.sample(edited, plain._replace(top_logprobs=None))
    return Sample(*isa.sample(raw, plain._replace(given_token=token))) if token >= 0 else None


@pytest.mark.parametrize("threads", [1, 3])
def test_a_step_samples_as_specified(isa, threads, tiny_llama, monkeypatch):
    monkeypatch.setenv("FIRSTWORD_ISA", isa.name)
    rng, ends = np.random.default_rng(threads), []
    with LLM(tiny_llama, threads=threads) as llm:
        runner = engine_of(llm).runner
        plan = plan_for(runner.groups, [(random_tokens(2 * HEAD_ROWS + 5), 0, range(7))])
        rows = [row.copy() for row in runner.outputs(plan)]
        for _ in range(6):
            draws = [random_draw(rng, row) for row in rows]
            samples = runner.run(replace(plan, draws=draws))
            for row, draw, sample in zip(rows, draws, samples, strict=True):
                assert (sample if sample.token >= 0 else None) == specified(isa, row, draw)
                if draw.edits and draw.edits.early_end_ids.size:
                    ends.append(sample.token in draw.edits.early_end_ids)
    assert 20 < sum(ends) < len(ends) - 20  # with the fall-back to an early end, and without


def test_an_edited_logit_has_exactly_the_specified_value(isa):
    """Token 0 wins a tie, so it beats token 1 with that value and loses with the next float."""
    rng = np.random.default_rng(0)
    for _ in range(300):
        edits = NO_EDITS._replace(
            bias_ids=np.int32([1]),
            biases=np.float32([rng.normal(0, 3)]),
            seen_ids=np.int32([1]),
            seen_counts=np.float32([rng.integers(8)]),
            repetition_penalty=rng.uniform(0.5, 2),
            frequency_penalty=rng.uniform(-2, 2),
            presence_penalty=rng.uniform(-2, 2),
        )
        raw = np.float32([0, rng.normal(0, 5)])
        value = edited_logits(raw, edits)[1]
        for winner, rival in enumerate((value, np.nextafter(value, np.float32(-np.inf)))):
            assert isa.sample(np.float32([rival, raw[1]]), Draw(edits=edits))[0] == winner


def test_ids_past_the_row_are_ignored(isa):
    """A draft model is given its target's edits, and may have the smaller vocabulary."""
    ids, ones = np.int32([3, 10**9, -1]), np.float32([9, 9, 9])
    edits = LogitEdits(ids, ones, ids, ones, 1.5, -2.0, -2.0, NO_MASK, ids, ids)
    assert isa.sample(np.float32([0, 1, 0, 5]), Draw(vocab_size=3, edits=edits))[0] == 1


def test_malformed_draws_are_refused_before_the_step_runs(tiny_llama):
    def editing(**fields):
        return [Draw(edits=NO_EDITS._replace(**fields))]

    out_of_range = [
        *([Draw(temperature=value)] for value in (-1, float("nan"), float("inf"))),
        *([Draw(top_p=value)] for value in (-0.1, 1.1, float("nan"))),
        *([Draw(given_token=token)] for token in (-1, VOCAB)),
        *([Draw(vocab_size=size)] for size in (0, -5)),
        [Draw(top_k=-1)],
        [Draw(min_p=2)],
        [Draw(top_logprobs=-1)],
        [Draw(given_token=10, vocab_size=10)],
        [Draw(), Draw()],
        editing(bias_ids=np.int32([1])),
        editing(seen_counts=np.float32([1])),
        editing(mask=np.full(VOCAB // 8, 255, np.uint8)),
    ]
    wrong_types = [[Draw(key=-1)], [Draw()[:-1]], editing(banned_ids=np.int32([[1]]))]
    with LLM(tiny_llama) as llm:
        runner = engine_of(llm).runner
        plan = plan_for(runner.groups, [([5], 0, [0])])
        for error, cases in ((ValueError, out_of_range), (TypeError, wrong_types)):
            for draws in cases:
                with pytest.raises(error):
                    runner.run(replace(plan, draws=draws))
        assert not runner.read_blocks(0, [0]).any()
        [sample] = runner.run(replace(plan, draws=[Draw()]))
        assert runner.read_blocks(0, [0]).any()
        assert sample.token == next(runner.outputs(plan)).argmax()


def test_no_edit_hides_a_nan(isa):
    for hiding in ({"mask": np.uint8([0b101])}, {"banned_ids": np.int32([1])}):
        draw = Draw(edits=NO_EDITS._replace(**hiding))
        assert isa.sample(np.float32([0, np.nan, 1]), draw)[0] == -1


@pytest.mark.parametrize(
    "settings", [{}, {"regex": "[a-z]+"}, {"max_tokens": 0, "prompt_logprobs": 1}], ids=str
)
def test_a_nan_row_costs_only_its_own_request(tiny_llama, settings):
    """The NaN comes from a cached prefix whose blocks are overwritten."""
    params = SamplingParams(seed=1, max_tokens=60, ignore_eos=True, logprobs=1)
    spoiled = random_tokens(40)
    with LLM(tiny_llama, weights="full") as llm:
        service, engine = llm._service, engine_of(llm)
        llm.generate(spoiled, SamplingParams(max_tokens=0, prompt_logprobs=1))
        blocks = list(filter(engine.scheduler.caches[0].pool.is_cached, range(3)))
        engine.runner.write_blocks(0, blocks, engine.runner.read_blocks(0, blocks) | 0xFF)
        [expected] = llm.generate([5, 6], params)

        requests = service.prepare([spoiled, [5, 6]], [SamplingParams(**settings), params])
        with service._router._loops[0]._changed:  # so that both are in the first step
            broken, healthy = (service.submit([request]) for request in requests)
        with pytest.raises(EngineError, match="not finite"):
            broken.results()
        assert healthy.results()[0].logprobs == expected.logprobs
        assert_no_block_is_held(engine)
