"""Plots a load test's latency against its throughput. This needs the `plot` extra."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from firstword.insight.load_test import Report, by_shape


def plot_reports(reports: Sequence[Report], path: Path) -> None:
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    panels = {"ttft_s": "TTFT", "tpot_s": "TPOT", "latency_s": "Latency"}
    for axes, (field, title) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for shape, series in by_shape([r for r in reports if r.latency_s]).items():
            speeds = [report.output_tokens_per_s for report in series]
            times = [getattr(report, field) for report in series]
            [line] = axes.plot(speeds, [time.p50 for time in times], "o-", label=shape)
            axes.plot(speeds, [time.p99 for time in times], ":", color=line.get_color())
            for report, speed, time in zip(series, speeds, times, strict=True):
                axes.annotate(f" {report.scenario.load}", (speed, time.p50), fontsize=7)
        axes.set(title=f"{title} (p50; dotted: p99)", xlabel="output tokens/s", ylabel="seconds")
        axes.margins(x=0.15)
        axes.set_ylim(bottom=0)
    figure.axes[0].legend()
    figure.savefig(path)
