"""The hardware that a plan is for: this machine as measured, or one from its data sheet."""

from dataclasses import dataclass, replace

from firstword import hardware
from firstword.config import EngineOptions
from firstword.errors import OptionError
from firstword.insight.limits import Limits, probe_device
from firstword.worker.resources import resources
from firstword.worker.work import StepWork

# GB/s; fp32 TFLOP/s, or dense f16 on a GPU; how many times faster int8 is; GB of memory.
# A CPU's rate is cores x base clock x FLOPs a cycle, and its memory is a common configuration.
NAMED = {
    "ryzen-9950x": (89.6, 4.4, 4, 64),
    "xeon-8480": (307.2, 7.2, 4, 512),
    "epyc-9654": (460.8, 7.4, 4, 768),
    "graviton3": (307.2, 5.3, 4, 256),
    "rtx-4090": (1008, 165, 4, 24),
    "a100": (2039, 312, 2, 80),
    "h100": (3350, 989, 2, 80),
}


@dataclass(frozen=True)
class Machine:
    name: str
    limits: Limits
    memory_bytes: int
    measured: Limits | None = None  # what this machine's CPU showed, before any figure was given


def choose_machine(
    name: str | None,
    bandwidth: float | None,
    flops: float | None,
    memory_bytes: int | None,
    options: EngineOptions,
    work: StepWork,
) -> Machine:
    """Takes the named machine or measures this one, and then applies any given figures."""
    if name is not None and name.lower() not in NAMED:
        raise OptionError(f"--hardware must be one of {', '.join(NAMED)}, not {name!r}.")
    if name:
        gigabytes_per_s, teraflops, times, gigabytes = NAMED[name.lower()]
        limits = Limits(gigabytes_per_s * 1e9, times * teraflops * 5e11, teraflops * 5e11)
        machine = Machine(name.lower(), limits, gigabytes * 10**9)
    elif bandwidth and flops:
        machine = Machine("as given", Limits(0, 0, 0), hardware.available_bytes())
    else:
        own_name, limits = probe_device(options, options.threads, work)
        # A stand-in model is too small to fill a GPU, so a GPU's times are limits, not estimates.
        measured = limits if options.gpu_index is None else None
        machine = Machine(own_name, limits, resources().device(options).free_bytes(), measured)
    limits = machine.limits
    if bandwidth:
        limits = replace(limits, bandwidth_bytes_per_s=bandwidth)
    if flops:
        limits = Limits(limits.bandwidth_bytes_per_s, flops / 2, flops / 2)
    return replace(machine, limits=limits, memory_bytes=memory_bytes or machine.memory_bytes)
