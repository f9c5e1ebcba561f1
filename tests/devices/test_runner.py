"""What `Device` and `Runner` promise: any mix of caches, blocks that can move, and limits."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from firstword.devices.cpu.device import CpuDevice
from firstword.devices.cpu.isa import choose_isa
from firstword.errors import ModelError
from firstword.graph.caches import KVCache, Recurrence
from firstword.graph.rewrites.kv_compression import with_kv_format
from firstword.graph.tracer import trace
from firstword.step import blocks_for
from support.logits import assert_same_bits, plan_for, random_tokens, run_chunks
from support.programs import (
    Bench,
    cpu,
    family_graph,
    normal,
    poison,
    random_weights,
    reference,
    sized_groups,
)

WIDTH, NUM_BLOCKS, NUM_STATES = 48, 16, 4


@pytest.fixture
def bench():
    return Bench(choose_isa())


def model_of(bench, layers):
    """Each layer is "mlp", "recurrent", or the window of an attention layer (0 for none)."""

    def linear(ops, x, outputs):
        values = normal(outputs, x.width, seed=len(bench.weights.matrices)) / x.width**0.5
        return ops.linear(x, bench.matrix(values))

    def mix(ops, x, kind):
        if kind == "mlp":
            return ops.activate("silu", linear(ops, x, 70))
        if kind == "recurrent":
            recurrence = Recurrence(
                key_heads=1,
                value_heads=2,
                key_dim=12,
                value_dim=10,
                tiled=False,
                filter=bench.vector(normal(44, 4)),
                rates=bench.vector([-0.01, -0.5]),
                biases=bench.vector(normal(2)),
            )
            return ops.delta_net(*(linear(ops, x, width) for width in (44, 2, 2)), recurrence)
        cache = KVCache(ops.layer, kv_heads=2, head_dim=20, window=kind)
        ops.store_kv(linear(ops, x, 40), linear(ops, x, 40), cache)
        return ops.attend(linear(ops, x, 80), cache, 0.2)

    def forward(ops):
        x = ops.embed(bench.matrix(normal(301, WIDTH)))
        for kind in ops.layers(layers):
            x = ops.add(x, linear(ops, mix(ops, ops.rms_norm(x, WIDTH, 1e-6), kind), WIDTH))
        return linear(ops, ops.logit_rows(x), 301)

    return trace(forward)


MIXED = [37, "recurrent", 0, 5, "mlp", 37, "recurrent", 0]


def compiled(device, graph, weights):
    runner = device.compile(graph, weights, sized_groups(graph, NUM_BLOCKS, NUM_STATES))
    for index, group in enumerate(runner.groups):
        poison(runner, index, group.num_blocks)
    return runner


def shuffled_tables(groups, sequences, seed):
    """Block tables as [group][sequence]. Each group numbers its blocks in an order of its own."""
    rng = np.random.default_rng(seed)
    return [
        [[state] * 2 for state in rng.permutation(NUM_STATES)[:sequences].tolist()]
        if group.kind == "state"
        else rng.permutation(NUM_BLOCKS).reshape(sequences, -1).tolist()
        for group in groups
    ]


def step(runner, tables, chunks, start):
    plan = plan_for(runner.groups, [(chunk, start, ()) for chunk in chunks])
    return np.array([row.copy() for row in runner.outputs(replace(plan, tables=tables))])


@pytest.mark.parametrize(
    ("layers", "kinds", "atol"),
    [
        (["mlp", "mlp"], [], 1e-5),
        # A key or value on the edge between two f16 numbers may round either way.
        (MIXED, [("full", 0), ("window", 5), ("window", 37), ("state", 0)], 2e-3),
    ],
    ids=["no cache", "every kind of cache"],
)
def test_the_cpu_equals_the_reference(bench, layers, kinds, atol):
    graph, prompts = model_of(bench, layers), [random_tokens(100, seed) for seed in (1, 2)]

    def logits_on(device):
        runner = compiled(device, graph, bench.weights)
        assert [(group.kind, group.window) for group in runner.groups] == kinds
        tables = shuffled_tables(runner.groups, sequences=2, seed=0)
        steps = [
            step(runner, tables, [prompt[start:end] for prompt in prompts], start)
            for start, end in [(0, 61), (61, 62), (62, 100)]
        ]
        return np.concatenate(steps)

    ours, expected = logits_on(cpu(bench.isa)), logits_on(reference(bench.isa))
    assert_allclose(ours, expected, atol=atol, equal_nan=False)


@pytest.mark.parametrize("device", [cpu, reference])
@pytest.mark.parametrize("kv_format", ["f16", "q8", "turbo4", "turbo3", "q8/turbo3"])
def test_a_sequence_continues_from_copied_blocks(bench, device, kv_format):
    graph = with_kv_format(model_of(bench, MIXED), kv_format, {})
    source, target = (compiled(device(bench.isa), graph, bench.weights) for _ in range(2))
    theirs, own = (shuffled_tables(source.groups, sequences=1, seed=seed) for seed in (0, 2))
    tokens, known = random_tokens(90), 70
    step(source, theirs, [tokens[:known]], 0)

    def in_use(tables):
        return [
            table[: 1 if group.kind == "state" else blocks_for(known)]
            for group, [table] in zip(source.groups, tables, strict=True)
        ]

    assert all(a != b for a, b in zip(in_use(theirs), in_use(own), strict=True))
    copied, sizes = [], []
    target.copy_blocks(source, in_use(theirs), in_use(own), copied.append)
    for group, (a, b) in enumerate(zip(in_use(theirs), in_use(own), strict=True)):
        data = source.read_blocks(group, a)
        assert_array_equal(target.read_blocks(group, b), data)
        assert source.read_blocks(group, []).shape == (0, data.shape[1])
        sizes.append(data.nbytes)
        data[:] = 0xFF  # it is a copy, so the source must not notice
    assert copied == [sum(sizes)]

    expected = step(source, theirs, [tokens[known:]], known)
    assert np.isfinite(expected).all()
    assert_same_bits(step(target, own, [tokens[known:]], known), expected)


@pytest.mark.parametrize(
    ("family", "setting", "limit", "words"),
    [
        ("llama", "head_dim", "head_dim", "head size"),
        ("qwen3_moe", "num_experts", "experts", "number of experts"),
        ("qwen3_5_text", "linear_key_head_dim", "state_dim", "recurrent head size"),
        ("qwen3_5_text", "linear_value_head_dim", "state_dim", "recurrent head size"),
        ("granitemoehybrid", "mamba_d_state", "state_dim", "recurrent head size"),
        ("lfm3", "conv_L_cache", "filter_taps", "convolution length"),
        ("qwen3_5_text", "linear_conv_kernel_dim", "filter_taps", "convolution length"),
    ],
)
def test_a_layer_too_large_for_the_kernels_is_refused(family, setting, limit, words):
    most = getattr(CpuDevice.limits, limit)
    CpuDevice.limits.check(family_graph(family, **{setting: most}), "my-model")
    too_large = family_graph(family, **{setting: most + 2})
    with pytest.raises(ModelError) as refusal:
        CpuDevice.limits.check(too_large, "my-model")
    assert f"my-model: its {words} is {most + 2}, but at most {most}" in str(refusal.value)


def test_two_runners_share_one_thread_pool():
    isa, tokens = choose_isa(), random_tokens(120)
    shared, start = cpu(isa), threading.Barrier(2)
    graphs = [family_graph(family) for family in ("llama", "qwen3_5_moe_text")]
    models = [(graph, random_weights(isa, graph), sized_groups(graph)) for graph in graphs]

    def run(runner):
        start.wait(timeout=60)
        return run_chunks(runner, tokens, (1, 1, 7))

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(run, [shared.compile(*model) for model in models]))
    for model, logits in zip(models, together, strict=True):
        assert_same_bits(logits, run_chunks(cpu(isa, threads=1).compile(*model), tokens))
