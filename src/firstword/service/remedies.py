"""Names the flags that would make a loaded model faster, for the server's diagnosis and `explain`.

A flag that is already at its end is not offered, since following that advice would change nothing.
"""

from firstword import hardware
from firstword.config import EngineOptions
from firstword.worker.building import Setup


def smaller_kv(options: EngineOptions) -> str | None:
    """Gives the flag for the next smaller KV format."""
    formats = options.kv_cache.split("/")
    for larger, smaller in (("f16", "q8"), ("q8", "turbo4"), ("turbo4", "turbo3")):
        if larger in formats:
            return f"--kv-cache {smaller}"
    return None


def has_large_weights(setup: Setup) -> bool:
    """Whether a weight takes at least 7 bits, so that --weights q4 would shrink the model."""
    return setup.weight_format != "q4" and 8 * setup.weight_bytes >= 7 * setup.parameters


def has_spare_cores(setup: Setup, options: EngineOptions) -> bool:
    """Whether --threads could give the model more of this machine."""
    is_local = options.gpu_index is None and not options.is_parallel
    return is_local and setup.threads < hardware.usable_cores()
