"""An emulated NVIDIA GPU, which runs the shipped kernels on the CPU under the shipped driver.py.

It replaces three things: the driver's functions (bindings.py and machine.py), NVRTC (build.py), and
kernels/intrinsics.cuh. The C++ files run a block's threads and check their memory accesses.
"""

import contextlib
import json
import os
from pathlib import Path
from unittest import mock

from firstword.devices.cuda import compiler, driver

from .bindings import Bindings, checking_parameter_size, has_real_gpu
from .machine import ORDERS, Machine, Settings, compile_kernel

__all__ = ["ORDERS", "emulated", "has_real_gpu", "settings_from_environment"]

VARIABLE = "EMULATED_GPU"  # fields of Settings, as a JSON object
STARTUP = Path(__file__).with_name("startup")


def settings_from_environment():
    return json.loads(os.environ.get(VARIABLE, "{}"))


@contextlib.contextmanager
def emulated(**settings):
    """Gives this process, and the Python processes that it starts, a new machine with GPUs."""
    if not isinstance(driver.cu, Bindings):
        driver.cu = Bindings()
        driver.Stream.launch = checking_parameter_size(driver.Stream.launch)
    machine = Machine(Settings(**settings))
    paths = [str(STARTUP), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    variables = {VARIABLE: json.dumps(settings), "PYTHONPATH": os.pathsep.join(paths)}
    with (
        mock.patch.object(driver.cu, "machine", machine),
        mock.patch.object(compiler, "compile_kernel", compile_kernel),
        mock.patch.object(compiler, "compiler_version", lambda: "emulated"),
        mock.patch.dict(os.environ, variables),
    ):
        yield machine
