"""An emulated NVIDIA GPU, which runs the shipped kernels on the CPU under the shipped driver.py.

It replaces three things: the driver's functions (bindings.py and machine.py), NVRTC (build.py), and
kernels/intrinsics.cuh. The C++ files run a block's threads and check their memory accesses.
"""

import contextlib
import dataclasses
import functools
import json
import os
from pathlib import Path
from unittest import mock

from firstword.devices.cuda import compiler, device, driver

from .bindings import Bindings, checking_parameter_size, has_real_gpu
from .machine import ORDERS, Machine, Settings, compile_kernel

__all__ = ["ORDERS", "emulated", "has_real_gpu", "installed", "settings_from_environment"]

VARIABLE = "EMULATED_GPU"  # fields of Settings, as a JSON object
STARTUP = Path(__file__).with_name("startup")


def settings_from_environment():
    return json.loads(os.environ.get(VARIABLE, "{}"))


def emulated(**settings):
    """Gives this process, and the Python processes that it starts, a new machine with GPUs."""
    return installed(Machine(Settings(**settings)))


@contextlib.contextmanager
def installed(machine):
    if not isinstance(driver.cu, Bindings):
        driver.cu = Bindings()
        driver.Stream.launch = checking_parameter_size(driver.Stream.launch)
    # The product opens each GPU once, and must not find those of another machine.
    machine.open = machine.open or functools.cache(device._open.__wrapped__)
    paths = [str(STARTUP), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    settings = json.dumps(dataclasses.asdict(machine.settings))
    with (
        mock.patch.object(driver.cu, "machine", machine),
        mock.patch.object(device, "_open", machine.open),
        mock.patch.object(compiler, "compile_kernel", compile_kernel),
        mock.patch.object(compiler, "compiler_version", lambda: "emulated"),
        mock.patch.dict(os.environ, {VARIABLE: settings, "PYTHONPATH": os.pathsep.join(paths)}),
    ):
        yield machine
