"""Rotary frequencies and their long-context scalings.

Powers and logarithms go through `decimal`, whose results do not depend on the machine's libm.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from decimal import Context, Decimal

from firstword.checkpoint.settings import Settings
from firstword.graph.tracer import Rope

_DECIMAL = Context(prec=24)
_MAX_CONTEXT = 1 << 24


def _log(x: float) -> float:
    return float(Decimal(x).ln(_DECIMAL))


def _exp(x: float) -> float:
    return float(Decimal(x).exp(_DECIMAL))


def _ramp(x: float, start: float, end: float) -> float:
    return min(1.0, max(0.0, (x - start) / ((end - start) or 0.001)))


def _slowed(frequencies: list[float], shares: list[float], factor: float) -> tuple[float, ...]:
    """Blends each frequency with one that is `factor` times slower, which gets the given share."""
    pairs = zip(frequencies, shares, strict=True)
    return tuple(f * (1 - share) + f / factor * share for f, share in pairs)


def _linear(frequencies: list[float], scaling: Settings, context: int, theta: float) -> Rope:
    return Rope(tuple(f / scaling.number("factor") for f in frequencies))


def _llama3(frequencies: list[float], scaling: Settings, context: int, theta: float) -> Rope:
    trained = scaling.size("original_max_position_embeddings", context)
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    shares = [1 - _ramp(trained * f / math.tau, low, high) for f in frequencies]
    return Rope(_slowed(frequencies, shares, scaling.number("factor")))


def _yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * _log(max(factor, 1))


def _yarn(frequencies: list[float], scaling: Settings, context: int, theta: float) -> Rope:
    trained = scaling.size("original_max_position_embeddings", context)
    factor = scaling.number("factor", context / trained)
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * _log(trained / (times * math.tau)) / _log(theta)

    start = pair_that_turns(scaling.number("beta_fast", 32))
    end = pair_that_turns(scaling.number("beta_slow", 1))
    if scaling.flag("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    shares = [_ramp(i, max(start, 0), min(end, 2 * pairs - 1)) for i in range(pairs)]
    gain = functools.partial(_yarn_gain, factor)
    default_gain = gain(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        default_gain = gain(scaling.number("mscale")) / gain(scaling.number("mscale_all_dim"))
    return Rope(
        _slowed(frequencies, shares, factor), scaling.number("attention_factor", default_gain)
    )


def _divided(frequencies: list[float], scaling: Settings, key: str) -> tuple[float, ...]:
    divisors = scaling.get(key)
    fitting = isinstance(divisors, list) and len(divisors) == len(frequencies)
    if not fitting or not all(type(d) in (int, float) and 1e-9 < d < 1e40 for d in divisors):
        scaling.refuse("its RoPE factors do not fit its heads.")
    # GGUF stops a pair from turning with a divisor of 1e30, which would leave subnormal angles.
    return tuple(f / d if d < 1e20 else 0 for f, d in zip(frequencies, divisors, strict=True))


def _divisors(frequencies: list[float], scaling: Settings, context: int, theta: float) -> Rope:
    """A GGUF file gives a divisor for each frequency."""
    return Rope(_divided(frequencies, scaling, "divisors"))


def _longrope(frequencies: list[float], scaling: Settings, context: int, theta: float) -> Rope:
    """Chooses the factors once, by --max-context. Changing them later would outdate cached keys."""
    trained = max(2, scaling.size("original_max_position_embeddings"))
    factor = max(1, scaling.number("factor", context / trained))
    gain = scaling.number("attention_factor", math.sqrt(1 + _log(factor) / _log(trained)))
    long = (scaling.max_context or context) > trained
    return Rope(_divided(frequencies, scaling, "long_factor" if long else "short_factor"), gain)


def _proportional(frequencies: list[float], scaling: Settings, context: int, theta: float) -> Rope:
    turning = int(scaling.number("partial_rotary_factor", 1) * len(frequencies))
    factor = scaling.number("factor", 1)
    return Rope(tuple(f / factor if i < turning else 0 for i, f in enumerate(frequencies)))


_SCALINGS: dict[str, Callable[[list[float], Settings, int, float], Rope]] = {
    "default": lambda frequencies, *_: Rope(tuple(frequencies)),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
    "divisors": _divisors,
}


def with_rope_base(config: Settings) -> Settings:
    """Keeps the base of `rope_parameters`, which a `rope_scaling` added by hand leaves out."""
    base = config.get("rope_scaling") and config.section("rope_parameters").get("rope_theta")
    return config.with_defaults(rope_theta=base) if base else config


def rope_section(config: Settings) -> Settings:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def _rope_type(scaling: Settings) -> str:
    return str(scaling.get("rope_type", scaling.get("type", "default")))


def extended_context(config: Settings, context: int) -> int:
    """Grows the context by YaRN's factor, as users add that and leave the context as it was."""
    scaling = rope_section(config)
    if _rope_type(scaling) != "yarn":
        return context
    trained = scaling.size("original_max_position_embeddings", context)
    return max(context, min(int(trained * scaling.number("factor", 1)), _MAX_CONTEXT))


def yarn_score_gain(config: Settings) -> float:
    """Gives YaRN's gain, which DeepSeek puts on whole scores and not only their rotated part."""
    scaling = rope_section(config)
    if _rope_type(scaling) == "default" or not scaling.get("mscale_all_dim"):
        return 1
    gain = _yarn_gain(scaling.number("factor"), scaling.number("mscale_all_dim"))
    return gain * gain


def read_rope(
    config: Settings,
    head_dim: int,
    context: int,
    scaling: Settings | None = None,
    partial: bool = False,
) -> Rope:
    """Reads a RoPE with its scaling. With `partial`, the end of each head may stay unrotated."""
    scaling = scaling or rope_section(config)
    kind = _rope_type(scaling)
    if kind not in _SCALINGS:
        config.refuse(f"RoPE type {kind!r} is not supported. These are: {', '.join(_SCALINGS)}.")
    share = scaling.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    turned = head_dim if kind == "proportional" else int(head_dim * share)
    if turned % 2 or not 0 < turned <= head_dim or (turned < head_dim and not partial):
        config.refuse(f"RoPE cannot turn {turned} of a head's {head_dim} coordinates.")
    theta = scaling.number("rope_theta", config.number("rope_theta", 10000))
    if theta <= 1:
        config.refuse("rope_theta must be above 1.")
    rope = _SCALINGS[kind](list(_frequencies(theta, turned)), scaling, context, theta)
    return replace(rope, unrotated=head_dim - turned)


@functools.lru_cache(maxsize=16)
def _frequencies(theta: float, turned: int) -> tuple[float, ...]:
    log_theta = _log(theta)
    return tuple(_exp(-log_theta * i / turned) for i in range(0, turned, 2))


def with_image_axes(rope: Rope, config: Settings, usual: tuple[int, int, int]) -> Rope:
    """Makes Qwen's M-RoPE, in which the pairs take turns among time, height and width.

    Once height and width have their share of pairs, the rest follow time.
    Text has the same place on all three axes, so a model that reads no images needs none.
    """
    if not config.get("image_vectors"):
        return rope
    shares = rope_section(config).get("mrope_section", config.get("mrope_section", list(usual)))
    if not isinstance(shares, list) or [type(share) for share in shares[:3]] != [int] * 3:
        config.refuse("mrope_section must be a list of three whole numbers.")
    pairs = range(len(rope.frequencies))
    return replace(rope, axes=tuple(i % 3 if i < 3 * shares[i % 3] else 0 for i in pairs))


def grid_rope(config: Settings, head_dim: int, theta: float, width_first: bool) -> Rope:
    """Makes a tower's RoPE: half of the pairs follow a patch's row, and the others its column."""
    theta = config.section("rope_parameters").number("rope_theta", theta)
    if head_dim % 4 or theta <= 1:
        config.refuse("the tower's RoPE needs a rope_theta above 1, and heads that 4 divides.")
    half = _frequencies(theta, head_dim // 2)
    axes = (2, 1) if width_first else (1, 2)
    return Rope(half * 2, axes=tuple(axis for axis in axes for _ in half))
