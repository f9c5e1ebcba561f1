"""The CPU leaves out unread rows, shares out single rows and unpacks weights. No bit changes."""

from dataclasses import replace

import numpy as np
import pytest

from firstword.devices.cpu import _native, device, runner
from firstword.devices.cpu.isa import choose_isa
from firstword.graph.layouts import FLOAT_LAYOUTS
from firstword.graph.ops.attention import Attention
from firstword.graph.rewrites.narrowing import first_narrow_call
from support.checkpoints import FAMILIES
from support.logits import assert_same_bits, plan_for, random_tokens
from support.programs import (
    Bench,
    cpu,
    family_graph,
    normal,
    random_weights,
    sized_groups,
)

ISA = choose_isa()


def logits_of(graph, weights, choices):
    """Runs a step of three sequences for each choice of logit rows, each after the one before."""
    compiled, found = cpu(ISA).compile(graph, weights, sized_groups(graph, 60, 3)), []
    for step, rows in enumerate(choices):
        spans = [
            (random_tokens(length, step), step * length, range(20 * i, 20 * i + 20))
            for i, length in enumerate((60, 1, 9))
        ]
        plan = replace(plan_for(compiled.groups, spans), logit_rows=rows)
        found += [row.copy() for row in compiled.outputs(plan)]
    return np.array(found), compiled.profile()


@pytest.mark.parametrize("family", FAMILIES)
def test_narrowing(family, monkeypatch):
    graph = family_graph(family)
    weights = random_weights(ISA, graph, "q8")
    choices = [[], [59, 60, 69], [69, 3, 3, 5], range(4, 65), [69]]
    narrow, narrow_stages = logits_of(graph, weights, choices)
    monkeypatch.setattr(device, "narrowed", lambda graph: graph)
    whole, whole_stages = logits_of(graph, weights, choices)
    assert_same_bits(narrow, whole)
    assert sum(s.tiles for s in narrow_stages) < sum(s.tiles for s in whole_stages)


def test_layers_that_store_no_kv_are_all_narrow():
    graph = family_graph("gemma4_text")
    narrow = graph.calls[first_narrow_call(graph) :]
    shared = FAMILIES["gemma4_text"]["num_kv_shared_layers"]
    assert sum(isinstance(call.op, Attention) for call in narrow) == shared + 1


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss", "qwen3_5_moe_text"])
def test_pieces_of_rows(family, monkeypatch):
    wide = dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 1536)
    graph = family_graph(family, num_attention_heads=48, **wide)
    weights = random_weights(ISA, graph, "q8")
    shared, shared_stages = logits_of(graph, weights, [range(70)])
    monkeypatch.setattr(runner, "count_pieces", lambda *_: 1)
    whole, whole_stages = logits_of(graph, weights, [range(70)])
    assert_same_bits(shared, whole)
    assert sum(s.tiles for s in shared_stages) > sum(s.tiles for s in whole_stages)


@pytest.mark.parametrize("layout", [each for each in _native.LAYOUTS if each not in FLOAT_LAYOUTS])
def test_unpacked_weights(layout):
    """The columns end inside a run of groups, and the outputs inside a panel."""
    bench = Bench(ISA)
    table, bias = bench.matrix(normal(150, 1120)), bench.vector(normal(53))
    weight = bench.matrix(normal(53, 1120, seed=1), layout)
    by_few, *by_many = (
        bench.run(lambda ops: ops.linear(ops.embed(table), weight, bias), 150, chunk=rows)[0]
        for rows in (5, 13, 25, 37, 150)
    )
    for each in by_many:
        assert_same_bits(each, by_few)
