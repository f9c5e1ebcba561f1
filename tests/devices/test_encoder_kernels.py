"""Bidirectional attention and pooling over packed texts, against their NumPy references."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from firstword.graph.caches import KVCache
from firstword.graph.ops.control import Pooling
from firstword.graph.tracer import trace
from firstword.step import Passage, StepPlan
from support.programs import Bench, normal, poison, reference, sized_groups


@pytest.fixture
def bench(isa):
    return Bench(isa)


def run(bench, forward, passages, every_row=False):
    graph = trace(forward)
    groups = sized_groups(graph, blocks=40)
    plan = StepPlan.of_passages(groups, passages)
    if every_row:
        rows = range(len(plan.tokens))
        plan = StepPlan(plan.tokens, plan.positions, plan.row_offsets, plan.tables, list(rows))
    native = bench.device.compile(graph, bench.weights, groups)
    for index in range(len(groups)):
        poison(native, index, 40)
    in_numpy = reference(bench.isa).compile(graph, bench.weights, groups)
    return [np.array([row.copy() for row in each.outputs(plan)]) for each in (native, in_numpy)]


@pytest.mark.parametrize(
    ("head_dim", "kv_heads", "window", "biased"),
    [(32, 2, 0, False), (20, 2, 0, True), (64, 1, 9, False), (96, 2, 40, True)],
)
def test_attention_in_both_directions(bench, head_dim, kv_heads, window, biased):
    queries = bench.matrix(normal(200, 2 * head_dim))
    keys, values = (bench.matrix(normal(200, kv_heads * head_dim, seed=s)) for s in (1, 2))
    biases = bench.vector(normal(2, 261)) if biased else None
    cache = KVCache(0, kv_heads, head_dim, window=window, bidirectional=True)

    def forward(ops):
        ops.store_kv(ops.embed(keys), ops.embed(values), cache)
        return ops.logit_rows(ops.attend(ops.embed(queries), cache, 0.3, distance_biases=biases))

    passages = [Passage(range(50, 50 + length)) for length in (1, 17, 131, 2, 16)]
    assert_allclose(*run(bench, forward, passages, every_row=True), atol=1e-4)


@pytest.mark.parametrize("mode", ["mean", "max", "mean_sqrt_len_tokens"])
def test_pooling_and_token_types(bench, mode):
    tokens, types = bench.matrix(normal(9, 37)), bench.matrix(normal(2, 37))

    def forward(ops):
        return ops.apply(Pooling(mode), ops.add(ops.embed(tokens), ops.embed(types, "token_type")))

    # There are more texts than the head takes at once.
    passages = [Passage(range(n), [0] + [1] * (n - 1), n // 3) for n in [1, 2, 9, 4, 3] * 11]
    assert_allclose(*run(bench, forward, passages), atol=1e-5)
