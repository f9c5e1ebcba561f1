"""Kernels trust their arguments, so the bindings must refuse every bad one."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

from firstword.devices.cpu import _native
from firstword.devices.cpu.binding import native_matrix
from firstword.devices.cpu.isa import runnable_isas
from firstword.graph import layouts
from firstword.graph.ops import adapters, columns, routing, rows
from firstword.graph.ops.base import RowOp
from support.programs import normal, pack

ROW_OPS_HEADER = Path(__file__).parents[2] / "csrc/kernels/row_ops.h"
SCALAR = runnable_isas()["scalar"]
FULL, WINDOW, STATE = [[0, 1]], [[1, 2]], [[0, 3]]  # one sequence's table in each cache group
STEP = {
    "tokens": [1, 2],
    "positions": [15, 16],
    "row_offsets": [0, 2],
    "tables": [FULL, WINDOW, STATE],
    "logit_rows": [1],
    "draws": [],
}


def zeros(*shape):
    return np.zeros(shape, np.float32)


def table():
    return native_matrix(pack(SCALAR, normal(10, 16), "f32"))


def pages(blocks, window, cache_group):
    memory = np.zeros((blocks, 1, 1024), np.uint8)
    return _native.Pages(memory, 16, "f16", "f16", window, cache_group)


def run(program, **changes):
    program.run(*(STEP | changes).values())


@pytest.fixture
def program():
    """It has two full blocks, three window blocks and four states."""
    program, x = _native.Program(SCALAR, _native.ThreadPool(1), 4, 2), zeros(4, 16)
    program.row_op("Embed", [], {"table": table(), "index": "token"}.__getitem__, x)
    program.store_kv(x, x, pages(2, window=0, cache_group=0))
    program.store_kv(x, x, pages(3, window=5, cache_group=1))
    program.delta_net(
        qkv=x,
        forgetting=zeros(4, 1),
        writing=zeros(4, 1),
        filter=zeros(2, 16),
        rates=zeros(1),
        biases=zeros(1),
        key_heads=1,
        tiled=False,
        states=zeros(4, 1, _native.state_floats(4, 8, 2)),
        cache_group=2,
        out=zeros(4, 8),
    )
    return program


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": [1, 10]},
        {"tokens": [-1, 1]},
        {"tokens": [], "positions": []},
        {"tokens": [1] * 5, "positions": [0, 1, 2, 3, 4], "row_offsets": [0, 5]},
        {"positions": [15]},
        {"positions": [15, 17]},
        {"positions": [31, 32]},
        {"positions": [-1, 0]},
        {"row_offsets": []},
        {"row_offsets": [0, 1]},
        {"row_offsets": [1, 2]},
        {"row_offsets": [0, 0, 2], "tables": [FULL * 2, WINDOW * 2, STATE * 2]},
        {"row_offsets": [0, 1, 2]},
        {"logit_rows": [2]},
        {"logit_rows": [-1]},
        {"logit_rows": [0, 0, 0]},
        {"tables": []},
        {"tables": [FULL, WINDOW]},
        {"tables": [[], WINDOW, STATE]},
        {"tables": [FULL * 2, WINDOW, STATE]},
        {"tables": [FULL, WINDOW, STATE, FULL * 2]},
        {"tables": [[[0]], WINDOW, STATE]},
        {"tables": [[[0, 2]], WINDOW, STATE]},
        {"tables": [[[0, -1]], WINDOW, STATE]},
        {"tables": [FULL, [[0]], STATE]},
        {"tables": [FULL, [[0, 3]], STATE]},
        {"tables": [FULL, [[0, -1]], STATE]},
        {"tables": [FULL, WINDOW, [[0]]]},
        {"tables": [FULL, WINDOW, [[0, 0, 0]]]},
        {"tables": [FULL, WINDOW, [[0, -1]]]},
        {"tables": [FULL, WINDOW, [[4, 0]]]},
        {"tables": [FULL, WINDOW, [[0, 4]]]},
    ],
    ids=str,
)
def test_a_bad_step_is_refused(program, change):
    with pytest.raises(ValueError):
        run(program, **change)
    run(program)


def test_a_cache_group_is_as_large_as_its_smallest_layer_and_of_one_kind(program):
    x = zeros(4, 16)
    with pytest.raises(ValueError, match="both KV and recurrent state"):
        program.store_kv(x, x, pages(4, window=0, cache_group=2))
    with pytest.raises(ValueError, match="cache group is out of range"):
        program.store_kv(x, x, pages(4, window=0, cache_group=-1))
    program.store_kv(x, x, pages(2, window=5, cache_group=1))
    with pytest.raises(ValueError, match="block is out of range"):
        run(program)


# nanobind refuses an input of the wrong type itself, and the bindings check the output.
WRONG_TYPE = "incompatible function arguments|has the wrong type"


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (zeros(3, 16), "lacks rows"),
        (zeros(4, 15), "wrong width"),
        (zeros(16, 4).T, "not contiguous"),
        (zeros(4, 16)[::-1], "not contiguous"),
        (np.zeros(257, np.uint8)[1:].view(np.float32).reshape(4, 16), "not aligned"),
        (np.zeros((4, 16), np.float64), WRONG_TYPE),
        (np.broadcast_to(np.float32(0), (4, 16)), WRONG_TYPE),  # it is read-only
        (zeros(64), WRONG_TYPE),
        ([[0.0] * 16] * 4, WRONG_TYPE),
        (None, WRONG_TYPE),
    ],
)
@pytest.mark.parametrize("place", range(3))
def test_a_bad_buffer_is_refused(program, bad, message, place):
    buffers = [zeros(4, 16) for _ in range(3)]
    program.row_op("Add", buffers[:2], {}.__getitem__, buffers[2])
    buffers[place] = bad
    with pytest.raises((ValueError, TypeError), match=message):
        program.row_op("Add", buffers[:2], {}.__getitem__, buffers[2])


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("Add", 1, "an input is missing"),
        ("Add", 3, "too many inputs"),
        ("Subtract", 2, "no kernel for Subtract"),
        ("add", 2, "no kernel for add"),
    ],
)
def test_a_wrong_name_or_number_of_inputs_is_refused(program, name, inputs, message):
    with pytest.raises(ValueError, match=message):
        program.row_op(name, [zeros(4, 16)] * inputs, {}.__getitem__, zeros(4, 16))


# The widths of the inputs, the attributes and the output's width of a good call.
GOOD_CALLS = {
    "Embed": ([], {"table": table(), "index": "token"}, 16),
    "Scale": ([16], {"gain": 2.0}, 16),
    "Columns": ([16], {"first": 1, "count": 3, "period": 8}, 6),
    "Norm": (
        [16],
        {"head_dim": 8, "weight": zeros(8), "bias": None, "epsilon": 1e-5, "centre": False},
        16,
    ),
    "Activate": ([16, 16], {"function": "silu"}, 16),
    "Angles": ([], {"pairs": 4, "frequencies": zeros(4), "gain": 1.0}, 8),
    "Rotate": ([16, 8], {"pairs": 4, "head_dim": 8}, 16),
    "MixHeads": (
        [16],
        {"from_dim": 8, "to_dim": 3, "matrix": zeros(8, 3)}
        | {"centres": zeros(16), "gains": zeros(16)},
        6,
    ),
    "Route": ([16], {"choices": 2, "normalize": True, "gains": None}, 4),
}


def add_call(program, name, attributes):
    inputs, _, width = GOOD_CALLS[name]
    program.row_op(name, [zeros(4, x) for x in inputs], attributes.__getitem__, zeros(4, width))


@pytest.mark.parametrize("name", GOOD_CALLS)
def test_a_missing_attribute_is_refused(program, name):
    good = GOOD_CALLS[name][1]
    for missing in good:
        with pytest.raises(KeyError, match=missing):
            add_call(program, name, {key: good[key] for key in good if key != missing})
    add_call(program, name, good)
    run(program)
    with pytest.raises(ValueError, match="already run"):
        add_call(program, name, good)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("Embed", {"index": "yes"}),
        ("Scale", {"gain": zeros(2)}),
        ("Columns", {"first": -1}),
        ("Columns", {"first": 6}),
        ("Columns", {"first": 1 << 32}),
        ("Columns", {"count": 2}),
        ("Columns", {"period": 0}),
        ("Columns", {"period": 7}),
        ("Norm", {"head_dim": 0}),
        ("Norm", {"head_dim": 5, "weight": None}),
        ("Norm", {"weight": zeros(7)}),
        ("Norm", {"weight": zeros(16)[::2]}),
        ("Norm", {"bias": np.zeros(8, np.float64)}),
        ("Activate", {"function": "tanh"}),
        ("Angles", {"frequencies": zeros(3)}),
        ("Angles", {"frequencies": None}),
        ("Angles", {"pairs": 5, "frequencies": zeros(5)}),
        ("Rotate", {"pairs": 3}),
        ("Rotate", {"head_dim": 0}),
        ("Rotate", {"head_dim": 4}),
        ("Rotate", {"head_dim": 12}),
        ("MixHeads", {"from_dim": 0}),
        ("MixHeads", {"to_dim": 4, "matrix": zeros(8, 4)}),
        ("MixHeads", {"matrix": zeros(3, 8)}),
        ("MixHeads", {"centres": zeros(8)}),
        ("Route", {"choices": 0}),
        ("Route", {"choices": 17}),
        ("Route", {"gains": zeros(15)}),
    ],
)
def test_an_attribute_that_does_not_fit_is_refused(program, name, change):
    with pytest.raises(ValueError):
        add_call(program, name, GOOD_CALLS[name][1] | change)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("Embed", {"table": zeros(10, 16)}),
        ("Embed", {"table": None}),
        ("Scale", {"gain": "two"}),
        ("Columns", {"count": 3.5}),
        ("Columns", {"count": None}),
        ("Activate", {"function": 0}),
        ("MixHeads", {"matrix": zeros(24)}),
    ],
)
def test_an_attribute_of_the_wrong_type_is_refused(program, name, change):
    # nanobind reports a cast that fails as a RuntimeError.
    with pytest.raises(RuntimeError):
        add_call(program, name, GOOD_CALLS[name][1] | change)


@pytest.mark.parametrize("name", ["Embed", "Angles"])
def test_what_reads_tokens_or_positions_is_refused_among_the_logit_rows(program, name):
    program.select(zeros(4, 16), zeros(2, 16))
    with pytest.raises(ValueError, match="a row for each token"):
        add_call(program, name, GOOD_CALLS[name][1])


GOOD_STAGES = {
    "convolve": {
        "cache_group": 2,
        "x": (4, 20),
        "filter": (3, 20),
        "bias": (20,),
        "silu": True,
        "states": (4, 2, 32),
        "out": (4, 20),
    },
    "scan": dict.fromkeys(("rates", "biases", "skips"), (2,))
    | {
        "cache_group": 2,
        "xbc": (4, 16),
        "steps": (4, 2),
        "groups": 1,
        "states": (4, 2, 48),
        "out": (4, 10),
    },
    "move_heads": {"wide": (4, 15), "narrow": (12, 5), "routes": (4, 6), "joins": False},
    "attend": {"queries": (4, 32), "scale": 1, "soft_cap": 0, "sinks": (2,), "out": (4, 32)},
}


@pytest.mark.parametrize("name", GOOD_STAGES)
def test_a_stage_refuses_any_array_that_is_too_short(program, name):
    """A smaller pool of states is no fault. It only limits the blocks that a step may name."""

    def add(**changes):
        values = GOOD_STAGES[name] | changes
        arrays = {key: zeros(*x) if isinstance(x, tuple) else x for key, x in values.items()}
        if name == "attend":
            arrays |= {"cache": pages(2, window=0, cache_group=0), "distance_biases": None}
        getattr(program, name)(**arrays)

    for key, shape in GOOD_STAGES[name].items():
        if not isinstance(shape, tuple):
            continue
        for axis in range(1 if key == "states" else 0, len(shape)):
            with pytest.raises(ValueError):
                add(**{key: tuple(size - (i == axis) for i, size in enumerate(shape))})
    add()
    run(program)


def test_row_operations_and_their_kernels_pair_up(program):
    members = (op for module in (adapters, columns, routing, rows) for op in vars(module).values())
    operations = (op for op in members if isinstance(op, type) and issubclass(op, RowOp))
    classes = {op.__name__ for op in operations if not inspect.isabstract(op)}
    assert set(re.findall(r"^\s*X\((\w+), \w+\)", ROW_OPS_HEADER.read_text(), re.M)) == classes
    for name in classes:  # the built module knows the name, and goes on to ask for arguments
        with pytest.raises((KeyError, ValueError)) as refusal:
            program.row_op(name, [], {}.__getitem__, zeros(4, 16))
        assert "no kernel" not in str(refusal.value)


def test_python_and_the_kernels_know_the_same_layouts():
    assert sorted(_native.LAYOUTS) == sorted([*layouts.FLOAT_LAYOUTS, *layouts._LAYOUTS])
    assert layouts.PANEL_ROWS == _native.LANES
    with pytest.raises(ValueError, match="q2"):
        _native.Matrix("q2", 1, 1, np.zeros((1, 64), np.uint8))


@pytest.mark.parametrize("layout", _native.LAYOUTS)
def test_python_and_the_kernels_agree_on_the_size_of_panels(layout):
    for height, width in [(1, 1), (16, 32), (17, 33), (32, 64), (5, 65), (40, 256), (33, 257)]:
        panels, size = layouts.panels_shape(layout, height, width)
        _native.Matrix(layout, height, width, np.zeros((panels, size), np.uint8))
        for wrong in (panels + 1, size), (panels, size + 4), (panels, size - 4):
            with pytest.raises(ValueError, match="shape"):
                _native.Matrix(layout, height, width, np.zeros(wrong, np.uint8))


def test_pieces_and_narrowing_are_refused_where_they_cannot_be(program):
    with pytest.raises(ValueError, match="plain chain"):
        program.start_piece()
    program.select(zeros(4, 16), zeros(2, 16))
    with pytest.raises(ValueError, match="a row for each token"):
        program.mark_narrowing()
