"""The Mamba-2 mixer, which Granite 4 and Nemotron-H have in most of their layers."""

from dataclasses import dataclass

from firstword.graph.caches import Convolution, StateSpace
from firstword.graph.ops.base import Value
from firstword.graph.ops.columns import Constant
from firstword.graph.ops.state_space import Convolve, Scan
from firstword.graph.tracer import Ops
from firstword.graph.weights import Vector
from firstword.models.layers import Linear
from firstword.models.parts import Parts

MAMBA = "linear_attention"
OLD_LAYER_TYPES = {"mamba": MAMBA, "attention": "full_attention"}
_NEVER_REACHED = 1e30  # A limit this high never clamps a time step.


@dataclass(frozen=True)
class Mamba:
    gate: Linear
    xbc: Linear
    steps: Linear
    convolution: Convolution
    space: StateSpace
    norm: Vector
    epsilon: float
    out: Linear

    def __call__(self, ops: Ops, x: Value) -> Value:
        gate, xbc, steps = self.gate(ops, x), self.xbc(ops, x), self.steps(ops, x)
        y = ops.apply(Scan(self.space), ops.apply(Convolve(self.convolution), xbc), steps)
        y = ops.activate("silu", gate, y)
        if self.space.groups == 1:
            return self.out(ops, ops.rms_norm(y, self.norm, self.epsilon))
        y = ops.rms_norm(y, y.width // self.space.groups, self.epsilon)
        return self.out(ops, ops.multiply(ops.apply(Constant(self.norm)), y))


def mamba(parts: Parts, layer: int) -> Mamba:
    """Builds a layer's mixer, from a config that has Granite's keys."""
    config, name = parts.config, f"model.layers.{layer}.mamba"
    heads, groups = config.size("mamba_n_heads", most=4096), config.size("mamba_n_groups")
    head_dim, state_dim = config.size("mamba_d_head"), config.size("mamba_d_state")
    limits = config.get("mamba_dt_limit", config.get("time_step_limit"))
    if heads % groups or not _is_unlimited(limits):
        config.refuse("Mamba-2 needs heads that share groups evenly, and no time_step_limit.")
    inner, has_bias = heads * head_dim, config.flag("mamba_proj_bias", False)
    widths = [inner, inner + 2 * groups * state_dim, heads]
    fused = Linear.named(f"{name}.in_proj", parts.width, sum(widths), has_bias)
    gate, xbc, steps = fused.split(widths)
    return Mamba(
        gate=gate,
        xbc=xbc,
        steps=steps,
        convolution=parts.convolution(
            f"{name}.conv1d",
            channels=widths[1],
            taps=config.size("mamba_d_conv", 4),
            bias=config.flag("mamba_conv_bias", True),
            silu=True,
        ),
        space=StateSpace(
            heads=heads,
            groups=groups,
            head_dim=head_dim,
            state_dim=state_dim,
            rates=Vector(f"{name}.A_log", heads, adjust="negative_exp"),
            biases=Vector(f"{name}.dt_bias", heads),
            skips=Vector(f"{name}.D", heads),
        ),
        norm=Vector(f"{name}.norm.weight", inner),
        epsilon=parts.epsilon,
        out=Linear.named(f"{name}.out_proj", inner, parts.width, has_bias),
    )


def _is_unlimited(limits: object) -> bool:
    """JSON has no infinity, so configs spell it as a huge number, a string, an object or null."""
    match limits:
        case None | [0, None | "Infinity" | "inf" | {"__float__": "Infinity"}]:
            return True
        case [0, int(most) | float(most)]:
            return most >= _NEVER_REACHED
    return False
