"""The emulated GPU of tests/cuda, for the tests of what lies above the device."""

import sys
from pathlib import Path

from firstword.devices.cuda.driver import Gpu

sys.path.append(str(Path(__file__).parents[1] / "cuda"))
import emulator

emulated = emulator.emulated


def free_gpu_bytes():
    return Gpu(0).free_bytes()
