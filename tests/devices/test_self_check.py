"""The start-up self-check covers every row operation, layout and KV format."""

import shutil
import subprocess
from pathlib import Path
from typing import get_args

import pytest

from firstword.devices.cpu import _native
from firstword.graph.ops import adapters, columns, routing, rows
from firstword.graph.ops.base import RowOp
from support.commands import require

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SOURCES = [
    *(f"csrc/runtime/{name}.cpp" for name in ("cpu", "sampler", "self_check")),
    "csrc/kernels/table.cpp",
    "tests/native/self_check_coverage.cpp",
]
KV_FORMATS = ["f16", "q8", "turbo4", "turbo3"]


def test_one_broken_kernel_changes_the_digest(tmp_path):
    require(shutil.which("g++"), "g++")
    flags = ["-std=c++20", "-Og", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", "-Wno-psabi"]
    flags += ["-Icsrc", "-DFW_SCALAR", "-DFW_ISA=tested", '-DFW_ISA_NAME=""']
    flags += ['-DFW_ISA_HEADER="simd/scalar.h"', "-DFW_QUICK_BUILD"]
    # The linker drops CPU detection, which names the instruction sets that are left out here.
    flags += ["-ffunction-sections", "-Wl,--gc-sections"]
    subprocess.run(["g++", *flags, *SOURCES, "-o", tmp_path / "coverage"], cwd=ROOT, check=True)
    printed = subprocess.check_output([tmp_path / "coverage"], text=True)

    row_ops = [op for module in (adapters, columns, routing, rows) for op in vars(module).values()]
    row_ops = {op for op in row_ops if isinstance(op, type) and issubclass(op, RowOp)}
    variants = {
        "row_op": [op.__name__ for op in row_ops - {RowOp, routing.Routing}],
        "activate": get_args(rows.Activation),
        "embed": _native.LAYOUTS,
        "matmul": _native.LAYOUTS,
        "store_kv": KV_FORMATS,
        "attend": KV_FORMATS,
    }
    expected = {f"{kind} {name} noticed" for kind, names in variants.items() for name in names}
    assert set(printed.splitlines()) == expected | {"intact add missed"}
