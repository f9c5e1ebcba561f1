"""Sizes of real models, which only a real GPU can afford, give the CPU's bits too."""

from dataclasses import replace

import emulator
import numpy as np
import pytest
from twins import TwinDevice, assert_same_floats

from firstword.devices.cpu.isa import choose_isa
from firstword.graph.caches import KVCache
from firstword.graph.rewrites.kv_compression import with_kv_format
from firstword.graph.tracer import trace
from firstword.step import BLOCK_TOKENS, blocks_for
from support.draws import random_draw
from support.logits import plan_for, random_tokens, run_chunks
from support.programs import cpu, family_graph, normal, random_weights, sized_groups

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not emulator.has_real_gpu(), reason="needs a real GPU"),
]

WIDE = {"hidden_size": 1024, "intermediate_size": 2816, "max_position_embeddings": 8192}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}


@pytest.fixture
def twin(gpu):
    return TwinDevice(gpu, cpu(choose_isa(), threads=2))


@pytest.mark.parametrize("layout", ["q8", "q4_offset", "q4k", "q6k", "bf16"])
@pytest.mark.parametrize("shape", [(14336, 4096), (4096, 14336)], ids=str)
def test_products_at_every_size_of_step(bench, layout, shape):
    x, weight = bench.matrix(normal(64, shape[1])), bench.matrix(normal(*shape), layout)
    graph = trace(lambda ops: ops.logit_rows(ops.linear(ops.embed(x), weight)))
    runner = bench.device.compile(graph, bench.weights, [])
    # Row i of any step has the input i % 64, so the CPU need not compute them all.
    expected = np.array(list(runner.outputs(plan_for([], [(range(64), 0, ())]))))
    for rows in (1, 2, 8, 13, 32, 50, 128, 200, 512, 1000, runner.step_rows):
        tokens = [row % 64 for row in range(rows)]
        ours = [row.copy() for row in runner.gpu.outputs(plan_for([], [(tokens, 0, ())]))]
        assert_same_floats(ours, expected[tokens])


@pytest.mark.parametrize(
    ("family", "settings", "layout", "kv_format"),
    [
        ("llama", HEADS, "q8", "f16"),
        ("llama", HEADS | {"head_dim": 64}, "q4_offset", "q8/turbo4"),
        ("mistral", HEADS | {"head_dim": 256, "sliding_window": 600}, "q8", "turbo3"),
        (
            "qwen3_moe",
            HEADS | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 256},
            "q8",
            "f16",
        ),
        (
            "qwen3_5_text",
            HEADS | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
            "q8",
            "q8",
        ),
        (
            "granitemoehybrid",
            {"num_attention_heads": 16, "mamba_n_heads": 32, "mamba_d_state": 128},
            "q8",
            "f16",
        ),
        ("gpt_oss", HEADS | {"head_dim": 64, "sliding_window": 128}, "q8", "f16"),
        ("deepseek_v3", {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, "q8", "f16"),
    ],
)
def test_the_longest_steps(twin, family, settings, layout, kv_format):
    graph = with_kv_format(family_graph(family, **WIDE | settings), kv_format, {})
    weights, most = random_weights(choose_isa(), graph, layout), twin.gpu.limits.step_rows
    tokens = random_tokens(most + 700)
    runner = twin.compile(graph, weights, sized_groups(graph, blocks_for(len(tokens)) + 1))
    expected = run_chunks(runner.cpu, tokens)
    assert np.isfinite(expected).all()
    for sizes in [(most, 1, 1, 300, 5), (700, 1, most)]:
        assert_same_floats(run_chunks(runner.gpu, tokens, sizes), expected)


@pytest.mark.parametrize("window", [0, 4096])
def test_many_sequences_with_long_contexts(bench, window):
    """Together they have more spans than a step has room to split."""
    cache, blocks = KVCache(0, 2, 128, window=window), 2100
    q, kv = bench.matrix(normal(301, 1024)), bench.matrix(normal(301, 256, seed=1))

    def forward(ops):
        ops.store_kv(ops.embed(kv), ops.embed(kv), cache)
        return ops.logit_rows(ops.attend(ops.embed(q), cache, 0.1))

    graph, rng = trace(forward), np.random.default_rng(0)
    runner = bench.device.compile(graph, bench.weights, sized_groups(graph, blocks + 128))
    halves = normal(blocks + 128, cache.block_floats).astype(np.float16)
    runner.write_blocks(0, range(blocks + 128), halves.view(np.uint8))
    for sequences, rows in [(1, 1), (64, 1), (20, 5), (4, 16), (64, 1)]:
        spans = []
        for index in range(sequences):  # They share all but the block that they write.
            known = blocks if index == 0 else int(rng.integers(blocks))
            table = [*rng.permutation(blocks)[:known].tolist(), blocks + index]
            spans.append((random_tokens(rows, seed=index), known * BLOCK_TOKENS, table))
        assert np.isfinite(list(runner.outputs(plan_for(runner.groups, spans)))).all()


def test_sampling_from_a_large_vocabulary(bench):
    rng, size = np.random.default_rng(0), 128_256
    x, head = bench.matrix(normal(200, 64)), bench.matrix(normal(size, 64) / 3, "q8")
    graph = trace(lambda ops: ops.linear(ops.logit_rows(ops.embed(x)), head))
    runner = bench.device.compile(graph, bench.weights, [])
    plan = plan_for([], [(range(200), 0, ())])
    draws = [random_draw(rng, row) for row in runner.outputs(plan)]
    assert len({sample.token for sample in runner.run(replace(plan, draws=draws))}) > 50
