"""Each kernel gives the CPU's bits. Here `bench` compares the two devices after every step."""

from itertools import product

import numpy as np
import pytest
from devices import test_kernels as shared

from firstword.devices.cuda import tiles
from firstword.graph.caches import KVCache
from firstword.graph.ops.routing import Route
from firstword.graph.ops.rows import SoftCap
from firstword.graph.tracer import Rope, trace
from support.logits import plan_for
from support.programs import DTYPES, normal, poison, sized_groups

pytestmark = pytest.mark.slow

test_packing_and_embedding = shared.test_packing_and_embedding
test_every_scale_of_four_bit_floats = shared.test_every_scale_of_four_bit_floats
test_every_finite_half_survives_the_cache = shared.test_every_finite_half_survives_the_cache
test_matmul = shared.test_matmul
test_int8_products_do_not_saturate = shared.test_int8_products_do_not_saturate
test_the_largest_narrow_codes = shared.test_the_largest_narrow_codes_do_not_overflow
test_zeros_and_nan = shared.test_zero_and_tiny_activations_stay_finite_and_nan_spreads
test_add_and_norms = shared.test_add_and_norms
test_activations = shared.test_activations
test_rope = shared.test_rope
test_attention = shared.test_attention
test_scales_caps_columns_and_norms_of_heads = shared.test_scales_caps_columns_and_norms_of_heads
test_experts = shared.test_experts
test_delta_net = shared.test_delta_net
test_mixing_heads = shared.test_mixing_heads


@pytest.mark.parametrize(
    ("window", "heads", "chunk", "kv_format"),
    [
        (1, 7, 29, "q8"),
        (3, 4, 5, "f16"),
        (16, 1, 256, "f16"),
        (70, 4, 1, "f16"),
        (256, 7, 29, "q8"),
        (300, 1, 256, "f16"),
        (300, 4, 5, "f16"),
    ],
)
def test_attention_in_a_window(bench, window, heads, chunk, kv_format):
    shared.test_attention_in_a_window(bench, window, heads, chunk, kv_format)


@pytest.mark.parametrize(("keys", "values"), list(product(range(4), repeat=2)))
def test_attention_reads_compressed_pages(bench, keys, values):
    """Each format meets each shape once for keys, and once for values."""
    shape = [(32, 2), (96, 7), (128, 256), (64, 100)][(keys + values) % 4]
    formats = shared.KV_FORMATS[keys], shared.KV_FORMATS[values]
    shared.test_attention_reads_compressed_pages(bench, *formats, *shape)


EXTREMES = np.float32([0, -0.0, 1e-45, -1e-39, 1e-30, 65520, -1e19, 3e38, np.inf, -np.inf, np.nan])


def extreme_rows(width, seed=0):
    """Each extreme fills one row, and is one number of another. The last rows are ordinary."""
    rows = normal(2 * len(EXTREMES) + 3, width, seed=seed)
    rows[: len(EXTREMES)] = EXTREMES[:, None]
    for index, value in enumerate(EXTREMES):
        rows[len(EXTREMES) + index, (7 * index + seed) % width] = value
    return rows


def run_rows(bench, body, rows):
    """Runs one step, in which each row is a sequence of its own, without the NumPy reference."""
    graph = trace(lambda ops: ops.logit_rows(body(ops)))
    runner = bench.device.compile(graph, bench.weights, sized_groups(graph, rows, rows))
    for index, group in enumerate(runner.groups):
        poison(runner, index, group.num_blocks)
    plan = plan_for(runner.groups, [([row], 0, [row]) for row in range(rows)])
    outputs = np.array(list(runner.outputs(plan)))
    assert np.isfinite(outputs[-1]).all()
    return outputs


def test_row_operations_on_extreme_values(bench):
    x, y = (bench.table(extreme_rows(72, seed)) for seed in (0, 1))
    gains, biases = map(bench.vector, normal(2, 72))
    functions = ["silu", "gelu_tanh", "gelu", "sigmoid", "relu"]
    for body in (
        lambda ops: ops.add(ops.embed(x), ops.scale(ops.embed(y), -1e-3)),
        lambda ops: ops.apply(SoftCap(30), ops.embed(x)),
        lambda ops: ops.rms_norm(ops.embed(x), gains, 1e-6),
        lambda ops: ops.layer_norm(ops.embed(x), gains, biases, 1e-6),
        lambda ops: ops.rope(ops.embed(x), Rope((1.0, 0.1, 0.01))),
        *(lambda ops, f=f: ops.activate(f, ops.embed(x), ops.embed(y)) for f in functions),
    ):
        run_rows(bench, body, x.rows)


@pytest.mark.parametrize("layout", shared.LAYOUTS)
def test_products_of_extreme_values(bench, layout):
    x, weight = bench.table(extreme_rows(75)), bench.matrix(normal(20, 75), layout)
    run_rows(bench, lambda ops: ops.linear(ops.embed(x), weight), x.rows)


@pytest.mark.parametrize("kv_format", shared.KV_FORMATS)
def test_extreme_keys_and_values(bench, kv_format):
    extreme, plain = bench.table(extreme_rows(32)), bench.matrix(normal(25, 32))
    cache = KVCache(0, 1, 32, kv_format, kv_format)
    for inputs in ((extreme, plain, plain), (plain, extreme, plain), (plain, plain, extreme)):

        def body(ops, inputs=inputs):
            queries, keys, values = map(ops.embed, inputs)
            ops.store_kv(keys, values, cache)
            return ops.attend(queries, cache, 0.2)

        run_rows(bench, body, extreme.rows)


@pytest.mark.parametrize("normalize", [False, True])
def test_extreme_router_logits_spoil_only_their_own_rows(bench, normalize):
    logits, x = bench.table(extreme_rows(9)), bench.matrix(normal(25, 45))
    experts = [bench.matrix(normal(20, 45, seed=seed), "q8") for seed in range(9)]

    def body(ops):
        routes = ops.route(ops.embed(logits), Route(3, normalize))
        return ops.combine(ops.expert_linear(ops.embed(x), experts, routes), routes)

    run_rows(bench, body, x.rows)


TILES = list(dict.fromkeys(tile for some in tiles.PRODUCT_TILES.values() for tile in some))


@pytest.fixture(params=TILES, ids=lambda tile: "x".join(map(str, tile[:5])))
def tile(request, monkeypatch):
    """Gives every product this tile, whatever its size."""
    monkeypatch.setattr(tiles, "product_tile", lambda *_: request.param)
    return request.param


# These cover every size of a bundle and every number of terms, which are what shape a tile.
TILED_LAYOUTS = [*DTYPES, "q8", "q4_offset", "q6k", "q5", "q4", "q4k", "q2k", "mxfp4"]


@pytest.mark.parametrize("layout", TILED_LAYOUTS)
def test_every_tile_of_a_product(bench, gpu, tile, layout):
    """Two matrices share x. Rows and outputs spill into a second tile, and the ring wraps round."""
    kernel = tiles.product_kernel(gpu.gpu, layout, tile)
    if kernel.shared_bytes > gpu.gpu.shared_bytes:
        pytest.skip("This GPU is never given the tile.")
    sizes = {name.lower(): value for name, value in kernel.constants}
    columns = sizes["stages"] * sizes["slices"] * (32 if layout in DTYPES else 128) + 77
    rows, outputs = tile.rows + 3 * (tile.rows > 1), 16 * tile.panels + 5
    x, bias = bench.matrix(normal(rows, columns)), bench.vector(normal(outputs))
    first, second = (bench.matrix(normal(outputs, columns, seed=i), layout) for i in (1, 2))

    def body(ops):
        inputs = ops.embed(x)
        return ops.add(ops.linear(inputs, first, bias), ops.linear(inputs, second))

    run_rows(bench, body, rows)


def test_every_tile_of_experts(bench, tile):
    """One expert has more rows than a tile, and one has none."""
    rows = tile.rows + 3 * (tile.rows > 1)
    x, logits = (
        bench.matrix(normal(rows, 150)),
        bench.matrix(normal(rows, 5) + np.float32([0, 9, 0, -9, 0])),
    )
    experts = [bench.matrix(normal(37, 150, seed=seed), "q8") for seed in range(5)]

    def body(ops):
        routes = ops.route(ops.embed(logits), Route(2))
        return ops.combine(ops.expert_linear(ops.embed(x), experts, routes), routes)

    run_rows(bench, body, rows)
