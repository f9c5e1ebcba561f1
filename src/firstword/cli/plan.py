"""`firstword plan`: memory and speed limits, from the config alone."""

import json
import math
import re
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from firstword.cli.options import AsJson, with_engine_options
from firstword.cli.terminal import notice, print_table
from firstword.config import EngineOptions, parse_bytes
from firstword.errors import OptionError

if TYPE_CHECKING:
    from firstword.insight.machines import Machine
    from firstword.insight.plan import Demand, Plan

_MOST = 1 << 24
_PREFIXES = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}


def _count(about: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(min=1, max=_MOST, metavar="N", help=about)
    return option


def _rate(text: str | None, flag: str, unit: str, usual_prefix: str) -> float | None:
    """Parses a rate such as 50GB/s into units a second.

    A bare number below a million takes `usual_prefix`, so `--bandwidth 50` is 50 GB/s.
    """
    if text is None:
        return None
    match = re.fullmatch(rf"(\d*\.?\d+(?:e\d+)?)\s*([kmgtp]?)({unit})?", text.strip().lower())
    if not match or not 0 < float(match[1]) < math.inf:
        raise OptionError(f"{flag} must be a positive number, not {text!r}. See --help.")
    prefix = match[2] or (usual_prefix if float(match[1]) < 1e6 else "")
    return float(match[1]) * _PREFIXES.get(prefix, 1)


@with_engine_options
def plan(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="As for run; or a config.json, llama-3.1-8b or llama-2-7b."
        ),
    ],
    context: Annotated[int | None, _count("Tokens for each user. Default: 4096.")] = None,
    users: Annotated[int, _count("Users at once.")] = 1,
    prompt_tokens: Annotated[int | None, _count("Default: 512.")] = None,
    output_tokens: Annotated[int | None, _count("Default: 128.")] = None,
    hardware: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as h100. Default: this machine.")
    ] = None,
    bandwidth: Annotated[str | None, typer.Option(metavar="GB/s", help="Memory bandwidth.")] = None,
    flops: Annotated[
        str | None,
        typer.Option(metavar="TFLOP/s", help="Compute rate. A multiply-add counts as 2."),
    ] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Such as 80GB.")] = None,
    as_json: AsJson = False,
    **options: object,
) -> None:
    """Size MODEL for some users on some hardware, without its weights. --weights may be f16."""
    from firstword.insight.machines import choose_machine
    from firstword.insight.plan import Demand, make_plan
    from firstword.insight.shapes import read_shape

    in_f16 = options.get("weights") == "f16"
    settings = EngineOptions.resolve(options | {"weights": "full"} if in_f16 else options)
    rates = (
        _rate(bandwidth, "--bandwidth", "b|b/s", "g"),
        _rate(flops, "--flops", "flops?|flop/s", "t"),
    )
    if hardware or all(rates):  # the plan is for another machine, so this one needs no GPU
        settings = replace(settings, device="cpu")
    memory_bytes = parse_bytes(re.sub(r"^\d{1,5}(\.\d+)?$", r"\g<0>GB", memory or ""))
    if memory is not None and not memory_bytes:
        raise OptionError(f"--memory must be a size such as 80GB or 64GiB, not {memory!r}.")
    shape = read_shape(model, settings, "f16" if in_f16 else settings.weights)

    limit, context = shape.model.max_context, context or settings.max_context
    room = context or min(4096, limit)
    prompt = prompt_tokens or min(512, max(1, room // 2))
    output = output_tokens or min(128, max(1, (context or limit) - prompt))
    if context and prompt + output > context:
        raise OptionError(f"{prompt} + {output} tokens do not fit --context {context}. Raise it.")
    demand = Demand(max(room, prompt + output), users, prompt, output)
    if demand.context > limit:
        notice(f"The model's own context limit is {limit} tokens.")
    machine = choose_machine(hardware, *rates, memory_bytes, settings, shape.work)
    found = make_plan(shape, demand, machine, settings)
    about = {"model": model, "weights": shape.weight_format, "kv_cache": settings.kv_cache}
    if as_json:
        print(json.dumps(about | asdict(demand) | {"hardware": asdict(machine)} | asdict(found)))
    else:
        _print(about, demand, machine, found)


def _print(about: dict[str, str], demand: "Demand", machine: "Machine", found: "Plan") -> None:
    from firstword.hardware import format_bytes as size

    def duration(seconds: float) -> str:
        return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"

    def counted(count: int, noun: str) -> str:
        return f"{count:,} {noun}s" if count > 1 else f"{count:,} {noun}"

    limits, users = machine.limits, counted(demand.users, "user")
    used = f"{found.parameters / 1e9:.2f} billion parameters"
    if found.active_parameters < found.parameters:
        used += f", of which a token uses {found.active_parameters / 1e9:.2f}"
    kept = f"{demand.context:,} tokens"
    if found.window_tokens:
        kept += f"; sliding-window layers keep {found.window_tokens:,}"
    if found.state_bytes_per_user:
        kept += f", and {size(found.state_bytes_per_user)} of recurrent state"
    how = "about" if machine.measured else "at best"
    grouping = ""
    if found.kv_bytes_total_without_grouping > found.kv_bytes_total:
        grouping = f"{size(found.kv_bytes_total_without_grouping)} without grouped-query attention"
    speeds = f"{limits.bandwidth_bytes_per_s / 1e9:,.0f} GB/s, "
    speeds += f"{limits.int8_multiply_adds_per_s / 1e9:,.0f} G int8 multiply-adds/s"
    prefill = f"{counted(demand.prompt_tokens, 'token')} alone; bound by {found.prefill_bound}"
    decode = f"{users}, {found.output_tokens_per_s:,.1f} tokens/s; bound by {found.decode_bound}"
    rows = [
        ["Memory", size(found.memory_bytes), f"{machine.name}: {speeds}"],
        [f"Weights, {about['weights']}", size(found.weight_bytes), used],
        [f"KV a token, {about['kv_cache']}", f"{found.kv_bytes_per_token:,} bytes", ""],
        ["KV a user", size(found.kv_bytes_per_user), kept],
        [f"KV for {users}", size(found.kv_bytes_total), grouping],
        ["Users that fit", f"{found.users_that_fit:,}", "with a full context each"],
        ["Decode limit", f"{found.decode_tokens_per_s_limit:,.1f} tokens/s", "for one user"],
        [f"TTFT, {how}", duration(found.ttft_s), prefill],
        [f"TPOT, {how}", duration(found.tpot_s), decode],
        [
            f"Latency, {how}",
            duration(found.latency_s),
            f"{counted(demand.output_tokens, 'token')} out",
        ],
    ]
    print_table(rows, left=3)
    print(f"\n{_VERDICTS[found.bound]}")


_VERDICTS = {
    "memory": "Memory binds: this load does not fit. Try --weights q4, --kv-cache q8 or turbo4, a "
    "shorter --context, more --kv-memory, or more hosts.",
    "bandwidth": "Bandwidth binds: steps wait for memory. Smaller --weights or --kv-cache speed up "
    "each user, and more users cost little.",
    "compute": "Compute binds: each further user slows the others. More cores, GPUs or --replicas "
    "help.",
}
