"""Chooses and opens GPUs. Nothing of CUDA is imported until one is asked for."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from firstword.config import EngineOptions
from firstword.devices.cpu.device import CpuDevice
from firstword.errors import OptionError

if TYPE_CHECKING:
    from firstword.devices.cuda.device import CudaDevice


@contextmanager
def _needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as cause:
        raise OptionError(
            f"--device cuda needs NVIDIA's packages ({cause}). In firstword's folder, run "
            "`pip install '.[cuda]'`."
        ) from None


def open_gpu(index: int, cpu: CpuDevice, cache_folder: Path) -> "CudaDevice":
    with _needing_the_extra():
        from firstword.devices.cuda.device import CudaDevice

        return CudaDevice(index, cpu, cache_folder)


def with_own_gpu(options: EngineOptions, index_on_host: int, ranks_on_host: int) -> EngineOptions:
    """Gives one rank's options. A host's ranks take its GPUs in order, from --device on."""
    if (first := options.gpu_index) is None:
        return options
    with _needing_the_extra():
        from firstword.devices.cuda.driver import count_gpus
    if first + ranks_on_host > (count := count_gpus()):
        raise OptionError(
            f"Each rank needs a GPU of its own. Those on {socket.gethostname()} need the GPUs up "
            f"to cuda:{first + ranks_on_host - 1}, but its last is cuda:{count - 1}. "
            "Use fewer ranks, or more --hosts."
        )
    return replace(options, device=f"cuda:{first + index_on_host}")
