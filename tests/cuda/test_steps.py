"""Whole steps give the CPU's bits: any mix of sequences, blocks that move, and host calls."""

from dataclasses import replace

import emulator
import numpy as np
import pytest
from devices.test_runner import MIXED, compiled, model_of, shuffled_tables, step
from twins import TwinRunner, assert_same_floats

from firstword.devices.cpu.device import CpuDevice
from firstword.devices.cpu.isa import choose_isa
from firstword.devices.cuda.device import CudaDevice
from firstword.graph.caches import KVCache
from firstword.graph.ops.control import HostCall
from firstword.graph.rewrites.kv_compression import with_kv_format
from firstword.graph.tracer import trace
from firstword.step import BLOCK_TOKENS, Draw, blocks_for
from support.logits import plan_for, random_tokens, run_chunks
from support.programs import cpu, family_graph, normal, poison, random_weights, sized_groups
from support.ranks import logits_of, logits_on_ranks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kv_format", ["f16", "q8/turbo3", "turbo4"])
def test_blocks_have_the_same_bytes_and_move_between_devices(bench, kv_format):
    graph = with_kv_format(model_of(bench, MIXED), kv_format, {})
    source, target = (compiled(bench.device, graph, bench.weights) for _ in range(2))
    tables, tokens = shuffled_tables(source.groups, sequences=1, seed=0), random_tokens(45)
    step(source, tables, [tokens[:40]], 0)
    source.assert_same_blocks()

    blocks, sizes = [sorted(set(table), reverse=True) for [table] in tables], []
    target.gpu.copy_blocks(source.cpu, blocks, blocks, sizes.append)
    target.cpu.copy_blocks(source.gpu, blocks, blocks, sizes.append)
    assert sizes[0] == sizes[1] > 0
    assert_same_floats(*(step(runner, tables, [tokens[40:]], 40) for runner in (source, target)))
    target.assert_same_blocks()


def test_blocks_that_do_not_fit_are_refused(bench, gpu):
    runner = compiled(gpu, model_of(bench, [0]), bench.weights)
    data = runner.read_blocks(0, [0, 1])
    assert runner.read_blocks(0, []).shape == (0, data.shape[1])
    for blocks, given in (([0, 16], data), ([-1, 0], data), ([0], data), ([0, 1], data[:, 1:])):
        with pytest.raises(ValueError):
            runner.write_blocks(0, blocks, given)
    with pytest.raises(ValueError):
        runner.read_blocks(0, [16])


def test_many_sequences_that_come_and_go(bench):
    rng, graph = np.random.default_rng(0), model_of(bench, [37, "recurrent", 0])
    count, blocks = 40, 6
    runner = bench.device.compile(graph, bench.weights, sized_groups(graph, count * blocks, count))
    for index, group in enumerate(runner.groups):
        poison(runner, index, group.num_blocks)
    tables, done = rng.permutation(count * blocks).reshape(count, -1).tolist(), [0] * count
    for active, sizes in [
        (9, [3, 20]),
        (40, [1]),
        (1, [1]),
        (33, [1, 1, 1, 4, 9]),
        (2, [1]),
        (5, [1, 30]),
        (1, [1]),
    ]:
        chosen, spans = rng.permutation(count)[:active].tolist(), []
        for i in chosen:
            size = int(rng.choice(sizes))
            spans.append(
                (random_tokens(size, seed=i), done[i], tables[i][: blocks_for(done[i] + size)])
            )
            done[i] += size
        plan = plan_for(runner.groups, spans, states=[(i, i) for i in chosen])
        ends = [end - 1 for end in plan.row_offsets[1:]]
        assert np.isfinite(list(runner.outputs(replace(plan, logit_rows=ends)))).all()
    runner.assert_same_blocks()


@pytest.mark.parametrize("window", [0, 700])
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (8, 2), (20, 1)])
def test_attention_deep_in_a_context(bench, heads, kv_heads, window):
    """Blocks share the spans of few queries, and one block takes all the spans of many."""
    cache, blocks = KVCache(0, kv_heads, 32, window=window), 90
    q, kv = bench.matrix(normal(301, heads * 32)), bench.matrix(normal(301, kv_heads * 32, seed=1))

    def forward(ops):
        ops.store_kv(ops.embed(kv), ops.embed(kv), cache)
        return ops.logit_rows(ops.attend(ops.embed(q), cache, 0.3))

    graph = trace(forward)
    runner = bench.device.compile(graph, bench.weights, sized_groups(graph, 3 * blocks))
    halves = normal(3 * blocks, cache.block_floats).astype(np.float16)
    runner.write_blocks(0, range(3 * blocks), halves.view(np.uint8))
    tables = np.random.default_rng(0).permutation(3 * blocks).reshape(3, -1).tolist()
    last = blocks * BLOCK_TOKENS - 1
    for spans in (
        [(1, last)],
        [(1, 255), (1, 256), (1, 1024)],
        [(5, 1021), (1, 0)],
        [(1, 1300), (400 // heads // 2, 760), (3, 511)],
    ):
        chunks = [
            (random_tokens(rows), start, table)
            for (rows, start), table in zip(spans, tables, strict=False)
        ]
        assert np.isfinite(list(runner.outputs(plan_for(runner.groups, chunks)))).all()


def test_any_choice_of_logit_rows(bench):
    """The longest is more than one slice of the head."""
    runner = compiled(bench.device, model_of(bench, ["mlp"]), bench.weights)
    plan = plan_for(runner.groups, [(random_tokens(256), 0, ())])
    for rows in ([], [255], [0, 7, 8, 200], list(range(256))):
        assert len(list(runner.outputs(replace(plan, logit_rows=rows)))) == len(rows)
        draws = [Draw(temperature=1, key=row) for row in rows]
        assert len(runner.run(replace(plan, logit_rows=rows, draws=draws))) == len(rows)


def test_host_calls_in_the_body_and_in_the_head(bench):
    table, weight = bench.matrix(normal(301, 45)), bench.matrix(normal(50, 44), "q8")

    def differences(plan, inputs, out):
        out[:] = np.diff(inputs[0]) + len(plan.tokens)

    def forward(ops):
        x = ops.apply(HostCall("body", differences, 44), ops.embed(table))
        x = ops.logit_rows(ops.linear(x, weight))
        return ops.scale(ops.apply(HostCall("head", differences, 49), x), 2.0)

    runner = bench.device.compile(trace(forward), bench.weights, [])
    for rows in (1, 200, 1, 7):
        assert len(list(runner.outputs(plan_for([], [(random_tokens(rows), 0, ())])))) == rows
    assert {"body", "head"} <= set(runner.gpu.seconds_by_operation())


@pytest.mark.parametrize(
    ("family", "tensor", "stages"), [("llama", 3, 2), ("qwen3_5_moe_text", 2, 1), ("mistral", 1, 2)]
)
def test_the_shares_of_ranks_equal_the_whole(bench, twin, family, tensor, stages):
    graph, chunks = family_graph(family), [random_tokens(count, seed=count) for count in (20, 1)]
    weights = random_weights(bench.isa, graph, "q8")
    whole = logits_of(twin.cpu.compile(graph, weights, sized_groups(graph)), chunks)
    shares = logits_on_ranks(lambda: twin.gpu, graph, weights, chunks, tensor=tensor, stages=stages)
    for logits in shares:
        assert_same_floats(logits, whole)


WIDE = {"hidden_size": 1280, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}


@pytest.mark.parametrize(
    ("family", "settings", "layout", "kv_format"),
    [
        ("qwen3", {"intermediate_size": 2100}, "q8", "f16"),
        ("mixtral", {"num_local_experts": 3}, "q4_offset", "turbo4"),
    ],
)
def test_wide_rows_are_cut_into_pieces(bench, family, settings, layout, kv_format):
    graph = family_graph(family, num_hidden_layers=1, **WIDE, **settings)
    graph = with_kv_format(graph, kv_format, {})
    weights = random_weights(bench.isa, graph, layout)
    runner = bench.device.compile(graph, weights, sized_groups(graph))
    assert np.isfinite(run_chunks(runner, random_tokens(5), (1, 2, 1))).all()


@pytest.mark.parametrize(
    ("capability", "multiprocessors", "order"),
    [((8, 0), 1, "forward"), ((9, 0), 132, "reverse"), ((12, 0), 20, "shuffled")],
)
def test_other_gpus_run_the_largest_layers(capability, multiprocessors, order, tmp_path):
    """They differ in their shared memory, in their tiles and in whether kernels overlap."""
    limits, isa = CudaDevice.limits, choose_isa()
    graph = family_graph(
        "qwen3_5_moe_text",
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=8,
        num_key_value_heads=1,
        head_dim=limits.head_dim,
        linear_num_value_heads=2,
        linear_key_head_dim=limits.state_dim,
        linear_value_head_dim=limits.state_dim,
        linear_conv_kernel_dim=limits.filter_taps,
        num_experts=CpuDevice.limits.experts,
    )
    weights = random_weights(isa, graph, "q8")
    with emulator.emulated(capability=capability, multiprocessors=multiprocessors, order=order):
        gpu = CudaDevice(0, cpu(isa), tmp_path)
        runner = TwinRunner(
            *(x.compile(graph, weights, sized_groups(graph)) for x in (gpu, cpu(isa)))
        )
        assert np.isfinite(run_chunks(runner, random_tokens(11), (10, 1))).all()


def test_the_bandwidth_probe_stays_in_its_memory(tmp_path):
    with emulator.emulated(memory_bytes=2 << 20):
        assert CudaDevice(0, cpu(choose_isa()), tmp_path).bandwidth() > 0
