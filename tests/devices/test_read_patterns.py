"""Products of one or two rows read their weights in the pattern that is fastest for one row."""

import shutil
import subprocess
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

from support.commands import require
from support.programs import LAYOUTS, Bench, normal

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_pattern_changes_a_bit(isa, layout):
    """A program's first product tries every pattern within 18 steps of one row."""
    bench = Bench(isa)
    table, bias = bench.matrix(normal(40, 300)), bench.vector(normal(1531))
    weight = bench.matrix(normal(1531, 300, seed=1), layout)
    together, *apart = (
        bench.run(lambda ops: ops.linear(ops.embed(table), weight, bias), 40, chunk=chunk)[0]
        for chunk in (40, 1, 2)
    )
    for outputs in apart:
        assert_array_equal(outputs, together)


def test_the_fastest_pattern_is_found_despite_interruptions(tmp_path):
    require(shutil.which("g++"), "g++")
    flags = "-std=c++20", "-O1", "-Icsrc", "-Wall", "-Wextra", "-Werror"
    sources = "tests/native/read_tuner.cpp", "csrc/runtime/read_tuner.cpp"
    subprocess.run(["g++", *flags, *sources, "-o", tmp_path / "tuner"], cwd=ROOT, check=True)
    lines = subprocess.check_output([tmp_path / "tuner"], text=True).splitlines()
    chosen, shares, kinds = zip(*map(str.split, lines), strict=True)
    assert chosen == tuple("012345")
    assert max(map(float, shares)) < 0.02
    assert set(kinds) == {"5"}
