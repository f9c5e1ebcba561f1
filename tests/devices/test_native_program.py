"""Whole programs on the native runner, against NumPy. They need no checkpoint and no PyTorch."""

import pytest

from firstword.devices.cpu.isa import runnable_isas
from firstword.graph.graph import rewritten
from firstword.graph.ops.control import HostCall, Select
from firstword.graph.ops.rows import Add
from firstword.graph.rewrites.kv_compression import with_kv_format
from support.logits import assert_same_bits, mean_kl, random_tokens, run_chunks
from support.programs import cpu, family_graph, random_weights, reference, sized_groups


@pytest.mark.parametrize(
    "family", ["gpt2", "gemma4_text experts", "qwen3_5_moe_text", "granitemoehybrid", "deepseek_v3"]
)
@pytest.mark.parametrize(("layout", "kv_format"), [("f32", "f16"), ("q8", "q8")])
def test_a_program_equals_numpy_and_a_paused_one_equals_it(isa, family, layout, kv_format):
    graph = with_kv_format(family_graph(family), kv_format, {})
    weights, groups = random_weights(isa, graph, layout), sized_groups(graph)
    tokens = random_tokens(300)

    def run_on(kernels):
        return run_chunks(cpu(kernels).compile(graph, weights, groups), tokens, (256, 1, 5))

    logits = run_on(isa)
    if layout == "f32":
        expected = run_chunks(reference(isa).compile(graph, weights, groups), tokens)
        assert mean_kl(expected, logits) < 1e-4
    else:  # NumPy does not round activations, and would choose other experts
        assert_same_bits(logits, run_on(runnable_isas()["scalar"]))

    seen = []
    look = HostCall("look", lambda plan, inputs, out: seen.append(len(inputs[0])))

    def with_pause(builder, call, inputs):
        output = builder.apply(call.op, *inputs)
        if isinstance(call.op, Add | Select):
            builder.apply(look, output)
        return output

    paused = cpu(isa).compile(rewritten(graph, with_pause), weights, groups)
    assert_same_bits(run_chunks(paused, tokens), logits)
    assert set(seen) == {256, 48, 16, 44}  # the steps' rows, and their slices of logits
