"""Chooses the instruction set whose kernels run."""

import os

from firstword.errors import OptionError
from firstword.ops import _native

Isa = _native.Isa


def runnable_isas() -> dict[str, Isa]:
    """Fastest first."""
    return {isa.name: isa for isa in _native.runnable_isas()}


def choose_isa() -> Isa:
    runnable = runnable_isas()
    name = os.environ.get("FIRSTWORD_ISA") or next(iter(runnable))
    if name not in runnable:
        raise OptionError(f"FIRSTWORD_ISA is {name!r}, but this CPU runs {', '.join(runnable)}.")
    return runnable[name]
