"""These tests use a real GPU where there is one, and the emulator elsewhere."""

import functools
import os
import sys
from pathlib import Path

import pytest

# This folder cannot be a package, because NVIDIA's bindings are also in one named `cuda`.
sys.path.append(str(Path(__file__).parent))
pytest.register_assert_rewrite("twins")

import emulator  # noqa: E402
from twins import TwinDevice  # noqa: E402

from firstword.devices.cpu.isa import choose_isa  # noqa: E402
from firstword.devices.cuda.device import CudaDevice  # noqa: E402
from support.programs import Bench, cpu  # noqa: E402


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    """All of pytest's workers share it, so that each kernel is compiled once."""
    own = tmp_path_factory.getbasetemp()
    return (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "gpu-cache"


@functools.cache
def _shared_machine():
    with emulator.emulated(gpus=2, memory_bytes=64 << 30) as machine:
        return machine


@pytest.fixture
def some_gpu():
    """Tests share an emulated machine until it fails, so that its GPUs are checked only once."""
    if emulator.has_real_gpu():
        yield
        return
    if _shared_machine().fault:
        _shared_machine.cache_clear()
    with emulator.installed(_shared_machine()):
        yield


@pytest.fixture
def gpu(some_gpu, cache_dir):
    return CudaDevice(0, cpu(choose_isa(), threads=1), cache_dir)


@pytest.fixture
def twin(gpu):
    return TwinDevice(gpu, cpu(choose_isa(), threads=1))


@pytest.fixture
def bench(twin):
    return Bench(choose_isa(), twin)
