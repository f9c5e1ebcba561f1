"""The emulator computes what a GPU does, and refuses what a GPU may get wrong."""

import ctypes
import re
import subprocess
import sys
import threading
from pathlib import Path

import emulator
import numpy as np
import pytest

from firstword.devices.cuda import compiler, driver
from firstword.errors import EngineError, UnavailableError

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
CASES = re.findall(r"^  k(\w+),$", (HERE / "samples/sample.cu").read_text(), re.MULTILINE)
POISON = 0x7FF77FF7


class Sample(ctypes.Structure):
    _fields_ = (("data", ctypes.c_uint64), ("which", ctypes.c_int))


class Bench:
    """The sample kernel on the first GPU, with 1,024 numbers to work on."""

    def __init__(self, shared_bytes=2048):
        self.gpu = driver.Gpu(0)
        self.stream, self.memory = driver.Stream(self.gpu), driver.Memory(self.gpu, 4096)
        kernel = compiler.Kernel("sample", 64, 2048)
        cubin = compiler.compile_kernel(kernel, self.gpu.architecture).cubin
        self.function = driver.Function(self.gpu, cubin, "sample", 64, shared_bytes)

    def launch(self, case, grid=(1, 1), address=None):
        arguments = Sample(address or self.memory.address, CASES.index(case))
        self.stream.launch(self.function, grid, arguments)

    def read(self):
        self.stream.download(numbers := np.empty(1024, np.int32), self.memory.address)
        return numbers

    def run(self, case, numbers=0, grid=(1, 1)):
        self.stream.upload(self.memory.address, np.zeros(1024, np.int32) + numbers)
        self.launch(case, grid)
        return self.read()


@pytest.fixture(autouse=True)
def _samples(monkeypatch):
    monkeypatch.setattr(compiler, "SOURCES", HERE / "samples")


@pytest.fixture
def machine():
    with emulator.emulated() as machine:
        yield machine


@pytest.fixture(params=emulator.ORDERS)
def ordered(request):
    with emulator.emulated(order=request.param) as machine:
        yield machine


def test_copies_and_barriers(ordered):
    numbers = np.arange(1024, dtype=np.int32)
    result = Bench().run("CopyThroughShared", numbers)
    assert (result[:256].reshape(64, 4) == numbers[:256].reshape(64, 4)[::-1]).all()


def test_votes_and_shuffles(ordered):
    votes, sums, picked, neighbours = Bench().run("Collectives")[:256].reshape(4, 64)
    t = np.arange(64)
    assert (votes == 22 + 100).all()
    assert (sums == (t + 1000 * (t % 32 < 16)).reshape(4, 16).sum(1).repeat(16)).all()
    assert (picked == t // 16 * 16 + 2).all()
    assert (neighbours == t ^ 1).all()


def test_mma_is_a_matrix_product(ordered):
    codes = np.random.default_rng(0).integers(-128, 128, 4096, dtype=np.int8)
    a, b = np.split(codes[:768].reshape(24, 32).astype(int), [16])
    result = Bench().run("Mma", codes.view(np.int32))
    assert (result[256:384].reshape(16, 8) == a @ b.T + 7).all()


def test_atomics(ordered):
    assert list(Bench().run("Atomics", grid=(3, 2))[:3]) == [6 * sum(range(64)), 63, -63]


def test_threads_and_blocks_run_in_each_order():
    seen = {}
    for order in emulator.ORDERS:
        with emulator.emulated(order=order):
            seen[order] = list(Bench().run("Order", grid=(8, 1))[1:513])
    assert seen["forward"] == seen["reverse"][::-1] == sorted(seen["shuffled"]) == list(range(512))
    assert seen["shuffled"] not in (seen["forward"], seen["reverse"])


def test_new_memory_is_poisoned(machine):
    assert (Bench().read() == POISON).all()
    assert (Bench().run("FreshShared", grid=(2, 1))[:64] == POISON).all()


def test_a_copy_arrives_only_when_its_group_is_waited_for(machine):
    assert list(Bench().run("EarlyCopyRead", 5)[:128]) == [5, POISON] * 64


@pytest.mark.parametrize(
    ("case", "status", "message"),
    [
        ("PastGlobalEnd", "ILLEGAL_ADDRESS", "63 .* offset 4096 of an allocation of 4096 bytes"),
        ("PastSharedEnd", "ILLEGAL_ADDRESS", "offset 2048 of shared memory, which has 2048"),
        ("PastArrayEnd", "ILLEGAL_ADDRESS", "indexes an array out of bounds"),
        ("MisalignedLoad", "MISALIGNED_ADDRESS", r"misaligned for its type\n  at sample.cu:\d+"),
        ("MisalignedCopy", "MISALIGNED_ADDRESS", "misaligned copy"),
        ("MissingBarrier", "LAUNCH_FAILED", "no barrier between"),
        ("MissingSecondBarrier", "LAUNCH_FAILED", "no barrier between"),
        ("MissingWarpBarrier", "LAUNCH_FAILED", "no barrier between"),
        ("MissingBarrierAfterCopy", "LAUNCH_FAILED", "no barrier between"),
        ("ReadFromOtherBlock", "LAUNCH_FAILED", "another block of the same launch"),
        ("DivergentBarrier", "ILLEGAL_INSTRUCTION", "divergent barrier"),
        ("DivergentShuffle", "ILLEGAL_INSTRUCTION", "divergent shuffle"),
        ("ShuffleOutsideMask", "ILLEGAL_INSTRUCTION", "takes no part"),
        ("PartialMma", "ILLEGAL_INSTRUCTION", "some lanes have left"),
        ("WideShift", "LAUNCH_FAILED", "too many bits"),
        ("EarlyWrite", "LAUNCH_FAILED", "writes global memory before wait_for_previous_kernel"),
        ("NoWait", "LAUNCH_FAILED", "no block calls wait_for_previous_kernel"),
    ],
)
def test_a_faulty_kernel_is_explained_and_stops_the_gpu(ordered, case, status, message):
    bench = Bench()
    with pytest.raises(UnavailableError, match=status):
        bench.run(case, grid=(2, 1))
    assert re.search(message, ordered.violations[0])
    with pytest.raises(UnavailableError, match=status):
        bench.gpu.free_bytes()


def test_before_it_waits_a_kernel_may_read_uploads_but_not_results(machine):
    bench = Bench()
    bench.run("EarlyRead")
    bench.launch("Increment")
    bench.launch("EarlyRead")
    with pytest.raises(UnavailableError):
        bench.read()
    assert "reads what an earlier kernel wrote" in machine.violations[0]


def test_a_kernel_cannot_use_host_memory(machine):
    bench, numbers = Bench(), np.zeros(64, np.int32)
    bench.launch("Increment", address=numbers.ctypes.data)
    with pytest.raises(UnavailableError, match="ILLEGAL_ADDRESS"):
        bench.read()
    assert "host pointer" in machine.violations[0]


def test_a_kernel_cannot_use_freed_memory(machine):
    bench = Bench()
    bench.launch("Increment", address=driver.Memory(bench.gpu, 4096).address)
    with pytest.raises(UnavailableError, match="ILLEGAL_ADDRESS"):
        bench.read()
    assert "freed" in machine.violations[0]


def test_the_host_cannot_read_device_memory(machine):
    program = """if True:
        import ctypes, resource
        from firstword.devices.cuda import driver
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        memory = driver.Memory(driver.Gpu(0), 8)
        ctypes.string_at(memory.address, 8)
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode and "the host used a device pointer" in result.stderr


def test_copies_stay_inside_an_allocation(machine):
    bench = Bench()
    with pytest.raises(UnavailableError, match="INVALID_VALUE"):
        bench.stream.upload(bench.memory.address + 1, np.zeros(1024, np.int32))
    with pytest.raises(UnavailableError, match="INVALID_VALUE"):
        address = bench.memory.address
        bench.gpu.call("cuMemcpyDtoHAsync", address, address, 4, bench.stream._handle)


def test_memory_runs_out_and_comes_back():
    with emulator.emulated(memory_bytes=1000):
        gpu = driver.Gpu(0)
        memory = driver.Memory(gpu, 600)
        with pytest.raises(EngineError, match="out of memory"):
            driver.Memory(gpu, 600)
        del memory
        assert gpu.free_bytes() == 1000


@pytest.mark.parametrize("grid", [(0, 1), (1, 0), (1, 65536), (2**31, 1)])
def test_the_grid_has_limits(machine, grid):
    with pytest.raises(UnavailableError, match="INVALID_VALUE"):
        Bench().launch("Increment", grid)


def test_a_block_has_limits(machine):
    bench = Bench()
    bench.function.threads = 96
    with pytest.raises(UnavailableError, match="INVALID_VALUE"):
        bench.launch("Increment")
    bench.function.threads, bench.function.shared_bytes = 64, 2049
    with pytest.raises(UnavailableError, match="INVALID_VALUE"):
        bench.launch("Increment")


@pytest.mark.parametrize(("capability", "kib"), [((8, 0), 163), ((9, 0), 227), ((12, 0), 99)])
def test_shared_memory_has_the_limit_of_the_capability(capability, kib):
    with emulator.emulated(capability=capability):
        assert Bench(kib << 10).run("Increment")[0] == 1
        with pytest.raises(UnavailableError, match="INVALID_VALUE"):
            Bench((kib << 10) + 1)


def test_a_struct_of_another_size_is_refused(machine):
    bench = Bench()
    with pytest.raises(AssertionError, match="takes 16 bytes, but was given 8"):
        bench.stream.launch(bench.function, (1, 1), ctypes.c_uint64())


def test_a_graph_keeps_its_arguments_and_runs_only_when_replayed(machine):
    bench = Bench()
    bench.run("Increment")
    arguments = Sample(bench.memory.address, CASES.index("Increment"))
    graph = bench.stream.capture(lambda: bench.stream.launch(bench.function, (1, 1), arguments))
    arguments.data = 0
    assert bench.read()[0] == 1
    bench.stream.replay(graph)
    bench.stream.replay(graph)
    assert bench.read()[0] == 3


@pytest.mark.parametrize(
    "action", [Bench.read, lambda bench: bench.stream.wait(), lambda bench: bench.run("Increment")]
)
def test_a_capture_forbids_waits_and_pageable_copies(machine, action):
    bench = Bench()
    with pytest.raises(driver.CaptureBrokenError) as broken:
        bench.stream.capture(lambda: action(bench))
    assert "STREAM_CAPTURE_UNSUPPORTED" in str(broken.value.__context__)
    assert "a capture forbids" in machine.violations[0]


@pytest.mark.skipif(emulator.has_real_gpu(), reason="The real driver would get these calls.")
def test_calls_need_a_context_and_the_real_argument_types(machine):
    gpu, results = driver.Gpu(0), []
    thread = threading.Thread(target=lambda: results.extend(driver.cu.cuMemAlloc(8)))
    thread.start()
    thread.join()
    assert results[0].name == "CUDA_ERROR_INVALID_CONTEXT"
    with pytest.raises(TypeError):
        gpu.call("cuMemAlloc", "8")
    with pytest.raises(TypeError):
        gpu.call("cuMemGetInfo", 0)


def test_each_gpu_has_its_own_memory():
    with emulator.emulated(gpus=2):
        first, second = driver.Gpu(0), driver.Gpu(1)
        memory = driver.Memory(first, 8)
        assert second.free_bytes() - first.free_bytes() == 8
        with pytest.raises(UnavailableError, match="INVALID_VALUE"):
            driver.Stream(second).upload(memory.address, np.zeros(1))
