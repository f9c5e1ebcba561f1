"""Plans, draws and samples come through the channel's encoding unchanged."""

import json
from dataclasses import replace

import numpy as np
import pytest

from firstword import SamplingParams
from firstword.parallel.wire import pack_draws, pack_plan, read_draws, read_plan, read_samples
from firstword.sampling.sampler import Sampler
from firstword.step import Draw, Sample, StepPlan


def through_json(value):
    return json.loads(json.dumps(value))


def comparable(draw):
    edits = [(x.dtype, x.tolist()) if isinstance(x, np.ndarray) else x for x in draw.edits or ()]
    return draw[:-1], type(draw.edits), edits


@pytest.mark.parametrize("logit_rows", [[], [1, 2]])
@pytest.mark.parametrize(
    "tables", [[], [[[4], [9, 2]]], [[[4], [9, 2]], [[0], [-1, 7]], [[3, 3], [5, 6]]]]
)
def test_a_plan(tables, logit_rows):
    plan = StepPlan([7, 8, 150_000], [0, 1, 20], [0, 2, 3], tables, logit_rows)
    draws = [Draw()] * len(logit_rows)
    assert read_plan(pack_plan(plan), draws) == replace(plan, draws=draws)


def test_draws_and_an_array_that_they_share():
    bias = dict.fromkeys(range(1000), 0.1)
    params = SamplingParams(
        temperature=0.7,
        top_p=0.9,
        seed=-1,
        logit_bias=bias,
        repetition_penalty=1.1,
        presence_penalty=0.3,
        min_tokens=2,
    )
    draws = Sampler(params, [5, 6], eos_ids=[2]).draws([7, 7, 8])
    masked = draws[0].edits._replace(mask=np.uint8([1, 255, 7]), banned_ids=np.int32([4]))
    draws += [Draw(key=2**64 - 1, vocab_size=20, edits=masked), Draw(given_token=0, top_logprobs=0)]
    fields, buffers = pack_draws(draws)
    got = read_draws(through_json(fields), buffers)
    assert list(map(comparable, got)) == list(map(comparable, draws))
    assert sum(map(len, buffers)) < 8 * len(bias) + 200


def test_samples():
    third = float(np.float32(-1 / 3))
    samples = [
        Sample(5, third, [(5, third), (0, -1e-30)]),
        Sample(3, -np.inf, []),
        Sample(-1, 0, []),
    ]
    assert read_samples(through_json(samples)) == samples
    assert np.isnan(read_samples(through_json([Sample(1, np.nan, [])]))[0].logprob)
