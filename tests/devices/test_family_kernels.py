"""The kernels that only some families use, against their NumPy references."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from firstword.graph.caches import Convolution, KVCache, StateSpace
from firstword.graph.ops.columns import Concatenate, Constant, Repeat
from firstword.graph.ops.routing import Route, SigmoidRoute
from firstword.graph.ops.rows import ClampedGLU, PositionGain
from firstword.graph.ops.state_space import Convolve, Scan
from support.programs import Bench, normal


@pytest.fixture
def bench(isa):
    return Bench(isa)


def test_placing_columns(bench):
    a, b, values = bench.matrix(normal(4, 57)), bench.matrix(normal(4, 6)), bench.vector(normal(57))
    for body in (
        lambda ops: ops.apply(Concatenate(3), ops.embed(a), ops.embed(b)),
        lambda ops: ops.apply(Repeat(19), ops.embed(b)),
        lambda ops: ops.apply(Repeat(128), ops.embed(b)),
        lambda ops: ops.multiply(ops.apply(Constant(values)), ops.embed(a)),
    ):
        assert_array_equal(*bench.run(body, 4))


def test_the_clamped_gate_and_the_gain_by_position(bench):
    gate, up = (bench.matrix(normal(40, 75, seed=seed) * 6) for seed in (1, 2))
    for body in (
        lambda ops: ops.apply(ClampedGLU(1.702, 7), ops.embed(gate), ops.embed(up)),
        lambda ops: ops.multiply(ops.apply(PositionGain(0.1, 13)), ops.embed(up)),
    ):
        assert_allclose(*bench.run(body, 40), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("experts", "groups", "kept_groups", "choices"),
    [(1, 1, 1, 1), (37, 1, 1, 8), (12, 6, 2, 4), (256, 8, 4, 8)],
)
@pytest.mark.parametrize("has_biases", [False, True])
def test_routing_by_sigmoids(bench, experts, groups, kept_groups, choices, has_biases):
    logits = bench.matrix(normal(30, experts))
    routing = SigmoidRoute(
        choices,
        normalize=has_biases,
        biases=bench.vector(normal(experts) / 4) if has_biases else None,
        groups=groups,
        kept_groups=kept_groups,
        gain=2.5,
    )
    assert_allclose(*bench.run(lambda ops: ops.route(ops.embed(logits), routing), 30), atol=1e-5)


def test_one_nan_among_the_sigmoids_spoils_only_its_token(bench):
    values = normal(2, 20)
    values[1, 13] = np.nan
    logits, x = bench.table(values), bench.matrix(normal(2, 8))
    experts = [bench.matrix(normal(5, 8, seed=seed)) for seed in range(20)]

    def body(ops):
        routes = ops.route(ops.embed(logits), SigmoidRoute(3, groups=4, kept_groups=2))
        return ops.combine(ops.expert_linear(ops.embed(x), experts, routes), routes)

    ours, _ = bench.run(body, 2)
    assert np.isfinite(ours[0]).all() and np.isnan(ours[1]).all()


@pytest.mark.parametrize(("layout", "chunk"), [("f32", 1), ("bf16", 20), ("q8", 1), ("q8", 20)])
def test_biased_experts_and_products_by_head(bench, layout, chunk):
    x, logits = bench.matrix(normal(20, 5 * 45)), bench.matrix(normal(20, 5))
    matrices = [bench.matrix(normal(35, 45, seed=seed) / 8, layout) for seed in range(5)]
    biases = list(map(bench.vector, normal(5, 35)))

    def experts(ops):
        routes, own = ops.route(ops.embed(logits), Route(2)), ops.columns(ops.embed(x), 0, 45, 225)
        return ops.combine(ops.expert_linear(own, matrices, routes, biases), routes)

    for body in experts, lambda ops: ops.head_linear(ops.embed(x), matrices):
        assert_allclose(*bench.run(body, 20, chunk=chunk), atol=0.03 if layout == "q8" else 1e-5)


@pytest.mark.parametrize(("window", "chunk"), [(0, 1), (0, 256), (70, 29)])
def test_sinks_and_capped_scores(bench, window, chunk):
    q = bench.matrix(normal(270, 4 * 20))
    k, v = (bench.matrix(normal(270, 2 * 20, seed=seed)) for seed in (1, 2))
    cache, sinks = KVCache(0, 2, 20, window=window), bench.vector([-300, 0, 4, 300])

    def body(ops):
        ops.store_kv(ops.embed(k), ops.embed(v), cache)
        return ops.attend(ops.embed(q), cache, 0.7, soft_cap=3, sinks=sinks)

    assert_allclose(*bench.run(body, 270, chunk=chunk), atol=1e-5)


@pytest.mark.parametrize(
    ("heads", "head_dim", "kv_format", "chunk"),
    [
        (3, 55, "f16", 1),
        (7, 20, "f16", 256),
        (2, 576, "f16", 134),
        (5, 96, "q8", 7),
        (4, 64, "turbo4", 100),
        (1, 32, "turbo3", 29),
    ],
)
def test_latent_attention(bench, heads, head_dim, kv_format, chunk):
    q, latent = bench.matrix(normal(270, heads * head_dim)), bench.matrix(normal(270, head_dim))
    cache = KVCache(0, 1, head_dim, kv_format, kv_format, is_latent=True)

    def body(ops):
        entries = ops.embed(latent)
        ops.store_kv(entries, entries, cache)
        return ops.attend(ops.embed(q), cache, head_dim**-0.5)

    assert_allclose(*bench.run(body, 270, chunk=chunk), atol=1e-5 if kv_format == "f16" else 2e-3)


@pytest.mark.parametrize(("channels", "taps", "chunk"), [(1, 2, 1), (300, 4, 2), (70, 8, 19)])
def test_convolution(bench, channels, taps, chunk):
    x, is_mambas = bench.matrix(normal(60, channels)), taps == 4
    bias = bench.vector(normal(channels)) if is_mambas else None
    layer = Convolution(filter=bench.vector(normal(channels, taps)), bias=bias, silu=is_mambas)
    results = bench.run(lambda ops: ops.apply(Convolve(layer), ops.embed(x)), 60, chunk=chunk)
    assert_allclose(*results, atol=1e-5)


@pytest.mark.parametrize(
    ("heads", "groups", "head_dim", "state_dim", "chunk"),
    [(1, 1, 1, 1, 5), (6, 2, 35, 19, 1), (4, 1, 64, 128, 19), (2, 2, 80, 256, 60)],
)
def test_selective_scan(bench, heads, groups, head_dim, state_dim, chunk):
    xbc = bench.matrix(normal(60, heads * head_dim + 2 * groups * state_dim) / 4)
    steps = bench.matrix(normal(60, heads) * np.resize(np.float32([1, 1, 1, 30]), (60, 1)))
    layer = StateSpace(
        heads=heads,
        groups=groups,
        head_dim=head_dim,
        state_dim=state_dim,
        rates=bench.vector(-np.logspace(-3, 1, heads)),
        biases=bench.vector(normal(heads)),
        skips=bench.vector(normal(heads, seed=1)),
    )

    def body(ops):
        return ops.apply(Scan(layer), ops.embed(xbc), ops.embed(steps))

    assert_allclose(*bench.run(body, 60, chunk=chunk), rtol=1e-5, atol=1e-4)
