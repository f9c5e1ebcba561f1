"""Draws docs/load.png: latency against throughput, for our server and for llama-server."""

from pathlib import Path

import matplotlib.pyplot as plt

from firstword.insight.client import Client
from firstword.insight.load_test import Scenario, run_scenario
from harness import read_arguments, server
from serving import OURS, peer_server

USERS = (1, 2, 4, 8, 16)


def main() -> None:
    setting = read_arguments(__doc__)
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    with server(OURS) as ours, server(peer_server(setting, max(USERS), 256)) as theirs:
        runs = [
            [
                run_scenario(Client(url), "any", Scenario(64, 64, 0, 2 * n, n, None))
                for url in (ours, theirs)
            ]
            for n in USERS
        ]
    for name, reports in zip(("firstword", "llama-server"), zip(*runs, strict=True), strict=True):
        points = [(report.output_tokens_per_s, report.latency_s.p50) for report in reports]
        axes.plot(*zip(*points, strict=True), "o-", label=name)
        for users, point in zip(USERS, points, strict=True):
            axes.annotate(users, point, xytext=(-4, 6), textcoords="offset points", ha="right")
    axes.set(xlabel="Output tokens/s, all users", ylabel="Median latency, s", xlim=0, ylim=0)
    axes.set_title("360M in 8 bits; 64 tokens in, 64 out; 1 to 16 users")
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(Path(__file__).parent.parent / "docs/load.png", dpi=110)


if __name__ == "__main__":
    main()
