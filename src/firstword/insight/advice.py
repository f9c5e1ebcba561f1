"""Says what would make the request of `firstword explain` faster, from where its time went."""

from typing import Any

from firstword.config import EngineOptions
from firstword.insight.recording import COPYING
from firstword.service.remedies import has_large_weights, has_spare_cores, smaller_kv
from firstword.worker.building import Setup

Json = dict[str, Any]
_FAR_FROM_THE_LIMIT = 0.3  # a phase that runs at less than this share of its limit
_NOTABLE_SHARE = 0.1


def advise(phases: list[Json], setup: Setup, options: EngineOptions) -> list[str]:
    """Gives a few sentences for prefill and for decode, with the longer phase first."""
    steps = sorted((p for p in phases if "bound" in p), key=lambda phase: -phase["seconds"])
    total_s, tokens = sum(p["seconds"] for p in phases), sum(p["tokens"] for p in steps)
    advice: list[str] = []
    for phase in steps:
        share = phase["seconds"] / total_s
        if advice and share < _NOTABLE_SHARE:
            break
        is_prefill = phase["name"] == "prefill"
        remedies = _for_prefill(options) if is_prefill else _for_decode(setup, options, tokens)
        advice.append(f"{phase['name'].capitalize()} took {share:.0%} of the time. {remedies}")
    if has_spare_cores(setup, options):
        advice.append("Some of this machine's cores were left idle. Raise --threads.")
    return advice + _caveats(steps[0])


def _for_prefill(options: EngineOptions) -> str:
    gpu = ", or run on a GPU with --device cuda" if options.gpu_index is None else ""
    return (
        f"Shorten the prompt{gpu}. A server computes a repeated beginning only once, "
        "so put what prompts have in common first."
    )


def _for_decode(setup: Setup, options: EngineOptions, tokens: int) -> str:
    remedies = []
    if tokens * setup.step.kv_bytes > setup.step.matrix_bytes() / 2 and (
        flag := smaller_kv(options)
    ):
        remedies.append(f"Each token reads the whole KV cache, which {flag} would shrink.")
    if has_large_weights(setup):
        remedies.append("Each token reads the weights, which --weights q4 would shrink.")
    remedies.append(
        "In run and serve, --draft with a small model of this family can give several tokens "
        "for each read."
    )
    return " ".join(remedies)


def _caveats(phase: Json) -> list[str]:
    """Says why the phase was slower than the hardware allows, if it was so by much."""
    spent, name = dict(phase["operations"]), phase["name"]
    copying = spent.get(COPYING, 0) / phase["seconds"]
    if copying > _NOTABLE_SHARE:
        return [
            f"Copying vectors for this report took {copying:.0%} of {name}. A server does none."
        ]
    if (reached := phase["least_seconds"] / phase["seconds"]) < _FAR_FROM_THE_LIMIT:
        return [
            f"{name.capitalize()} reached only {reached:.0%} of the {phase['bound']} limit. Other "
            "programs may be using the device, or the steps are too small to fill it."
        ]
    return []
