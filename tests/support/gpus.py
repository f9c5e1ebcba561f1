"""The emulated GPU of tests/cuda, for the tests of what lies above the device."""

import contextlib
import functools
import sys
from pathlib import Path
from unittest import mock

from firstword.devices.cuda import device
from firstword.devices.cuda.driver import Gpu

sys.path.append(str(Path(__file__).parents[1] / "cuda"))
import emulator


@contextlib.contextmanager
def emulated(**settings):
    """A process remembers the GPUs that it has opened, but these belong to one machine."""
    open_afresh = functools.cache(device._open.__wrapped__)
    with emulator.emulated(**settings), mock.patch.object(device, "_open", open_afresh):
        yield


def free_gpu_bytes():
    return Gpu(0).free_bytes()
