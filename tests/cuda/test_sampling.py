"""The sampling kernel draws the CPU's tokens, and reports the CPU's log-probabilities."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from firstword.graph.tracer import trace
from firstword.step import Draw
from support.checkpoints import VOCAB
from support.draws import NO_EDITS, random_draw
from support.logits import plan_for
from support.programs import normal

pytestmark = pytest.mark.slow


@pytest.fixture
def sampler_of(bench):
    """Gives a function that carries out pairs of a row of these logits and a draw."""

    def sampler_of(logits):
        table = bench.table(np.float32(logits))
        graph = trace(lambda ops: ops.logit_rows(ops.embed(table)))
        runner = bench.device.compile(graph, bench.weights, [])

        def sample(pairs):
            rows, draws = zip(*pairs, strict=True)
            return runner.run(replace(plan_for([], [(rows, 0, ())]), draws=draws))

        return sample

    return sampler_of


def filters(top_logprobs=None):
    settings = product([0.3, 1.0, 5.0], [0, 2, 40], [1.0, 0.9, 0.0], [0.0, 0.2])
    return [
        Draw(*each, key * 0x9E3779B97F4A7C15 % 2**64, top_logprobs)
        for key, each in enumerate(settings)
    ]


def test_random_settings_and_edits(sampler_of):
    rng, logits = np.random.default_rng(0), 3 * normal(150, VOCAB)
    samples = sampler_of(logits)(enumerate(random_draw(rng, row) for row in logits))
    assert len({sample.token for sample in samples}) > 50


@pytest.mark.parametrize("size", [1, 17, 5003])
def test_every_filter(sampler_of, size):
    samples = sampler_of(2 * normal(1, size))(product([0], filters()))
    assert len({sample.token for sample in samples}) >= min(size, 5)


@pytest.mark.parametrize("size", [40, 2500])
def test_ties(sampler_of, size):
    """In the larger rows, more tokens tie than a block has threads."""
    zeros = np.resize([0.0, -0.0, -0.0], size)
    draws = [Draw(top_logprobs=3), Draw(1, size - 3, 0.5), *filters(top_logprobs=5)[::5]]
    samples = sampler_of([zeros, np.rint(normal(size) / 2)])(product([0, 1], draws))
    assert [token for token, _ in samples[0].top] == [0, 1, 2]


def test_logits_that_are_extreme_or_not_finite(sampler_of):
    logits = normal(7, 70)
    logits[0, 69], logits[1, 3], logits[2], logits[3, 2:] = np.nan, np.inf, -np.inf, -np.inf
    logits[4:] *= np.float32([[1e37], [1e-42], [100]])
    hiding = NO_EDITS._replace(banned_ids=np.int32([3, 69]))
    draws = [
        Draw(top_logprobs=4),
        Draw(1, 5, 0.9, key=1, top_logprobs=4),
        Draw(1e-31, key=2),
        Draw(1e-20, key=3),
        Draw(1e30, top_p=0.5, key=4),
        Draw(edits=hiding, top_logprobs=1),
        Draw(given_token=5, top_logprobs=2),
    ]
    samples = sampler_of(logits)(product(range(7), draws))
    assert [sample.token for sample in samples[:7]] == [-1] * 6 + [5]


def test_log_probabilities_of_given_tokens_and_of_many_alternatives(sampler_of):
    draws = [Draw(given_token=n, top_logprobs=n) for n in (0, 1, 20, 300)]
    draws += [Draw(top_logprobs=20, vocab_size=7), Draw(given_token=9)]
    samples = sampler_of(4 * normal(1, 1500))(product([0], draws))
    assert [len(sample.top) for sample in samples] == [0, 1, 20, 300, 7, 0]


def test_a_vocabulary_with_more_sums_than_shared_memory_holds(sampler_of):
    size = 262_144 + 300
    mask = np.packbits(normal(size, seed=1) > 0, bitorder="little")
    draws = [
        Draw(1, 0, 0.9, key=1, top_logprobs=2),
        Draw(1, 50, edits=NO_EDITS._replace(mask=mask)),
    ]
    samples = sampler_of(3 * normal(1, size))(product([0], draws))
    assert all(sample.token >= 0 for sample in samples)


def test_edits_of_many_tokens_and_of_ids_past_the_row(sampler_of):
    ids = np.int32([*np.random.default_rng(0).permutation(3000)[:2500], 3000, 10**9, -1])
    amounts = normal(len(ids))
    edits = NO_EDITS._replace(
        bias_ids=ids,
        biases=amounts,
        seen_ids=ids[::-1].copy(),
        seen_counts=np.rint(np.abs(amounts)),
        repetition_penalty=1.3,
        frequency_penalty=0.2,
        presence_penalty=-0.4,
        banned_ids=ids[1000:],
        early_end_ids=ids[-1100:],
    )
    samples = sampler_of(normal(1, 3000))((0, Draw(1, key=key, edits=edits)) for key in range(8))
    assert not {sample.token for sample in samples} & set(edits.banned_ids)
