"""A new row operation is one class: no pass, and no device but its kernel, has to be told of it."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from firstword.devices.cpu.isa import choose_isa
from firstword.graph.ops.base import RowOp
from firstword.graph.ops.split_rules import ByHead
from firstword.graph.rewrites.sharding import sharded
from firstword.graph.tracer import trace
from firstword.graph.weights import Vector
from support.programs import Bench, cpu, normal, reference
from support.ranks import logits_of, logits_on_ranks

TABLE, UP, GAINS, DOWN = normal(20, 8), normal(64, 8), normal(64), normal(5, 32)


@dataclass(frozen=True)
class SumPairs(RowOp):
    gains: Vector  # one for each column of the input

    def output_width(self, *widths):
        return widths[0] // 2

    def reference(self, step, x):
        return (x * step.weights[self.gains]).reshape(len(x), -1, 2).sum(axis=2)


@dataclass(frozen=True)
class SplitSumPairs(SumPairs):
    @property
    def split_rule(self):
        return ByHead(in_dim=2, out_dim=1)

    def for_columns(self, columns):
        return replace(self, gains=self.gains.part(columns))


def model_with(operation):
    bench = Bench(choose_isa())

    def forward(ops):
        x = ops.linear(ops.embed(bench.matrix(TABLE)), bench.matrix(UP))
        # An activation asks for a rank's share of its input, if that can be had.
        x = ops.activate("relu", ops.apply(operation(bench.vector(GAINS)), x))
        return ops.linear(ops.logit_rows(x), bench.matrix(DOWN))

    return trace(forward), bench.weights


def test_the_tracer_finds_its_width_weights_and_label():
    graph, weights = model_with(SumPairs)
    [(op, call)] = graph.calls_of(SumPairs)
    assert (call.output.width, call.label) == (32, "sum_pairs")
    assert graph.vectors == list(weights.vectors) == [op.gains]


@pytest.mark.parametrize(("operation", "width_on_a_rank"), [(SumPairs, 32), (SplitSumPairs, 16)])
def test_it_runs_on_the_reference_device_whole_and_sharded(operation, width_on_a_rank):
    graph, weights = model_with(operation)
    device, chunks = partial(reference, choose_isa()), [range(20)]
    expected = np.maximum((TABLE @ UP.T * GAINS).reshape(20, 32, 2).sum(axis=2), 0) @ DOWN.T
    whole = logits_of(device().compile(graph, weights, []), chunks)
    for logits in whole, *logits_on_ranks(device, graph, weights, chunks, tensor=2):
        assert_allclose(logits, expected, atol=1e-4)

    [(_, call)] = sharded(graph, 1, 2, all_gather=lambda shares: None).calls_of(operation)
    assert call.output.width == width_on_a_rank


def test_the_cpu_refuses_it_by_name():
    with pytest.raises(ValueError, match="no kernel for SumPairs"):
        cpu(choose_isa()).compile(*model_with(SumPairs), [])
