"""Each kernel on each runnable instruction set against NumPy, at odd sizes and extreme values."""

from typing import get_args

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from firstword.devices.cpu.isa import runnable_isas
from firstword.graph.caches import KVCache, Recurrence
from firstword.graph.layouts import _LAYOUTS
from firstword.graph.ops.routing import Route
from firstword.graph.ops.rows import Activation, MixHeads, SoftCap
from firstword.graph.rewrites.kv_compression import with_kv_format
from firstword.graph.tracer import Rope
from support.gguf_files import random_blocks
from support.programs import DTYPES, GGUF_TYPES, LAYOUTS, Bench, normal, pack, pack_blocks

Q4_1 = gguf.GGMLQuantizationType.Q4_1
KV_FORMATS = ["f16", "q8", "turbo4", "turbo3"]


@pytest.fixture
def bench(isa):
    return Bench(isa)


def as_int8_groups(x):
    groups = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    largest = np.abs(groups).max(axis=2, keepdims=True)
    rounded = np.rint(groups * (np.float32(127) / largest)) * (largest / 127)
    return rounded.reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packing_and_embedding(bench, layout):
    values = normal(37, 75)
    table = bench.matrix(values, layout)
    ours, reference = bench.run(lambda ops: ops.embed(table), 37)
    assert_array_equal(ours, reference)
    if layout in DTYPES:
        assert_array_equal(ours, values.astype(DTYPES[layout]).astype(np.float32))
    elif layout == "q8":
        assert np.abs(ours - values).max() <= np.abs(values).max() / 127 * 0.501


@pytest.mark.parametrize(("kind", "rows", "scale_bytes"), [("mxfp4", 253, 1), ("nvfp4", 256, 4)])
def test_every_scale_of_four_bit_floats(bench, kind, rows, scale_bytes):
    """Each row has one value of the scales' bytes. MXFP4's last three would overflow."""
    stored_type, blocks = gguf.GGMLQuantizationType[kind.upper()], random_blocks(kind, rows, 64)
    by_block = blocks.reshape(rows, -1, gguf.GGML_QUANT_SIZES[stored_type][1])
    by_block[..., :scale_bytes] = np.arange(rows)[:, None, None]
    table = bench.matrix(normal(rows, 64))
    bench.weights.matrices[table] = pack_blocks(kind, blocks, 64)
    for weights in bench.run(lambda ops: ops.embed(table), rows):
        assert_array_equal(weights, gguf.dequantize(blocks, stored_type))


def test_every_finite_half_survives_the_cache(bench):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    exact = halves[np.isfinite(halves)].astype(np.float32)
    ties = (exact[:-1] / 2 + exact[1:] / 2).astype(np.float32)
    values = np.resize(np.concatenate([exact, ties, [1e9, -1e9]]), (1, 250 * 512))
    table, zeros = bench.matrix(values), bench.matrix(values * 0)
    cache = KVCache(0, 250, 512)

    def body(ops):
        ops.store_kv(ops.embed(zeros), ops.embed(table), cache)
        return ops.attend(ops.embed(zeros), cache, 1.0)

    assert_array_equal(*bench.run(body, 1))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 33, 31), (7, 100, 65), (61, 83, 2100)])
def test_matmul(bench, layout, shape):
    rows, outputs, inputs = shape
    x = normal(rows, inputs)
    table, bias = bench.matrix(x), bench.vector(normal(outputs))
    weight = bench.matrix(normal(outputs, inputs, seed=1), layout)
    ours, reference = bench.run(lambda ops: ops.linear(ops.embed(table), weight, bias), rows)
    if layout not in DTYPES:
        stored = bench.weights.matrices[weight].to_floats()
        reference += (as_int8_groups(x) - x) @ stored.T
    assert_allclose(ours, reference, atol=1e-5 * inputs**0.75)


@pytest.mark.parametrize("repeats", [1, 10])  # Many rows take another kernel.
def test_int8_products_do_not_saturate(bench, repeats):
    signs = np.array([[1] * 64, [-1] * 64, [1, -1] * 32, [1, 1, -1, -1] * 16], np.float32)
    table = bench.matrix(127 * np.tile(signs, (repeats, 1)))
    weight = bench.matrix(127 * np.tile(signs, (8, 1)), "q8")
    bench.weights.matrices[weight].panels[0, 64:].reshape(-1, 16, 4)[:, 1] = 0  # -128
    assert_array_equal(*bench.run(lambda ops: ops.linear(ops.embed(table), weight), 4 * repeats))


@pytest.mark.parametrize("chunk", [1, 3, 36])
@pytest.mark.parametrize("layout", ["q4_offset", *GGUF_TYPES])
def test_the_largest_narrow_codes_do_not_overflow(bench, layout, chunk):
    x = 127 * np.float32([[1] * 256, [-1] * 256, [1, 1, -1, -1] * 64] * 12)
    table, weight = bench.matrix(x), bench.matrix(normal(32, 256), layout)
    codes = bench.weights.matrices[weight].panels.view(_LAYOUTS[layout].bundle)["codes"]
    codes[:] = 0x11111111 * np.arange(16)  # Each row has one code, as any may be the largest level.
    ours, reference = bench.run(lambda ops: ops.linear(ops.embed(table), weight), 36, chunk=chunk)
    assert_allclose(ours, reference, atol=1e-5 * np.abs(reference).max())


def test_zero_and_tiny_activations_stay_finite_and_nan_spreads(bench):
    x = np.array([[0.0] * 40, [1e-42] * 40, [1e30] * 40, [1.0] * 40], np.float32)
    table, weight = bench.matrix(x), bench.matrix(normal(5, 40), "q8")
    bench.weights.matrices[table].panels.view(np.float32)[0, 3] = np.nan
    ours, _ = bench.run(lambda ops: ops.linear(ops.embed(table), weight), 4)
    assert_allclose(ours[:2], 0, atol=1e-38)
    assert np.isfinite(ours[2]).all() and np.isnan(ours[3]).all()


@pytest.mark.parametrize("width", [1, 15, 16, 777])
def test_add_and_norms(bench, width):
    x = bench.matrix(normal(4, width) * np.float32([[1], [1e4], [1e-4], [0]]))
    y, gain, bias = bench.matrix(normal(4, width, seed=1)), *map(bench.vector, normal(2, width))
    assert_array_equal(*bench.run(lambda ops: ops.add(ops.embed(x), ops.embed(y)), 4))
    assert_allclose(*bench.run(lambda ops: ops.rms_norm(ops.embed(x), gain, 1e-5), 4), rtol=1e-5)
    layer_norm = bench.run(lambda ops: ops.layer_norm(ops.embed(x), gain, bias, 1e-5), 4)
    assert_allclose(*layer_norm, atol=1e-5)


@pytest.mark.parametrize("function", get_args(Activation))
def test_activations(bench, function):
    values = np.concatenate([np.linspace(-20, 20, 4001), [-1e10, -200, -88, 1e-30, 88, 200, 1e10]])
    x, factor = bench.matrix(values[None]), bench.matrix(normal(1, len(values)))
    for body in (
        lambda ops: ops.activate(function, ops.embed(x)),
        lambda ops: ops.activate(function, ops.embed(x), ops.embed(factor)),
    ):
        assert_allclose(*bench.run(body, 1), rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("start", [0, 1_000_000])
@pytest.mark.parametrize("pairs", [1, 10, 64])
def test_rope(bench, pairs, start):
    x = bench.matrix(normal(50, 6 * pairs + pairs % 2 * 12))
    rope = Rope(tuple(10000 ** -(np.arange(pairs) / pairs)), gain=1.25, unrotated=pairs % 2 * 4)
    assert_allclose(*bench.run(lambda ops: ops.rope(ops.embed(x), rope), 50, start), atol=2e-6)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "rows", "chunk", "scale"),
    [
        (1, 1, 1, 20, 256, 1.0),
        (3, 3, 64, 530, 1, 0.125),
        (6, 2, 80, 600, 256, 0.1),
        (7, 1, 20, 600, 4, 30.0),  # one position takes all the weight
        (71, 1, 8, 40, 3, 0.0),
        (2, 1, 576, 270, 100, 0.05),
    ],
)
def test_attention(bench, heads, kv_heads, head_dim, rows, chunk, scale):
    q = bench.matrix(normal(rows, heads * head_dim))
    k, v = (bench.matrix(normal(rows, kv_heads * head_dim, seed=seed)) for seed in (1, 2))
    cache = KVCache(0, kv_heads, head_dim)

    def body(ops):
        ops.store_kv(ops.embed(k), ops.embed(v), cache)
        return ops.attend(ops.embed(q), cache, scale)

    assert_allclose(*bench.run(body, rows, chunk=chunk), atol=1e-5 * max(1, scale))


@pytest.mark.parametrize("window", [1, 3, 16, 70, 256, 300])
@pytest.mark.parametrize(
    ("heads", "chunk", "kv_format"), [(1, 256, "f16"), (4, 1, "f16"), (7, 29, "q8")]
)
def test_attention_in_a_window(bench, window, heads, chunk, kv_format):
    q = bench.matrix(normal(600, heads * 32))
    k, v = (bench.matrix(normal(600, 32, seed=seed)) for seed in (1, 2))
    cache = KVCache(0, 1, 32, kv_format, kv_format, window)

    def body(ops):
        ops.store_kv(ops.embed(k), ops.embed(v), cache)
        return ops.attend(ops.embed(q), cache, 0.3)

    assert_allclose(*bench.run(body, 600, chunk=chunk), atol=1e-5 if kv_format == "f16" else 2e-3)


def test_scales_caps_columns_and_norms_of_heads(bench):
    x = bench.matrix(normal(4, 60) * np.float32([[1], [1e4], [1e-4], [30]]))
    one, gate, gains = bench.vector([0.3]), bench.matrix(normal(4, 1)), bench.vector(normal(20))
    for body in (
        lambda ops: ops.scale(ops.scale(ops.embed(x), one), -7.5),
        lambda ops: ops.apply(SoftCap(30), ops.embed(x)),
        lambda ops: ops.columns(ops.embed(x), 3, 17, 20),
        lambda ops: ops.rms_norm(ops.embed(x), gains, 1e-6),
        lambda ops: ops.rms_norm(ops.embed(x), 15, 1e-6),
        lambda ops: ops.activate("sigmoid", ops.embed(gate), ops.embed(x)),
    ):
        assert_allclose(*bench.run(body, 4), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("experts", "choices"), [(1, 1), (5, 1), (5, 5), (37, 8)])
@pytest.mark.parametrize(("layout", "chunk"), [("f32", 1), ("bf16", 100), ("q8", 1), ("q8", 100)])
def test_experts(bench, experts, choices, layout, chunk):
    x, logits = bench.matrix(normal(100, 45)), bench.matrix(np.rint(2 * normal(100, experts)))
    routing = Route(choices, normalize=chunk > 1, gains=bench.vector(normal(experts)))
    ups, downs = (
        [bench.matrix(normal(*shape, seed=seed) / 8, layout) for seed in range(experts)]
        for shape in ((70, 45), (33, 70))
    )

    def body(ops):
        routes = ops.route(ops.embed(logits), routing)  # with many ties
        hidden = ops.activate("silu", ops.expert_linear(ops.embed(x), ups, routes))
        return ops.combine(ops.expert_linear(hidden, downs, routes), routes)

    assert_allclose(*bench.run(body, 100, chunk=chunk), atol=0.03 if layout == "q8" else 1e-5)


@pytest.mark.parametrize(
    ("key_heads", "value_heads", "key_dim", "value_dim", "taps", "tiled", "chunk"),
    [
        (1, 1, 1, 1, 1, False, 5),
        (2, 6, 20, 35, 4, False, 1),
        (2, 4, 128, 128, 4, True, 19),
        (1, 2, 256, 256, 8, True, 2),
    ],
)
def test_delta_net(bench, key_heads, value_heads, key_dim, value_dim, taps, tiled, chunk):
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    qkv = bench.matrix(normal(60, channels))
    sizes = np.resize(np.float32([1, 1, 1, 100]), (60, 1))
    gates = [bench.matrix(normal(60, value_heads, seed=seed) * sizes) for seed in (1, 2)]
    layer = Recurrence(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        tiled=tiled,
        filter=bench.vector(normal(channels, taps)),
        rates=bench.vector(-np.logspace(-3, 1, value_heads)),
        biases=bench.vector(normal(value_heads)),
    )

    def body(ops):
        return ops.delta_net(ops.embed(qkv), *map(ops.embed, gates), layer)

    assert_allclose(*bench.run(body, 60, chunk=chunk), atol=2e-5)


@pytest.mark.parametrize("sizes", [(1, 32), (20, 32), (96, 80), (64, 64), (512, 512)])
def test_mixing_heads(bench, sizes):
    x = bench.matrix(normal(3, 6 * sizes[0]))
    centres, gains = (normal(6 * sizes[0], seed=seed) for seed in (1, 2))
    mix = MixHeads(centres, gains, normal(*sizes))
    assert_allclose(*bench.run(lambda ops: ops.apply(mix, ops.embed(x)), 3), atol=2e-4)


@pytest.mark.parametrize("keys", KV_FORMATS)
@pytest.mark.parametrize("values", KV_FORMATS)
@pytest.mark.parametrize(("head_dim", "chunk"), [(32, 1), (96, 7), (128, 256)])
@pytest.mark.slow
def test_attention_reads_compressed_pages(bench, keys, values, head_dim, chunk):
    sizes = np.random.default_rng(0).choice(np.float32([0, 1e-3, 0.5, 1, 2]), (270, 1))
    q = bench.matrix(normal(270, 2 * head_dim))
    k, v = (bench.matrix(normal(270, head_dim, seed=seed) * sizes) for seed in (1, 2))
    cache = KVCache(0, 1, head_dim, keys, values)

    def body(ops):
        ops.store_kv(ops.embed(k), ops.embed(v), cache)
        return ops.attend(ops.embed(q), cache, 0.1)

    # A scale on the edge between two f16 numbers may round either way.
    assert_allclose(*bench.run(body, 270, chunk=chunk), atol=2e-3)


@pytest.mark.parametrize(
    ("kv_format", "error"), [("turbo3", 0.0345), ("turbo4", 0.0095), ("q8", 1e-4)]
)
@pytest.mark.parametrize("head_dim", [64, 80, 96, 128])
@pytest.mark.parametrize("outlier", [1, 30])
@pytest.mark.slow
def test_relative_squared_error_of_the_cache(bench, kv_format, error, head_dim, outlier):
    vectors = normal(1000, head_dim)
    vectors[:, -1] *= outlier  # the rotation must spread it
    values, cache = bench.matrix(vectors.reshape(1, -1)), KVCache(0, 1000, head_dim)

    def body(ops):  # attention over one position returns its value
        x = ops.embed(values)
        ops.store_kv(x, x, cache)
        return ops.attend(x, cache, 1.0)

    ours, _ = bench.run(body, 1, rewrite=lambda graph: with_kv_format(graph, kv_format, {}))
    assert np.square(ours.ravel() - vectors.ravel()).sum() / np.square(vectors).sum() < 1.05 * error


def test_q4_beats_plain_rounding_and_follows_importance(isa):
    values, importance = normal(64, 256), np.exp(3 * normal(256))
    plain = gguf.dequantize(gguf.quantize(values, Q4_1), Q4_1)
    even, weighted = (pack(isa, values, "q4_offset", w).to_floats() for w in (None, importance))
    assert np.square(even - values).sum() < 0.9 * np.square(plain - values).sum()
    assert (np.square(weighted - values) @ importance).sum() < 0.5 * (
        np.square(even - values) @ importance
    ).sum()
    constant = np.float32([[0] * 40, [0.5] * 40])
    assert_array_equal(
        pack(isa, constant, "q4_offset", np.zeros(40, np.float32)).to_floats(), constant
    )


@pytest.mark.parametrize("layout", ["q8", "q4_offset"])
def test_packed_bytes_do_not_depend_on_the_instruction_set(isa, layout):
    values = normal(40, 200) * np.logspace(-9, 3, 40, dtype=np.float32)[:, None]
    importance = np.exp(normal(200))
    expected = pack(runnable_isas()["scalar"], values, layout, importance)
    assert_array_equal(pack(isa, values, layout, importance).panels, expected.panels)
