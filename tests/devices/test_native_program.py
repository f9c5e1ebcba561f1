"""Whole programs on the native runner, against NumPy. They need no checkpoint and no PyTorch."""

import functools

import pytest

from firstword.devices.cpu.isa import runnable_isas
from firstword.graph.graph import rewritten
from firstword.graph.ops.control import HostCall, Select
from firstword.graph.ops.rows import Add
from firstword.graph.rewrites.kv_compression import with_kv_format
from support.logits import assert_same_bits, mean_kl, random_tokens, run_chunks
from support.programs import cpu, family_graph, random_weights, reference, sized_groups

TOKENS, CHUNK_SIZES = random_tokens(300), (256, 1, 5)


@functools.cache
def scalar_logits(family, layout, kv_format):
    """The scalar path is slow, so all instruction sets are compared with one run of it."""
    scalar, graph = runnable_isas()["scalar"], with_kv_format(family_graph(family), kv_format, {})
    runner = cpu(scalar).compile(graph, random_weights(scalar, graph, layout), sized_groups(graph))
    return run_chunks(runner, TOKENS, CHUNK_SIZES)


@pytest.mark.parametrize(
    "family", ["gpt2", "gemma4_text experts", "qwen3_5_moe_text", "granitemoehybrid", "deepseek_v3"]
)
@pytest.mark.parametrize(("layout", "kv_format"), [("f32", "f16"), ("q8", "q8")])
def test_a_program_equals_numpy_and_a_paused_one_equals_it(isa, family, layout, kv_format):
    graph = with_kv_format(family_graph(family), kv_format, {})
    weights, groups = random_weights(isa, graph, layout), sized_groups(graph)
    logits = run_chunks(cpu(isa).compile(graph, weights, groups), TOKENS, CHUNK_SIZES)
    if layout == "f32":
        expected = run_chunks(reference(isa).compile(graph, weights, groups), TOKENS)
        assert mean_kl(expected, logits) < 1e-4
    else:  # NumPy does not round activations, and would choose other experts
        assert_same_bits(logits, scalar_logits(family, layout, kv_format))

    seen = []
    look = HostCall("look", lambda plan, inputs, out: seen.append(len(inputs[0])))

    def with_pause(builder, call, inputs):
        output = builder.apply(call.op, *inputs)
        if isinstance(call.op, Add | Select):
            builder.apply(look, output)
        return output

    paused = cpu(isa).compile(rewritten(graph, with_pause), weights, groups)
    assert_same_bits(run_chunks(paused, TOKENS), logits)
    assert set(seen) == {256, 48, 16, 44}  # the steps' rows, and their slices of logits
