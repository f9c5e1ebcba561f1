"""Each kernel on each runnable instruction set against NumPy, at odd sizes and extreme values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from firstword.ops import _native
from firstword.ops.interface import Cache, Rope
from firstword.ops.isa import runnable_isas
from support.programs import DTYPES, Bench, pack

LAYOUTS = [*DTYPES, "q8"]


@pytest.fixture
def bench(isa):
    return Bench(isa)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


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
    else:
        assert np.abs(ours - values).max() <= np.abs(values).max() / 127 * 0.501


def test_every_finite_half_survives_the_cache(bench):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    exact = halves[np.isfinite(halves)].astype(np.float32)
    ties = (exact[:-1] / 2 + exact[1:] / 2).astype(np.float32)
    values = np.resize(np.concatenate([exact, ties, [1e9, -1e9]]), (1, 250 * 512))
    table, zeros = bench.matrix(values), bench.matrix(values * 0)
    cache = Cache(0, 250, 512)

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


def test_int8_products_do_not_saturate(bench):
    signs = np.array([[1] * 64, [-1] * 64, [1, -1] * 32, [1, 1, -1, -1] * 16], np.float32)
    table, weight = bench.matrix(127 * signs), bench.matrix(127 * signs, "q8")
    bench.weights.matrices[weight].panels[0, 64:].reshape(-1, 16, 4)[:, 1] = 0  # -128
    assert_array_equal(*bench.run(lambda ops: ops.linear(ops.embed(table), weight), 4))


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


@pytest.mark.parametrize("function", ["silu", "gelu_tanh", "gelu", "relu"])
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
    x = bench.matrix(normal(50, 6 * pairs))
    rope = Rope(tuple(10000 ** -(np.arange(pairs) / pairs)), gain=1.25)
    assert_allclose(*bench.run(lambda ops: ops.rope(ops.embed(x), rope), 50, start), atol=2e-6)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "rows", "chunk", "scale"),
    [
        (1, 1, 1, 20, 256, 1.0),
        (3, 3, 64, 530, 1, 0.125),
        (6, 2, 80, 600, 256, 0.1),
        (7, 1, 20, 600, 4, 30.0),  # one position takes all the weight
        (71, 1, 8, 40, 3, 0.0),
        (2, 1, 512, 270, 100, 0.05),
    ],
)
def test_attention(bench, heads, kv_heads, head_dim, rows, chunk, scale):
    q = bench.matrix(normal(rows, heads * head_dim))
    k, v = (bench.matrix(normal(rows, kv_heads * head_dim, seed=seed)) for seed in (1, 2))
    cache = Cache(0, kv_heads, head_dim)

    def body(ops):
        ops.store_kv(ops.embed(k), ops.embed(v), cache)
        return ops.attend(ops.embed(q), cache, scale)

    assert_allclose(*bench.run(body, rows, chunk=chunk), atol=1e-5 * max(1, scale))


def test_packed_bytes_do_not_depend_on_the_instruction_set(isa):
    values = normal(40, 200) * np.logspace(-9, 5, 40, dtype=np.float32)[:, None]
    expected = pack(runnable_isas()["scalar"], values, "q8")
    assert_array_equal(pack(isa, values, "q8").panels, expected.panels)


class TestBindings:
    STEP = {  # noqa: RUF012
        "tokens": [1, 2],
        "positions": [15, 16],
        "row_offsets": [0, 2],
        "blocks": [0, 1],
        "block_offsets": [0, 2],
        "logit_rows": [1],
    }

    @pytest.fixture
    def program(self):
        isa = runnable_isas()["scalar"]
        program, x = _native.Program(isa, 1, 4, 2), np.zeros((4, 16), np.float32)
        program.embed(pack(isa, normal(10, 16), "f32").native(), False, x)
        program.store_kv(x, x, np.zeros((2, 1, 1024), np.uint8), 16)
        return program

    @pytest.mark.parametrize(
        "change",
        [
            {"tokens": [1, 10]},
            {"tokens": [-1, 1]},
            {"tokens": [], "positions": []},
            {"positions": [15]},
            {"positions": [15, 17]},
            {"positions": [31, 32]},
            {"positions": [-1, 0]},
            {"blocks": [0, 2]},
            {"row_offsets": [0, 1]},
            {"row_offsets": [0, 0, 2], "block_offsets": [0, 0, 2]},
            {"block_offsets": [0, 3]},
            {"block_offsets": [2, 0]},
            {"logit_rows": [2]},
            {"logit_rows": [0, 0, 0]},
        ],
        ids=str,
    )
    def test_a_bad_step_is_refused(self, program, change):
        with pytest.raises(ValueError):
            program.run(*(self.STEP | change).values())
        program.run(*self.STEP.values())

    @pytest.mark.parametrize(
        "bad",
        [
            np.zeros((3, 16), np.float32),
            np.zeros((4, 15), np.float32),
            np.zeros((4, 16), np.float64),
            np.zeros((16, 4), np.float32).T,
            np.zeros((4, 16), np.float32)[::-1],
            np.broadcast_to(np.float32(0), (4, 16)),
        ],
    )
    def test_a_bad_buffer_is_refused(self, program, bad):
        good = np.zeros((4, 16), np.float32)
        with pytest.raises((ValueError, TypeError)):
            program.add(good, good, bad)
