"""`firstword bench --url URL`: load-tests a server and prints its latency and throughput."""

import json
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from firstword.cli.terminal import notice, print_table
from firstword.errors import FirstwordError
from firstword.hardware import format_bytes
from firstword.insight.client import Client
from firstword.insight.load_test import Percentiles, Report, Scenario, by_shape, run_scenario
from firstword.progress import progress


def bench_server(
    client: Client,
    model: str | None,
    scenarios: list[Scenario],
    goal_s: tuple[float, float],
    plot: Path | None,
    as_json: bool,
) -> None:
    """Runs and reports each scenario. `goal_s` holds the p99 TTFT and TPOT to meet."""
    if plot and not find_spec("matplotlib"):
        raise FirstwordError("--plot needs matplotlib. Run `pip install matplotlib`.")
    model = model or client.first_model()
    if error := client.complete(model, "Hello", 2).error:
        raise FirstwordError(f"A first request failed: {error}. Check --url, --api-key and --chat.")
    reports = []
    with progress("Loading the server", len(scenarios)) as advance:
        for scenario in scenarios:
            reports.append(run_scenario(client, model, scenario))
            advance()
    best = {
        shape: max((r.output_tokens_per_s for r in series if r.meets(*goal_s)), default=None)
        for shape, series in by_shape(reports).items()
    }
    if as_json:
        goal = {"ttft_s": goal_s[0], "tpot_s": goal_s[1], "best_output_tokens_per_s": best}
        print(json.dumps({"model": model, "results": list(map(asdict, reports)), "goal": goal}))
    else:
        _print(reports, goal_s, best)
    for report in reports:
        for error, count in report.errors.items():
            notice(f"{report.scenario.shape}, {report.scenario.load}: {count} failed: {error}")
    if plot:
        from firstword.insight.plot import plot_reports

        try:
            plot_reports(reports, plot)
        except (OSError, ValueError) as cause:
            raise FirstwordError(f"Cannot write {plot}: {cause}") from None


def _print(
    reports: list[Report], goal_s: tuple[float, float], best: dict[str, float | None]
) -> None:
    def pair(times: Percentiles | None) -> str:
        return f"{times.p50 * 1000:.0f} / {times.p99 * 1000:.0f}" if times else "-"

    table = [["tokens", "load", "TTFT ms", "TPOT ms", "latency ms", "tokens/s", "failed", "KV"]]
    for r in reports:
        kv = "-" if r.peak_kv_bytes is None else format_bytes(r.peak_kv_bytes)
        times = map(pair, (r.ttft_s, r.tpot_s, r.latency_s))
        totals = f"{r.output_tokens_per_s:.1f}", str(r.failed), kv
        table.append([r.scenario.shape, r.scenario.load, *times, *totals])
    print_table(table, left=2)
    print(
        f"\nTimes are p50 / p99. Highest throughput with p99 TTFT within {goal_s[0] * 1000:g} ms "
        f"and p99 TPOT within {goal_s[1] * 1000:g} ms:"
    )
    print_table([[shape, f"{v:.1f} tokens/s" if v else "not met"] for shape, v in best.items()])
