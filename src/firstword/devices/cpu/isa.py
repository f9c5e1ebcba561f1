"""Chooses the instruction set whose kernels run."""

import functools
import logging
import os

from firstword.devices.cpu import _native
from firstword.errors import OptionError

log = logging.getLogger("firstword")

Isa = _native.Isa


def runnable_isas() -> dict[str, Isa]:
    """The instruction sets that this CPU runs, fastest first."""
    return {isa.name: isa for isa in _native.runnable_isas()}


@functools.cache
def _digest(name: str) -> int:
    return runnable_isas()[name].digest()


def choose_isa() -> Isa:
    """Takes the fastest, from FIRSTWORD_ISA down, whose self-check equals the scalar path's."""
    runnable = runnable_isas()
    names = list(runnable)
    wanted = os.environ.get("FIRSTWORD_ISA") or names[0]
    if wanted not in runnable:
        raise OptionError(f"FIRSTWORD_ISA is {wanted!r}, but this CPU runs {', '.join(names)}.")
    chosen = next(n for n in names[names.index(wanted) :] if _digest(n) == _digest("scalar"))
    if chosen != wanted:
        log.warning(
            "The %s kernels give wrong results on this machine, so the slower %s ones run instead.",
            *(wanted, chosen),
        )
    return runnable[chosen]
