"""Measures the hardware's bandwidth and arithmetic, and derives a step's least time from them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from firstword import hardware
from firstword.arrays import Bytes
from firstword.config import EngineOptions
from firstword.devices.cpu.isa import Isa, choose_isa
from firstword.scheduling.cost import StepSize
from firstword.worker.gpus import open_gpu
from firstword.worker.resources import resources
from firstword.worker.work import StepWork

_STREAM_BYTES = 1 << 30  # far beyond any cache
# A multiprocessor's multiply-adds in a cycle: in dense int8 on its tensor cores, and in fp32.
_GPU_RATES = {
    "sm_80": (2048, 64),
    "sm_86": (1024, 128),
    "sm_89": (1024, 128),
    "sm_90": (4096, 128),
    "sm_120": (1024, 128),
}
_OTHER_GPU_RATES = 8192, 128  # generous, so that a limit made from them is still a limit


@dataclass(frozen=True)
class Limits:
    bandwidth_bytes_per_s: float
    int8_multiply_adds_per_s: float
    float_multiply_adds_per_s: float

    def times(self, factor: float) -> "Limits":
        return Limits(*(rate * factor for rate in vars(self).values()))

    def reading_seconds(self, work: StepWork, size: StepSize) -> float:
        read = size.steps * work.matrix_bytes(size.rows / size.steps) + size.context * work.kv_bytes
        # A sequence has a row of logits in each step that it decodes in.
        visits = max(size.steps, size.logit_rows)
        read += min(size.context, size.rows + visits * work.window) * work.window_kv_bytes
        return (read + visits * work.state_bytes) / self.bandwidth_bytes_per_s

    def computing_seconds(self, work: StepWork, size: StepSize) -> float:
        int8 = size.rows * work.int8_products + size.logit_rows * work.head_int8_products
        floats = float(size.rows * work.float_products + size.logit_rows * work.head_float_products)
        read = size.logit_rows / max(1, size.rows)  # the share of the rows that give logits
        floats += size.attended * (work.attention_products + read * work.head_attention_products)
        in_window = min(size.attended, size.rows * work.window)
        floats += in_window * (work.window_products + read * work.head_window_products)
        return int8 / self.int8_multiply_adds_per_s + floats / self.float_multiply_adds_per_s

    def least_seconds(self, work: StepWork, size: StepSize) -> tuple[float, str]:
        """Gives the longer of reading and computing, which at best overlap, and which it is."""
        return max(
            (self.reading_seconds(work, size), "bandwidth"),
            (self.computing_seconds(work, size), "compute"),
        )


def fill_randomly(data: Bytes, seed: int = 0) -> None:
    """Fills memory that is to be timed, since some systems share or compress equal pages."""
    generator = np.random.SFC64(seed)
    for start in range(0, len(data), 1 << 20):
        part = data[start : start + (1 << 20)]
        part[:] = generator.random_raw(-(-len(part) // 8)).view(np.uint8)[: len(part)]


class Probe:
    def __init__(self, isa: Isa, threads: int) -> None:
        self._isa, self._threads = isa, threads
        self._data = hardware.reserve(min(_STREAM_BYTES, hardware.available_bytes() // 2))
        fill_randomly(self._data)

    def bandwidth(self, rounds: int) -> float:
        """Measures the best rate of a streaming read, in bytes a second."""
        passes = (self._isa.read_seconds(self._data, self._threads) for _ in range(rounds))
        return self._data.nbytes / min(passes)

    def limits(self, work: StepWork) -> Limits:
        """Measures the CPU at the model's weight width, since 8 bits may cost twice what 4 do."""
        is_wide = work.matrix_bytes() >= work.int8_products + work.head_int8_products
        int8, floats = (
            max(self._isa.multiply_adds_per_second(bits, self._threads) for _ in range(3))
            for bits in (8 if is_wide else 4, 32)
        )
        return Limits(self.bandwidth(rounds=3), int8, floats)


class ProbedDevice(NamedTuple):
    name: str
    limits: Limits


def probe_device(options: EngineOptions, threads: int | None, work: StepWork) -> ProbedDevice:
    """Measures the device that the options choose. A GPU's arithmetic is its nominal peak."""
    if options.gpu_index is None:
        probe = Probe(choose_isa(), threads or hardware.usable_cores())
        return ProbedDevice(hardware.cpu_name(), probe.limits(work))
    device = open_gpu(options.gpu_index, resources().cpu(options), options.cache_folder)
    gpu = device.gpu
    int8, floats = _GPU_RATES.get(gpu.architecture, _OTHER_GPU_RATES)
    cycles_per_s = gpu.multiprocessors * gpu.clock_hz
    limits = Limits(device.bandwidth(), int8 * cycles_per_s, floats * cycles_per_s)
    return ProbedDevice(gpu.name, limits)
