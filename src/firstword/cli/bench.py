"""`firstword bench`: the speed of a local model, or of any OpenAI-compatible server."""

import math
from pathlib import Path
from typing import Annotated

import typer

from firstword.cli.options import AsJson, with_engine_options
from firstword.config import EngineOptions
from firstword.errors import OptionError


def _numbers(text: str, flag: str, least: float, most: float, whole: bool = True) -> list[float]:
    try:
        values = [(int if whole else float)(part) for part in text.split(",")]
    except ValueError:
        values = [math.nan]
    if not all(least <= value <= most for value in values):
        raise OptionError(f"{flag} takes numbers from {least} to {most}, separated by commas.")
    return values


def _counts(text: str, flag: str, least: int = 1, most: int = 1 << 20) -> list[int]:
    return [int(value) for value in _numbers(text, flag, least, most)]


def _list_option(about: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="N,N", help=about)
    return option


@with_engine_options
def bench(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="With --url, the name to ask for.")
    ] = None,
    prompt_tokens: Annotated[str | None, _list_option("Default: 512; with --url, 64,512.")] = None,
    output_tokens: Annotated[str | None, _list_option("Default: 32; with --url, 16,128.")] = None,
    users: Annotated[str, _list_option("Sequences at once.")] = "1,4,16",
    depth: Annotated[str, _list_option("Also decode at this context length; 0 for none.")] = "4096",
    repeats: Annotated[int, typer.Option(min=1, help="The median is reported.")] = 3,
    profile: Annotated[bool, typer.Option("--profile", help="Time each operation.")] = False,
    url: Annotated[str | None, typer.Option(help="Load-test this server instead.")] = None,
    api_key: Annotated[str | None, typer.Option(help="For --url.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Use the server's chat route.")] = False,
    rate: Annotated[
        str | None, _list_option("Poisson arrivals a second, instead of --users.")
    ] = None,
    shared_prefix: Annotated[str, _list_option("Tokens that all prompts start with.")] = "0",
    requests: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, help="In each scenario. Default: 2 a user, at least 8."),
    ] = None,
    max_ttft: Annotated[
        float, typer.Option(metavar="MS", help="The p99 time to first token to meet.")
    ] = 2000,
    max_tpot: Annotated[
        float, typer.Option(metavar="MS", help="The p99 time per output token to meet.")
    ] = 100,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw latency against throughput.")
    ] = None,
    as_json: AsJson = False,
    **options: object,
) -> None:
    """Measure MODEL against this machine's limits, or with --url, a server under load."""
    prompts = _counts(prompt_tokens or ("64,512" if url else "512"), "--prompt-tokens")
    outputs = _counts(output_tokens or ("16,128" if url else "32"), "--output-tokens")
    user_counts = _counts(users, "--users", most=4096 if url else 256)
    if url is None:
        if model is None or plot or rate:
            raise OptionError("Give a MODEL or --url. --plot and --rate need --url.")
        from firstword.cli.bench_model import bench_model
        from firstword.insight.speed import Work

        works = [Work(False, count) for count in prompts]
        works += [Work(True, outputs[0], user_count) for user_count in user_counts]
        works += [Work(True, outputs[0], 1, d) for d in _counts(depth, "--depth", least=0) if d]
        return bench_model(model, EngineOptions.resolve(options), works, repeats, profile, as_json)

    from firstword.cli.bench_server import bench_server
    from firstword.insight.client import Client
    from firstword.insight.load_test import Scenario

    # Each load is (requests, concurrent users, arrivals a second), with one of the last two set.
    loads: list[tuple[int, int | None, float | None]]
    loads = [(requests or max(8, 2 * user_count), user_count, None) for user_count in user_counts]
    if rate:
        loads = [(requests or 32, None, r) for r in _numbers(rate, "--rate", 0.001, 1e4, False)]
    scenarios = [
        Scenario(prompt, output, shared, *load)
        for shared in _counts(shared_prefix, "--shared-prefix", least=0)
        for prompt in prompts
        for output in outputs
        for load in loads
    ]
    goal_s = max_ttft / 1000, max_tpot / 1000
    bench_server(Client(url, api_key, chat), model, scenarios, goal_s, plot, as_json)
