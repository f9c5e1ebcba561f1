"""NVRTC compiles every kernel for each generation of GPU, with exact arithmetic.

The product and attention kernels must also spill no registers.
"""

import re
from typing import get_args

import emulator
import pytest
from devices.test_kernels import KV_FORMATS, LAYOUTS

from firstword.devices.cpu.isa import choose_isa
from firstword.devices.cuda import compiler, device, driver, self_check, tiles
from firstword.devices.cuda.compiler import Kernel, compile_kernel
from firstword.errors import EngineError
from firstword.graph.caches import KVCache
from firstword.graph.tracer import trace
from support.programs import cpu, sized_groups

pytestmark = pytest.mark.slow

# The assembler may fuse a multiplication and an addition, unless they name their rounding.
INEXACT = re.compile(r"\S*\.(?:approx|ftz|full)\b\S*|\b(?:add|sub|mul|mad)\.f(?:32|64)\b")
GENERATIONS = [(8, 0), (9, 0), (12, 0)]


@pytest.fixture(params=GENERATIONS, ids=lambda pair: "sm_{}{}".format(*pair))
def target(request):
    """An emulated GPU gives the limits. `compile_kernel`, as it is imported here, stays NVRTC's."""
    with emulator.emulated(capability=request.param, multiprocessors=132):
        yield driver.Gpu(0)


def compile_and_check(kernel, target):
    """Checks that the kernel fits the GPU and has no inexact instruction."""
    assert kernel.shared_bytes <= target.shared_bytes, kernel
    compiled = compile_kernel(kernel, target.architecture)
    assert compiled.cubin.startswith(b"\x7fELF")
    assert not set(INEXACT.findall(compiled.ptx)), kernel
    return compiled


def spilled_bytes(kernel, target):
    """An array in local memory counts as a spill."""
    log = compile_and_check(kernel, target).log
    return max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", log)))


def assert_no_spills(kernels, target):
    spills = {" ".join(kernel.macros): spilled_bytes(kernel, target) for kernel in kernels}
    assert spills
    lines = [f"{size} bytes: {name}" for name, size in spills.items() if size]
    assert not lines, "\n".join(lines)


# To save time, these are compiled for one generation.
SM_90_ONLY = {"q5_offset", "q5k", "q3k", "iq4_nl", "iq4_xs", "mxfp4"}
PRODUCTS = [
    pytest.param(generation, layout, id="sm_{}{}-{}".format(*generation, layout))
    for layout in LAYOUTS
    for generation in ([(9, 0)] if layout in SM_90_ONLY else GENERATIONS)
]


@pytest.mark.parametrize(("target", "layout"), PRODUCTS, indirect=["target"])
def test_products(target, layout):
    """The usual layouts get every tile, and the others those of one row and of the longest step."""
    steps = [1 << power for power in range(12)] if layout in ("q8", "q4_offset") else [1, 2048]
    widths = [1024, 4096, 28672] if len(steps) > 2 else [28672]
    chosen = {tiles.product_tile(target, layout, rows, width) for rows in steps for width in widths}
    assert_no_spills({tiles.product_kernel(target, layout, tile) for tile in chosen}, target)


@pytest.mark.parametrize(
    ("head_dim", "group", "kv_format"),
    [
        (64, 3, "f16"),
        (256, 8, "f16"),
        (512, 8, "f16"),
        *((128, 4, kv_format) for kv_format in KV_FORMATS),
    ],
)
def test_attention(target, head_dim, group, kv_format):
    cache = KVCache(0, 8, head_dim, kv_format, kv_format)
    chosen = [tiles.attention_tile(cache, group, kind) for kind in get_args(tiles.AttentionKind)]
    assert_no_spills({tiles.attention_kernel(cache, group, tile) for tile in chosen}, target)


def test_latent_attention(target):
    cache = KVCache(0, 1, 576, is_latent=True)
    chosen = [tiles.attention_tile(cache, 20, kind) for kind in get_args(tiles.AttentionKind)]
    assert_no_spills({tiles.attention_kernel(cache, 20, tile) for tile in chosen}, target)


def test_all_other_kernels(target, tmp_path):
    """The self-check's graph has every operation, in few chains."""
    sizes = {"states": ((128, 128),), "state_spaces": ((64, 128),), "has_convolutions": True}
    attention = ((KVCache(0, 1, 32), 2, 1),)
    model = self_check._Model(self_check.Needs(("q8",), attention, **sizes, has_experts=True))
    graph = trace(model.forward)
    gpu = device.CudaDevice(0, cpu(choose_isa(), threads=1), tmp_path)
    kernels = gpu._runner(graph, model.weights, sized_groups(graph)).kernels()
    kernels.add(device._READ_MEMORY)
    assert {kernel.name for kernel in kernels} == {f.stem for f in compiler.SOURCES.glob("*.cu")}
    for kernel in kernels:
        if not kernel.name.endswith(("product", "attention")):
            compile_and_check(kernel, target)


@pytest.mark.parametrize("flag", ["--fmad", "--ftz", "--prec-div", "--prec-sqrt"])
def test_the_check_notices_each_inexact_flag(flag, tmp_path, monkeypatch):
    source = 'extern "C" __global__ void inexact(float* x) { *x = sqrtf(x[1] * x[2]) / x[3]; }'
    (tmp_path / "inexact.cu").write_text(source)
    monkeypatch.setattr(compiler, "SOURCES", tmp_path)
    assert not INEXACT.search(compile_kernel(Kernel("inexact", 32), "sm_90").ptx)
    opposite = {f"{flag}=true": f"{flag}=false", f"{flag}=false": f"{flag}=true"}
    monkeypatch.setattr(compiler, "FLAGS", [opposite.get(each, each) for each in compiler.FLAGS])
    assert INEXACT.search(compile_kernel(Kernel("inexact", 32), "sm_90").ptx)


def test_a_gpu_that_the_compiler_does_not_know():
    with pytest.raises(EngineError, match=r"could not compile stop_clock\.cu for sm_990"):
        compile_kernel(Kernel("stop_clock", 32), "sm_990")
