"""`firstword plan` beside `firstword bench`, and what the web page's live view costs."""

import os
import statistics
import threading
import urllib.request
from functools import partial

from firstword.config import EngineOptions
from firstword.devices.cpu.isa import choose_isa
from firstword.devices.cpu.stages import STEP_ROWS
from firstword.insight.estimate import SpeedEstimator
from firstword.insight.limits import Probe
from firstword.insight.shapes import read_shape
from firstword.insight.speed import Stopwatch, Work
from firstword.service.model import open_model
from harness import THREADS, Setting, hub_id, print_header, print_row, read_arguments, server
from serving import OURS, crowd_seconds

WORKS = (
    Work(False, 512),
    Work(True, 32),
    Work(True, 32, 4),
    Work(True, 32, 16),
    Work(True, 16, 1, 2048),
)


def estimates(setting: Setting) -> None:
    """Each estimate comes just before its run, since the machine's speed drifts."""
    models = {f"{size}, `q8`": hub_id(size) for size in ("135M", "360M", "1.7B")}
    for name in ("360M", "Qwen3-0.6B", "Gemma-3-1B", "Qwen3.5-0.8B", "Qwen3-MoE-1.4B"):
        if os.path.exists(file := setting.gguf(name, "Q4_0")):  # families.py makes the others
            models[f"{name}, Q4_0"] = file
    isa, options = choose_isa(), EngineOptions()
    probe = Probe(isa, THREADS)
    print_header("Estimated time over measured", *(work.name for work in WORKS))
    for label, name in models.items():
        if not setting.wants(f"estimates for {label}"):
            continue
        shape = read_shape(name, options, "auto")
        estimator = SpeedEstimator(shape, probe.limits(shape.work), options)
        stopwatch = Stopwatch(open_model(name, options))
        runs = (partial(_ratio, estimator, stopwatch, work) for work in WORKS)
        print_row(label, *(f"{ratio:.2f}" for ratio in setting.medians(*runs)))


def _ratio(estimator: SpeedEstimator, stopwatch: Stopwatch, work: Work) -> float:
    return estimator.seconds(work, STEP_ROWS) / stopwatch.time(work, 1).seconds


def live_view(setting: Setting) -> None:
    """It asks ten times as often as a page does, so that the cost stands out from the noise."""

    def seconds(url: str, watched: bool) -> float:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.1) and watched:
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                opener.open(f"{url}/ui/status").read()

        threading.Thread(target=watch).start()
        try:
            return crowd_seconds(url, 4, 0, 16, 64)
        finally:
            done.set()

    with server(OURS) as url:
        ratios = [seconds(url, True) / seconds(url, False) for _ in range(8 * setting.rounds)]
    cost = statistics.median(ratios) - 1
    print(f"\nTen open live views cost {cost:.1%} of the throughput, and one {cost / 10:.2%}.")


if __name__ == "__main__":
    chosen = read_arguments(__doc__)
    estimates(chosen)
    if chosen.wants("live view"):
        live_view(chosen)
