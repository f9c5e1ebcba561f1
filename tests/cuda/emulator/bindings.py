"""Stands in for the module `cuda.bindings.driver`, and passes each call to its machine."""

import contextlib
import ctypes
import functools
import inspect

from cuda.bindings import driver as cu

from .machine import contexts, current

WITHOUT_CONTEXT = ("cuInit", "cuDriver", "cuDevice")


@functools.cache
def has_real_driver():
    try:
        cu.cuDriverGetVersion()
    except (RuntimeError, OSError):
        return False
    return True


def has_real_gpu():
    return has_real_driver() and cu.cuInit(0) == (cu.CUresult.CUDA_SUCCESS,)


class Bindings:
    """A call goes to the machine of the current context, so objects may outlive their test."""

    def __init__(self):
        self.machine = None  # where new contexts come from; None is the real driver
        self._accepted = set()

    def __getattr__(self, name):
        real = getattr(cu, name)
        return functools.partial(self._call, name) if name.startswith("cu") else real

    def _call(self, name, *arguments):
        if name == "cuCtxPushCurrent":
            current.stack.append(None)
        if name in ("cuCtxSetCurrent", "cuCtxPushCurrent"):
            current.stack[-1] = contexts.get(int(arguments[0]))
            machine = current.stack[-1] and current.stack[-1].machine
        elif name.startswith(WITHOUT_CONTEXT):
            machine = self.machine
        elif current.stack[-1]:
            machine = current.stack[-1].machine
        else:
            machine = None if has_real_driver() else self.machine
        try:
            if machine is None:
                return getattr(cu, name)(*arguments)
            self._check_types(name, arguments)
            return machine.call(name, *arguments)
        finally:
            if name == "cuCtxPopCurrent":
                current.stack.pop()

    def _check_types(self, name, arguments):
        """The real function converts its arguments before it finds that there is no driver."""
        if (key := (name, *map(type, arguments))) not in self._accepted:
            inspect.signature(getattr(cu, name)).bind(*arguments)
            if not has_real_driver():
                with contextlib.suppress(RuntimeError, OSError):
                    getattr(cu, name)(*arguments)
            self._accepted.add(key)


def checking_parameter_size(launch):
    """Wraps Stream.launch. The driver sees only the struct's address, not its size."""

    def checked(stream, function, grid, arguments):
        if context := contexts.get(int(stream._gpu._context)):
            kernel = context.get(cu.CUfunction, function.handle)
            wanted, given = kernel.built().entry.parameter_bytes, ctypes.sizeof(arguments)
            assert given == wanted, f"{kernel.name} takes {wanted} bytes, but was given {given}."
        launch(stream, function, grid, arguments)

    return checked
